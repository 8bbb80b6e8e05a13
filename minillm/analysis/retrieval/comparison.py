"""Comparing head scores: of a base and its fine-tunes, of the steps of a training run, or of several tools."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.options.comparing import CompareOptions
from minillm.analysis.results import FORMAT_VERSION, Result, Rows, Run, digest_of
from minillm.analysis.retrieval.compared import Side, differing_settings, labels_for, read_side, step_order
from minillm.analysis.retrieval.heads import HeadSource, extent
from minillm.analysis.retrieval.ranking import head_name, overlap
from minillm.errors import MinillmError, checks_keywords
from minillm.model import Head


class Agreement(NamedTuple):
    """How alike two sets of head scores are.

    Head-by-head figures are None for models of different shapes, and a correlation is None if one side is flat.
    """

    pearson: float | None = None
    spearman: float | None = None
    overlap: float | None = None  # the share of the top heads that both have
    by_depth: float | None = None  # the correlation of the scores' profiles over relative depth


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(Result):
    """How each head's score moves across several sources, and how alike each two of them are.

    `pearson`, `spearman`, `overlap` and `by_depth` are the `Agreement` of the first source with the last. Its tables
    know a source by its index in `labels`.
    """

    report_name = "compare"

    run: Run
    labels: list[str]
    sides: list[Side]

    @cached_property
    def by_source(self) -> dict[int, Tensor]:
        """The scores as [layer, head], for each source that has any."""
        scored = {index: side.scores for index, side in enumerate(self.sides) if side.scores}
        # A list of heads does not tell its model's shape, so it takes another side's, or the smallest that holds all.
        known = next(filter(None, (side.shape for side in self.sides)), None)
        listed = [head for scores in scored.values() if not scores.shape for head in scores.scores]
        shape = extent([*listed, *([(known[0] - 1, known[1] - 1)] if known else [])])
        return {index: scores.table(scores.shape or shape) for index, scores in scored.items()}

    @cached_property
    def scores(self) -> Tensor | None:
        """[source, layer, head], with NaN for a source that has none. None if the models differ in shape."""
        tables = self.by_source
        if len({table.shape for table in tables.values()}) > 1:
            return None
        missing = torch.full_like(next(iter(tables.values())), math.nan)
        return torch.stack([tables.get(index, missing) for index in range(len(self.sides))])

    @cached_property
    def heads(self) -> list[Head]:
        """The heads that are among the top of any source, in order of their highest score."""
        if self.scores is None:
            return []
        peaks = torch.stack(list(self.by_source.values())).amax(0)
        heads = dict.fromkeys(head for index in self.by_source for head in self._top(index))
        return sorted(heads, key=lambda head: -float(peaks[head]))

    @property
    def shared(self) -> list[Head]:
        """The heads that are among the top of every source that has scores."""
        first, *others = map(self._top, self.by_source)
        return [head for head in first if self.scores is not None and all(head in top for top in others)]

    @cached_property
    def pairs(self) -> dict[tuple[int, int], Agreement]:
        """The agreement of each two sources that have scores."""
        return {pair: self._agreement(*pair) for pair in combinations(self.by_source, 2)}

    @property
    def ends(self) -> tuple[int, int]:
        """The first and the last source that have scores."""
        return min(self.by_source), max(self.by_source)

    @property
    def pearson(self) -> float | None:
        return self._of_ends.pearson

    @property
    def spearman(self) -> float | None:
        return self._of_ends.spearman

    @property
    def overlap(self) -> float | None:
        return self._of_ends.overlap

    @property
    def by_depth(self) -> float | None:
        return self._of_ends.by_depth

    @cached_property
    def differences(self) -> dict[str, list[Any]]:
        """Each source's value of every setting, other than the model, in which the detections differ."""
        return differing_settings(self.sides)

    @cached_property
    def depth_profiles(self) -> dict[int, Tensor]:
        """The mean positive score in each tenth of the model's depth, for each source that has scores."""
        return {index: _depth_profile(table) for index, table in self.by_source.items()}

    def summary(self) -> dict[str, Any]:
        return self._of_ends._asdict() | {
            "shared": [head_name(*head) for head in self.shared],
            "labels": self.labels,
            "without_scores": [label for index, label in enumerate(self.labels) if index not in self.by_source],
            "differences": self.differences,
        }

    def tables(self) -> dict[str, Rows]:
        return {
            "measures.csv": [{"measure": name, "value": value} for name, value in self._of_ends._asdict().items()],
            "scores.csv": self._score_rows(),
            "pairs.csv": [{"first": i, "second": j, **each._asdict()} for (i, j), each in self.pairs.items()],
            "shared.csv": [{"layer": layer, "head": head} for layer, head in self.shared],
            "sources.jsonl": self._source_rows(),
        }

    @property
    def _of_ends(self) -> Agreement:
        return self.pairs.get(self.ends, Agreement())

    def _top(self, index: int) -> list[Head]:
        scores = self.sides[index].scores
        return scores.top(self.run["settings"]["top"]) if scores else []

    def _agreement(self, first: int, second: int) -> Agreement:
        x, y = self.by_source[first], self.by_source[second]
        by_depth = _correlation(self.depth_profiles[first], self.depth_profiles[second])
        if x.shape != y.shape:
            return Agreement(by_depth=by_depth)
        count = max(len(self._top(first)), len(self._top(second)), 1)
        return Agreement(_correlation(x, y), _correlation(_ranks(x), _ranks(y)), overlap(x, y, count), by_depth)

    def _score_rows(self) -> Rows:
        for index, table in self.by_source.items():
            for layer, row in enumerate(table.tolist()):
                for head, score in enumerate(row):
                    low, high = self.sides[index].intervals.get((layer, head), (None, None))
                    yield {"source": index, "layer": layer, "head": head, "score": score, "low": low, "high": high}

    def _source_rows(self) -> Rows:
        for index, (label, side) in enumerate(zip(self.labels, self.sides, strict=True)):
            model = {key: (side.run or {}).get(key) for key in ("model", "revision", "base", "model_fingerprint")}
            trials = {"score": side.score_name, "n_trials": side.n_trials, "n_passed": side.n_passed}
            yield {"source": index, "label": label, **model, **trials}


