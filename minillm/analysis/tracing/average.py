"""Traces of many facts, averaged by where a token stands to the subject."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minillm.analysis.facts import Cloze, Fact, Likelihood, encode, encode_whole, likelihoods, read_facts, start_id
from minillm.analysis.facts.likelihood import KNOWN_PROBABILITY
from minillm.analysis.options.tracing import TraceFactsArguments, TraceOptions
from minillm.analysis.records import input_file, screened
from minillm.analysis.results import Result, Rows, Run, describe_run, digest_of
from minillm.analysis.statistics import Interval, bootstrap
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.analysis.tracing.runs import RECORDED, Runs
from minillm.analysis.tracing.single import draw_noise, effect_rows, embedding_std, restored_maps
from minillm.decoding import record
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.text import Tokenizer

GROUPS = (
    "first subject token",
    "middle subject tokens",
    "last subject token",
    "first token after it",
    "further tokens",
    "last token",
)


class Traced(NamedTuple):
    """What the trace of one fact adds to the average."""

    fact: Fact
    likelihood: Likelihood  # of the whole target
    cloze: Cloze  # the test of the traced token
    p_clean: float
    p_corrupt: float
    scores: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Average(Result):
    """The traces of many facts, averaged over groups of tokens. Its main table is `effects`."""

    report_name = "trace"

    run: Run
    traces: list[Traced]
    unknown: list[Fact]  # passed over, since the model would not write their targets and gives them under 5%
    input_file: dict[str, Any] | None = None

    @property
    def p_clean(self) -> float:
        return fmean(each.p_clean for each in self.traces)

    @property
    def p_corrupt(self) -> float:
        return fmean(each.p_corrupt for each in self.traces)

    @cached_property
    def intervals(self) -> dict[str, dict[str, Interval]]:
        """The indirect effect at each layer, by kind and then by group. A group that no fact has is left out."""

        def pooled(kind: str, group: int) -> Interval | None:
            rows = [
                (number, (each.scores[kind][token] - each.p_corrupt).numpy())
                for number, each in enumerate(self.traces)
                for token in token_groups(each.cloze)[group]
            ]
            if not rows:
                return None
            facts, effects = zip(*rows, strict=True)
            return bootstrap(np.array(effects), facts, seed=self.run["settings"]["seed"])

        return {
            kind: {name: found for group, name in enumerate(GROUPS) if (found := pooled(kind, group))}
            for kind in self.traces[0].scores
        }

    @property
    def labels(self) -> list[str]:
        return list(next(iter(self.intervals.values())))

    @property
    def effects(self) -> dict[str, Tensor]:
        """The mean indirect effects by kind, as [group, layer]."""
        return {
            kind: torch.from_numpy(np.array([x.mean for x in own.values()])) for kind, own in self.intervals.items()
        }

    def summary(self) -> dict[str, Any]:
        return {
            "n_traced": len(self.traces),
            "n_unknown": len(self.unknown),
            "input_file": self.input_file,
            "p_clean": self.p_clean,
            "p_corrupt": self.p_corrupt,
            "total_effect": self.p_clean - self.p_corrupt,
            "tokens": self.labels,
            "scores": {kind: (table + self.p_corrupt).tolist() for kind, table in self.effects.items()},
        }

    def tables(self) -> dict[str, Rows]:
        def with_ends(row: dict[str, Any]) -> dict[str, Any]:
            _, low, high = self.intervals[row["kind"]][row["group"]]
            return row | {"low": low[row["layer"]], "high": high[row["layer"]]}

        known = [
            {"prompt": fact.prompt, "target": fact.target, "known": True, "input_ids": cloze.prompt}
            | {"subject_range": [cloze.subject.start, cloze.subject.stop], "p_clean": p_clean, "p_corrupt": p_corrupt}
            | {"traced_id": cloze.target[0], "p_target": likelihood.probability, "greedy": likelihood.is_greedy}
            | {"scores": {kind: table.tolist() for kind, table in scores.items()}}
            for fact, likelihood, cloze, p_clean, p_corrupt, scores in self.traces
        ]
        unknown = [{"prompt": fact.prompt, "target": fact.target, "known": False} for fact in self.unknown]
        return {
            "effects.csv": map(with_ends, effect_rows(self.effects, "group", self.labels)),
            "facts.jsonl": [*known, *unknown],
        }


@analysis_call(TraceFactsArguments)
def trace_facts(model: Transformer, tokenizer: Tokenizer, options: TraceFactsArguments, sweep: Sweep) -> Average:
    """Trace each of the facts that the model knows, as `trace` does, and average the effects."""
    given = read_facts(options.facts, "trace") if isinstance(options.facts, str | Path) else options.facts
    given = screened(given, lambda fact: encode(tokenizer, fact))
    settings = options.only(TraceOptions)
    limit = options.limit or len(given)
    clozes = encode_whole(tokenizer, given, start_id(model, tokenizer))
    inputs = {"facts_sha256": digest_of(given), "limit": options.limit}
    run = sweep.begin(describe_run("trace", model, inputs | settings.as_dict()))
    tried: list[Likelihood] = []
    known: list[int] = []
    while len(tried) < len(clozes) and len(known) < limit:
        tried += likelihoods(model, clozes[len(tried) : len(tried) + limit - len(known)])
        known = [index for index, each in enumerate(tried) if each.is_known]
    if not known:
        raise MinillmError(
            f"the model knows none of the {len(given)} facts: it would not write their targets, "
            f"and gives each under {KNOWN_PROBABILITY:.0%}"
        )
    std = embedding_std(model, [clozes[index] for index in known])

    def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
        for number in todo:
            cloze = clozes[known[number]]
            noise = draw_noise(model, cloze, settings, std, known[number])
            runs = Runs(record(model, cloze.ids, sites=RECORDED), tokenizer, cloze, noise)
            yield number, [runs.place, runs.p_clean, runs.p_corrupt, restored_maps(runs, settings)]

    results = sweep.map("Facts", [clozes[index].prompt + clozes[index].target for index in known], work)
    traces = [
        Traced(given[index], tried[index], clozes[index].at(place), *found)
        for index, (place, *found) in zip(known, results, strict=True)
    ]
    unknown = [given[index] for index, each in enumerate(tried) if not each.is_known]
    return Average(run, traces, unknown, input_file(given))


def token_groups(cloze: Cloze) -> list[Sequence[int]]:
    """The tokens in each of GROUPS. One token may be in several."""
    subject = cloze.subject
    after = range(subject.stop, len(cloze.prompt))
    return [subject[:1], subject[1:-1], subject[-1:], after[:1], after[1:-1], [len(cloze.prompt) - 1]]
