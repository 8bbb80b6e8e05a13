"""The result of editing: the edit, and the scores before and after it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from minillm.analysis.facts import Fact
from minillm.analysis.results import Result, Rows, Run
from minillm.analysis.rome.edits import Edit, Update
from minillm.analysis.rome.evaluation import Judged, averaged, score
from minillm.analysis.rome.probes import Probe, Reading
from minillm.analysis.statistics import Interval


class Attempt(NamedTuple):
    """What became of one fact's update."""

    updates: list[Update]  # none if it was rolled back, or if it is part of MEMIT's
    perplexity: float  # with the update in
    rolled_back: str | None  # why
    fit: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Editing(Result):
    """An edit, and the model's scores before and after it. Its main table is `scores`."""

    report_name = "edit"

    run: Run
    facts: list[Fact]
    edit: Edit | None  # None if every update was rolled back, or if several facts were each edited alone
    layers: list[int]
    attempts: list[Attempt]
    probes: list[list[Probe]]  # each fact's own prompt, its paraphrases and neighbours, and its other subjects
    before: list[Judged]
    after: list[Judged]
    perplexity_before: float
    perplexity_after: float  # the worst, where facts were each edited alone
    layer_quality: dict[int, float]  # with layer="auto"
    heads: list[dict[str, Any]]  # for one fact: the weight from the last token onto the subject, before and after
    input_file: dict[str, Any] | None = None

    @cached_property
    def scores(self) -> dict[str, list[dict[str, float | None]]]:
        """Each fact's measures, under "before" and "after"."""
        return {
            when: [
                score(probes, judged.readings, unedited.readings)._asdict() | {"fluency": judged.fluency}
                for probes, judged, unedited in zip(self.probes, getattr(self, when), self.before, strict=True)
            ]
            for when in ("before", "after")
        }

    @cached_property
    def means(self) -> dict[str, dict[str, Interval]]:
        """Each measure's mean over the facts, with its interval, under "before" and "after"."""
        return {when: averaged(scores, self.run["settings"]["seed"]) for when, scores in self.scores.items()}

    def readings(self, number: int = 0) -> list[tuple[Probe, Reading, Reading]]:
        """Return each probe of one fact, with what the model makes of it before and after the edit."""
        return list(zip(self.probes[number], self.before[number].readings, self.after[number].readings, strict=True))

    @property
    def damage(self) -> str:
        """A sentence on how many other subjects the edit has given the target."""
        readings = [each for number in range(len(self.facts)) for each in self.readings(number)]
        counts = []
        for kind in ("near", "unrelated"):
            moved = [new.holds_target and not old.holds_target for probe, old, new in readings if probe.kind == kind]
            counts.append(f"{sum(moved):,} of {len(moved):,} {kind}")
        return f"Under the same prompt, the model newly writes the target for {' and '.join(counts)} subjects."

    @property
    def rolled_back(self) -> list[str]:
        """A line for each fact whose update was undone, with the reason."""
        pairs = zip(self.facts, self.attempts, strict=True)
        return [f"{fact}: {attempt.rolled_back}" for fact, attempt in pairs if attempt.rolled_back]

    def summary(self) -> dict[str, Any]:
        return {
            "n_facts": len(self.facts),
            "input_file": self.input_file,
            "layers": self.layers,
            **{when: {name: x.mean for name, x in means.items()} for when, means in self.means.items()},
            "perplexity": {"before": self.perplexity_before, "after": self.perplexity_after},
            **{key: getattr(self, key) for key in ("rolled_back", "layer_quality", "heads")},
        }

    def tables(self) -> dict[str, Rows]:
        means = [
            {"when": when, "measure": name, **x._asdict()}
            for when in self.means
            for name, x in self.means[when].items()
        ]
        numbers = range(len(self.facts))
        prompts = (row for number in numbers for row in self._prompt_rows(number))
        return {"scores.csv": means, "facts.jsonl": map(self._fact_row, numbers), "prompts.jsonl": prompts}

    def _fact_row(self, number: int) -> dict[str, Any]:
        fact = self.facts[number]
        attempt = self.attempts[number]
        row: dict[str, Any] = {key: getattr(fact, key) for key in ("prompt", "subject", "target", "original")}
        row |= {"rolled_back": attempt.rolled_back, "perplexity": attempt.perplexity, **attempt.fit}
        for when, scores in self.scores.items():
            found = scores[number] | {"text": getattr(self, when)[number].readings[0].text}
            row |= {f"{key}_{when}": value for key, value in found.items()}
        return row

    def _prompt_rows(self, number: int) -> Rows:
        for (kind, fact), *readings in self.readings(number):
            row = {"fact": number, "kind": kind, "prompt": fact.prompt, "original": fact.original}
            for when, reading in zip(("before", "after"), readings, strict=True):
                row |= {f"{key}_{when}": getattr(reading, key) for key in ("probability", "holds_target", "text")}
            yield row
