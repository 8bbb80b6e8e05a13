"""Comparing the head scores of two runs, two models or two tools."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minillm.analysis.keywords import takes
from minillm.analysis.options.comparing import CompareArguments
from minillm.analysis.results import FORMAT_VERSION, Result, Rows, Run, digest_of
from minillm.analysis.retrieval.heads import extent, head_scores
from minillm.analysis.retrieval.ranking import head_name, overlap
from minillm.model import Head

_MEASURES = ("pearson", "spearman", "overlap", "by_depth")


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(Result):
    """How alike two sets of head scores are.

    Head-by-head figures are None for models of different shapes, and a correlation is None if one side is flat.
    """

    run: Run
    pearson: float | None = None
    spearman: float | None = None
    overlap: float | None = None  # the share of the top heads that both have
    shared: list[Head]  # those heads
    by_depth: float | None  # the correlation of the scores' profiles over relative depth

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _MEASURES} | {"shared": [head_name(*x) for x in self.shared]}

    def tables(self) -> dict[str, Rows]:
        return {
            "measures.csv": [{"measure": name, "value": getattr(self, name)} for name in _MEASURES],
            "shared.csv": [{"layer": layer, "head": head} for layer, head in self.shared],
        }


@takes(CompareArguments)
def compare(options: CompareArguments) -> Comparison:
    """Correlate two sets of head scores, and find the top heads that both have."""
    first = head_scores(options.first)
    second = head_scores(options.second)
    top = options.top
    settings = {
        "first_sha256": digest_of(sorted(first.scores.items())),
        "second_sha256": digest_of(sorted(second.scores.items())),
        "top": top,
    }
    run = {"format_version": FORMAT_VERSION, "command": "compare", "settings": settings}

    # A list of heads does not tell its model's shape, so it takes the other side's, or the smallest that holds both.
    known = first.shape or second.shape
    last_head = [(known[0] - 1, known[1] - 1)] if known else []
    shape = extent([*first.scores, *second.scores, *last_head])
    x = first.table(first.shape or shape)
    y = second.table(second.shape or shape)
    by_depth = _correlation(_depth_profile(x), _depth_profile(y))
    if x.shape != y.shape:
        return Comparison(run=run, shared=[], by_depth=by_depth)
    return Comparison(
        run=run,
        pearson=_correlation(x, y),
        spearman=_correlation(_ranks(x), _ranks(y)),
        overlap=overlap(x, y, min(top, max(len(first.top()), len(second.top()), 1))),
        shared=[head for head in first.top(top) if head in second.top(top)],
        by_depth=by_depth,
    )


def _depth_profile(table: Tensor, n_bins: int = 10) -> Tensor:
    """Return the mean positive score in each tenth of the model's depth, so that models of any depth compare."""
    return table.clamp(min=0).mean(1).repeat_interleave(n_bins).view(n_bins, -1).mean(1)


def _ranks(table: Tensor) -> Tensor:
    """Return each score's rank. Ties, such as all the heads at 0, share their mean rank."""
    _, groups, counts = table.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - counts / 2)[groups]
    return ranks


def _correlation(x: Tensor, y: Tensor) -> float | None:
    value = float(torch.stack([x.flatten(), y.flatten()]).corrcoef()[0, 1])
    return None if math.isnan(value) else value
