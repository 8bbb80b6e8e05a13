"""What a position study found, and how sure it is. Accuracies run from 0 to 100."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minillm.analysis.position.task import Item, Position
from minillm.analysis.results import Result, Rows, Run
from minillm.analysis.statistics import Interval, bootstrap, bootstrap_of

Floats = NDArray[np.float64]


class JudgedReply(NamedTuple):
    """The text of one reply, and how it was judged."""

    text: str
    measures: dict[str, float]  # "right", and what else the task and the method noted


class Attention(NamedTuple):
    """Where the last prompt token of the plain run attends."""

    documents: Floats  # [position, layer, document]: the weight on each, as a mean over items and heads
    gold: Floats  # [item, position]: all heads' mean weight on the gold documents
    retrieval_gold: Floats  # the same for the retrieval heads
    sink: Floats  # all heads' mean weight on the first token
    repeated: Floats  # [copy]: the weight on each, when all documents are the same one


@dataclass(frozen=True, eq=False)
class Study(Result):
    """Accuracy by the position of the gold document, for each method. Its main table is `accuracy`."""

    report_name = "position"

    run: Run
    title: str
    items: list[Item]
    skipped: dict[str, int]  # reason: how many items
    replies: dict[str, list[list[JudgedReply]]]  # method: [item, position]; "plain" comes first
    baselines: dict[str, list[JudgedReply]]  # name: [item]
    attention: Attention
    next_word: dict[Position, Interval]  # by length
    example: str  # a prompt
    input_file: dict[str, Any] | None = None

    @property
    def positions(self) -> list[Position]:
        return list(self.items[0].cases)

    def table(self, method: str, measure: str = "right") -> Floats:
        """A measure of every reply under one method, in percent, as [item, position]."""
        rows = [[100 * reply.measures.get(measure, np.nan) for reply in own] for own in self.replies[method]]
        return np.array(rows, dtype=np.float64)

    def interval(self, values: ArrayLike, chosen: Sequence[int] | None = None) -> Interval:
        """The mean and interval of one value for each item, over all items or over the chosen ones."""
        indices = list(range(len(self.items)) if chosen is None else chosen)
        clusters = [self.items[index].name for index in indices]
        return bootstrap(np.asarray(values)[indices], clusters, seed=self.run["settings"]["seed"])

    def curve(self, method: str = "plain", measure: str = "right") -> list[Interval]:
        """A measure's mean and interval at each position."""
        return [self.interval(column) for column in self.table(method, measure).T]

    def baseline(self, name: str) -> Interval:
        """The accuracy under a baseline prompt, such as "closed book" (no documents) or "gold only"."""
        return self.interval([100 * reply.measures["right"] for reply in self.baselines[name]])

    def has_measure(self, measure: str) -> bool:
        """True if the task notes this measure, such as "substring", the published score."""
        return measure in self.replies["plain"][0][0].measures

    def gap(self, method: str = "plain") -> float:
        """The best position's accuracy minus the worst's. Noise alone makes it positive."""
        return float(np.ptp(self.table(method).mean(0)))

    def dip(self, method: str = "plain") -> Interval:
        """For each question: its accuracy with the gold document first or last, minus that with it in the middle."""
        first, middle, last = self._first_middle_last(method)
        return self.interval((first + last) / 2 - middle)

    def verdict(self, method: str = "plain") -> str:
        """Name the shape of the accuracy curve.

        The dip alone cannot tell: it is also positive if only one end is good, and it is 0 on an even slope. So the
        first and the last position are compared too.
        """
        first, middle, last = self._first_middle_last(method)
        dip = self.dip(method)
        tilt = self.interval(first - last)
        is_tilted = tilt.low > 0 or tilt.high < 0
        worse_end = last if tilt.mean > 0 else first
        if dip.low > 0 and not (is_tilted and self.interval(worse_end - middle).low <= 0):
            return "a dip in the middle"
        if is_tilted:
            return "better at the start" if tilt.mean > 0 else "better at the end"
        return "better in the middle" if dip.high < 0 else "no effect detected"

    def _first_middle_last(self, method: str) -> tuple[Floats, Floats, Floats]:
        """Return each item's accuracy with the gold document first, in the middle, and last."""
        table = self.table(method)
        last = self.positions.index("last") if "last" in self.positions else -1
        return table[:, 0], table[:, 1:last].mean(1), table[:, last]

    def change(self, method: str) -> Interval:
        """The change in mean accuracy that a method brings, against the plain run on the same items."""
        return self.interval((self.table(method) - self.table("plain")).mean(1))

    def gap_change(self, method: str) -> Interval:
        """The change in `gap` that a method brings, against the plain run on the same items."""
        both = np.stack([self.table("plain"), self.table(method)], 1)
        clusters = [item.name for item in self.items]

        def change(means: Floats) -> float:  # [method, position]
            return float(np.ptp(means[1]) - np.ptp(means[0]))

        return bootstrap_of(change, both, clusters, limits=(-100, 100), seed=self.run["settings"]["seed"])

    def measures(self, method: str) -> dict[str, list[float]]:
        """The means of the other measures, by position."""
        names = dict.fromkeys(name for own in self.replies[method] for name in own[0].measures if name != "right")
        return {name: (np.nanmean(self.table(method, name), 0) / 100).tolist() for name in names}

    @cached_property
    def groups(self) -> dict[str, dict[Position, Interval]]:
        """The plain run's accuracy, by each thing other than position that sets items apart."""
        means = self.table("plain").mean(1)
        found: dict[str, dict[Position, list[int]]] = {}
        for index, item in enumerate(self.items):
            for name, value in item.groups.items():
                found.setdefault(name, {}).setdefault(value, []).append(index)
        return {name: {value: self.interval(means, own) for value, own in by.items()} for name, by in found.items()}

    def summary(self) -> dict[str, Any]:
        def of(method: str) -> dict[str, Any]:
            found = {"accuracy": self.table(method).mean(0).tolist(), "mean": float(self.table(method).mean())}
            found |= {"gap": self.gap(method), "dip": self.dip(method)._asdict(), "verdict": self.verdict(method)}
            return found | {"measures": self.measures(method)}

        def compared(method: str) -> dict[str, Any]:
            return of(method) | {
                "change": self.change(method)._asdict(),
                "gap_change": self.gap_change(method)._asdict(),
            }

        return {
            "n_items": len(self.items),
            "skipped": self.skipped,
            "input_file": self.input_file,
            "positions": self.positions,
            **of("plain"),
            "baselines": {name: self.baseline(name).mean for name in self.baselines},
            "methods": {method: compared(method) for method in list(self.replies)[1:]},
            "groups": {name: {value: x.mean for value, x in by.items()} for name, by in self.groups.items()},
            "next_word_accuracy": {length: x.mean for length, x in self.next_word.items()},
            "attention": {
                name: getattr(self.attention, name).mean(0).tolist() for name in ("gold", "retrieval_gold", "sink")
            },
            "repeated_document": self.attention.repeated.tolist(),
        }

    def tables(self) -> dict[str, Rows]:
        curves = [
            {"method": method, "position": position, "accuracy": x.mean, "low": x.low, "high": x.high}
            for method in self.replies
            for position, x in zip(self.positions, self.curve(method), strict=True)
        ]
        if self.has_measure("substring"):
            published = np.concatenate([self.table(method, "substring").mean(0) for method in self.replies])
            curves = [row | {"substring": x} for row, x in zip(curves, published.tolist(), strict=True)]
        attention = (
            {"position": self.positions[at], "layer": layer, "document": document, "weight": weight}
            for (at, layer, document), weight in np.ndenumerate(self.attention.documents)
        )
        by_method = list(self.replies.items())
        by_method += [(name, [[reply] for reply in replies]) for name, replies in self.baselines.items()]
        trials = (
            {"method": method, "item": item.name, **item.groups, "position": position}
            | {"answers": item.answers, "reply": reply.text, **reply.measures}
            for method, by_item in by_method
            for item, own in zip(self.items, by_item, strict=True)
            for position, reply in zip([None] if method in self.baselines else self.positions, own, strict=True)
        )
        return {"accuracy.csv": curves, "attention.csv": attention, "trials.jsonl": trials}
