import numpy as np
import pytest

from minillm import MinillmError
from minillm.analysis.statistics import auroc, bootstrap, bootstrap_of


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


def test_a_statistic_of_means_gets_the_interval_that_a_mean_gets():
    values, clusters = np.random.default_rng(0).normal(size=(12, 2)), list("abcd") * 3
    found = bootstrap_of(lambda means: means[0] - means[1], values, clusters, limits=(-9, 9), seed=3)
    assert found == pytest.approx(bootstrap(values[:, 0] - values[:, 1], clusters, seed=3))
    assert bootstrap_of(min, [[0, 1], [1, 1]], limits=(0, 1)) == (0.5, 0, 1)


def test_an_auroc_with_few_cases_of_one_kind_covers_chance(monkeypatch):
    monkeypatch.setattr("minillm.analysis.statistics.N_RESAMPLES", 200)
    rng, labels = np.random.default_rng(0), [True] * 4 + [False] * 30
    areas = [auroc(rng.normal(size=34), labels) for _ in range(150)]
    assert np.mean([area.low <= 0.5 <= area.high for area in areas]) > 0.9