@checks_keywords
def compare(
    first: HeadSource | Iterable[HeadSource] | Mapping[str, HeadSource],
    second: HeadSource | None = None,
    *more: HeadSource | int,
    top: int = 10,
    score: str | None = None,
    labels: Sequence[str] = (),
) -> Comparison:
    """Follow each head's score across two or more sources, and correlate each two of them.

    Args:
        first: a detection, its folder, a file of scores, a table, or a list of heads. If it stands alone, it is a list
            of all the sources, or a dict of them by label.
        second: another source.
        more: any further ones.
        top: how many of each source's best heads to follow.
        score: which score of the detections to take. Default: the one that each was ranked by.
        labels: a name for each source. Default: its revision, model or folder, whichever tells them apart.
    """
    sources: list[Any] = [first, second, *more]
    if len(sources) == 3 and type(sources[2]) is int:  # The count of heads may follow two sources without its keyword.
        top = sources.pop()
    if second is None and isinstance(first, Mapping):
        sources, labels = list(first.values()), labels or list(map(str, first))
    elif second is None:
        sources = list(first) if isinstance(first, Iterable) and not isinstance(first, str | Tensor) else [first]
    options = CompareOptions(top=top, score=score, labels=labels)
    if len(sources) < 2:
        raise MinillmError("a comparison needs two or more detections, or other sources of head scores")
    if options.labels and not len(set(options.labels)) == len(options.labels) == len(sources):
        raise MinillmError(f"`labels` must give each of the {len(sources)} sources a name of its own")

    sides = [read_side(source, options.score) for source in sources]
    if not any(side.scores for side in sides):
        raise MinillmError('no trial passed in any of these detections, so compare them by `score="query"`')
    labels = list(options.labels or labels_for(sides))
    order = range(len(sides)) if options.labels else step_order(labels)
    labels, sides = [labels[index] for index in order], [sides[index] for index in order]
    contents = [[side.run, side.scores and sorted(side.scores.scores.items())] for side in sides]
    settings = {"sources_sha256": digest_of(contents), "labels": labels, "top": options.top, "score": options.score}
    run = {"format_version": FORMAT_VERSION, "command": "compare", "settings": settings}
    return Comparison(run=run, labels=labels, sides=sides)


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
