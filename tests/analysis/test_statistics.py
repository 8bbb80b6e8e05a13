import numpy as np
import pytest

from minillm import MinillmError
from minillm.analysis.statistics import bootstrap


def coverage(interval):
    return np.mean((interval.low <= 0) & (interval.high >= 0))


@pytest.mark.parametrize("n_clusters", [3, 6, 40])
def test_intervals_cover_the_true_mean_only_when_clusters_are_respected(n_clusters):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(n_clusters), 20)
    values = rng.normal(size=(n_clusters, 500))[clusters] + rng.normal(size=(len(clusters), 500))  # 500 experiments
    assert 0.89 < coverage(bootstrap(values, clusters.tolist())) < 0.98
    assert coverage(bootstrap(values[:, :100])) < 0.6


def test_a_plain_interval_is_students_and_follows_its_seed():
    values = np.random.default_rng(0).normal(size=30)
    half_width = 2.045 * values.std(ddof=1) / 30**0.5
    assert bootstrap(values) == pytest.approx(values.mean() + np.array([0, -half_width, half_width]), abs=0.03)
    assert bootstrap(values) == bootstrap(values, ["one cluster"] * 30) != bootstrap(values, seed=1)


def test_the_edges():
    assert bootstrap([3]) == (3, 3, 3)
    assert bootstrap([True, False]) == (0.5, 0, 1)
    with pytest.raises(MinillmError, match="at least one"):
        bootstrap([])
