"""How sure a figure is: seeded bootstrap intervals."""

from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minillm.errors import MinillmError

N_RESAMPLES = 2000
LEVEL = 0.95
Floats = NDArray[np.float64]


class Interval(NamedTuple):
    """A mean and the ends of its confidence interval: floats, or arrays in the shape of one observation."""

    mean: Any
    low: Any
    high: Any


def bootstrap(
    values: ArrayLike,
    clusters: Sequence[Hashable] | None = None,
    *,
    seed: int = 0,
    level: float = LEVEL,
    limits: tuple[float, float] | None = None,
) -> Interval:
    """The mean of `values` [observation, ...], with its interval. For a paired test, pass the differences.

    Observations with the same label in `clusters` are resampled together, unless all have the same one.
    One observation says nothing of the spread, so its interval is `limits`: the least and the most that a value can be.
    """
    observed = np.asarray(values, dtype=np.float64)
    if limits and len(observed) == 1:
        only = observed[0]
        return Interval(only, np.zeros_like(only) + limits[0], np.zeros_like(only) + limits[1])
    means = _resampled_means(observed, clusters, seed=seed)
    extremes = observed.min(0), observed.max(0)
    return _widened(observed.mean(0), means, _units(len(observed), clusters).max() + 1, extremes, level)


def bootstrap_of(
    statistic: Callable[[Floats], float],
    values: ArrayLike,
    clusters: Sequence[Hashable] | None = None,
    *,
    limits: tuple[float, float],
    seed: int = 0,
) -> Interval:
    """A statistic of the means of `values` [observation, ...], such as their harmonic mean, with its interval.

    `limits` are the least and the most that the statistic can be. `clusters` are as in `bootstrap`.
    """
    observed = np.asarray(values, dtype=np.float64)
    resampled = [statistic(means) for means in _resampled_means(observed, clusters, seed=seed)]
    return _widened(statistic(observed.mean(0)), resampled, _units(len(observed), clusters).max() + 1, limits)


def auroc(values: ArrayLike, labels: ArrayLike, *, seed: int = 0) -> Interval | None:
    """The chance that a true case has a higher value than a false one, ties counting half. None without both.

    The two kinds of case are resampled apart, and the interval is widened for the rarer one.
    """
    scores = np.asarray(values, dtype=np.float64)
    is_true = np.asarray(labels, dtype=bool)
    true = scores[is_true]
    false = scores[~is_true]
    rng = np.random.default_rng(seed)
    if not true.size or not false.size:
        return None

    def area(higher: Floats, lower: Floats) -> float:
        lower = np.sort(lower)
        return float((lower.searchsorted(higher, "left") + lower.searchsorted(higher, "right")).mean() / 2 / lower.size)

    areas = [area(rng.choice(true, true.size), rng.choice(false, false.size)) for _ in range(N_RESAMPLES)]
    return _widened(area(true, false), areas, min(true.size, false.size), (0, 1))


def _resampled_means(values: ArrayLike, clusters: Sequence[Hashable] | None = None, *, seed: int = 0) -> Floats:
    """The mean of each bootstrap resample, as [resample, ...]."""
    observed = np.asarray(values, dtype=np.float64)
    if not observed.size:
        raise MinillmError("an interval needs at least one observation")
    units = _units(len(observed), clusters)
    sizes = np.bincount(units)
    rng = np.random.default_rng(seed)
    sums = np.zeros((len(sizes), observed[0].size))
    np.add.at(sums, units, observed.reshape(len(observed), -1))
    draws = (np.bincount(rng.integers(len(sizes), size=len(sizes)), minlength=len(sizes)) for _ in range(N_RESAMPLES))
    return np.reshape([counts @ sums / (counts @ sizes) for counts in draws], (-1, *observed.shape[1:]))


def _widened(
    estimate: ArrayLike, resampled: ArrayLike, n_units: int, limits: tuple[ArrayLike, ArrayLike], level: float = LEVEL
) -> Interval:
    """Return an estimate with the percentile interval of its resamples, widened as Student's interval is.

    Without that, an interval of few units is too narrow: of three, "95%" covers 75%.
    """
    centre = np.asarray(estimate, dtype=np.float64)
    tail = (1 - level) / 2
    n = max(n_units, 2)
    widening = np.sqrt(n / (n - 1)) * _student_quantile(level, n - 1) / NormalDist().inv_cdf(1 - tail)
    percentiles = np.quantile(np.asarray(resampled, dtype=np.float64), [tail, 1 - tail], axis=0)
    low, high = (centre + widening * (percentiles - centre)).clip(*limits)
    return Interval(centre, low, high) if centre.ndim else Interval(float(centre), float(low), float(high))


def _units(count: int, clusters: Sequence[Hashable] | None) -> NDArray[np.int64]:
    """The unit of resampling that each observation is in, numbered from 0."""
    if clusters is None:
        return np.arange(count)
    if len(clusters) != count:
        raise MinillmError(f"give a cluster for each of the {count} observations, not {len(clusters)}")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(clusters))}
    return np.array([numbers[label] for label in clusters]) if len(numbers) > 1 else np.arange(count)


def _student_quantile(level: float, freedom: int) -> float:
    """The t for which P(|T| < t) = level. With T = √freedom · tan θ, the density of θ is a power of its cosine."""
    angles = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(level * mass[-1], mass, angles[1:])))
