"""Heads in the order of one score, and how sure that order is."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minillm.analysis.statistics import Interval, bootstrap

RETRIEVAL_THRESHOLD = 0.1  # a retrieval head's copy score is above this
TOP = 10  # the heads that two halves are compared on
N_SPLITS = 24


class RankedHead(NamedTuple):
    """One head's score, with its confidence interval."""

    layer: int
    head: int
    score: float
    low: float  # of the 95% interval
    high: float
    frequency: float  # the share of observations above 0

    @property
    def name(self) -> str:
        return head_name(self.layer, self.head)


@dataclass(frozen=True, eq=False)
class Ranking:
    """One score's values for every head in every observation, and the order of heads that follows."""

    values: Tensor  # [observation, layer, head]
    clusters: list[int]  # Observations of one cluster, such as a needle, are not independent.
    seed: int = 0
    limits: tuple[float, float] | None = None  # of a value, where it has any

    @cached_property
    def scores(self) -> Tensor:
        """Each head's mean over the observations, as [layer, head]."""
        return self.values.double().mean(0)

    @cached_property
    def interval(self) -> Interval:
        return bootstrap(self.values.numpy(), self.clusters, seed=self.seed, limits=self.limits)

    @cached_property
    def by_head(self) -> dict[tuple[int, int], RankedHead]:
        columns = self.scores.numpy(), self.interval.low, self.interval.high, (self.values > 0).numpy().mean(0)
        return {(i, j): RankedHead(i, j, *(float(x[i, j]) for x in columns)) for i, j in np.ndindex(self.scores.shape)}

    @cached_property
    def heads(self) -> list[RankedHead]:
        """Best first, without those that score exactly 0."""
        return sorted((head for head in self.by_head.values() if head.score), key=lambda head: -head.score)

    @cached_property
    def split_half(self) -> float | None:
        """The share of the top heads that two halves of the clusters agree on, averaged over random splits."""
        labels = sorted(set(self.clusters))
        clusters = np.array(self.clusters)
        rng = np.random.default_rng(self.seed)
        if len(labels) < 2 or not self.heads:
            return None
        chosen = (rng.permutation(labels)[: len(labels) // 2] for _ in range(N_SPLITS))
        halves = (torch.from_numpy(np.isin(clusters, each)) for each in chosen)
        count = min(TOP, len(self.heads))
        return float(np.mean([overlap(self.values[h].mean(0), self.values[~h].mean(0), count) for h in halves]))

    def by_kv_head(self, n_kv_heads: int) -> Tensor:
        """[layer, KV head]: the best score in each group, since one head that retrieves needs the group's cache."""
        return self.scores.view(len(self.scores), n_kv_heads, -1).amax(-1)


def is_retrieving(copy_score: float) -> bool:
    """True above the paper's threshold. A mean of exactly 0.1 is not, even where its sum has been rounded up."""
    return round(copy_score, 12) > RETRIEVAL_THRESHOLD


def overlap(first: Tensor, second: Tensor, count: int) -> float:
    """Return the fraction of their `count` best heads that two tables share. Only scores above 0 count."""

    def best(table: Tensor) -> set[int]:
        values, order = torch.sort(table.flatten(), descending=True, stable=True)
        return set(order[:count][values[:count] > 0].tolist())

    return len(best(first) & best(second)) / count


def head_name(layer: int, head: int) -> str:
    """Return a head's name as the papers write it, such as "18-7"."""
    return f"{layer}-{head}"
