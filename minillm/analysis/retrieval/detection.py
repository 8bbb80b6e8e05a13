"""Finding the retrieval heads, and what a detection returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from minillm.analysis.options.retrieval import DetectArguments, TrialOptions
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.analysis.retrieval.failures import NeedleAttention, PassRate, needle_attention, pass_rates
from minillm.analysis.retrieval.judging import PASS_MARK
from minillm.analysis.retrieval.outcomes import Outcome, run_trials
from minillm.analysis.retrieval.ranking import TOP, RankedHead, Ranking, head_name, is_retrieving
from minillm.analysis.retrieval.scoring import SCORES
from minillm.analysis.retrieval.trials import Plan, build_trials, is_short
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.errors import MinillmError, check_choice
from minillm.model import Config, Transformer
from minillm.text import Tokenizer
from minillm.text.spelling import Piece, spell

PROVISIONAL_HEADS = 5


@dataclass(frozen=True, eq=False)
class Detection(Result):
    """The heads in order of their scores, and the trials that the scores come from. Its main table is `heads`."""

    report_name = "detect"

    run: Run
    config: Config
    rankings: dict[str, Ranking]  # by score, without those that have nothing to go by
    plan: Plan | None = None  # None for labelled examples
    outcomes: list[Outcome] = field(default_factory=list)  # in the order of the plan's trials
    spellings: list[list[Piece]] = field(default_factory=list)  # each trial's answer, piece by piece
    input_file: dict[str, Any] | None = None  # of labelled examples

    @property
    def ranked_by(self) -> str:
        return str(self.run["settings"]["scores"][0])

    @property
    def ranking(self) -> list[RankedHead]:
        """The heads in order of the first score, best first."""
        return self.rankings[self.ranked_by].heads if self.ranked_by in self.rankings else []

    @property
    def scores(self) -> Tensor:
        """The first score of every head, as [layer, head]."""
        if self.ranked_by not in self.rankings:
            raise self.no_ranking_error()
        return self.rankings[self.ranked_by].scores

    @property
    def passed(self) -> list[Outcome]:
        """The trials in which the model's reply held the answer."""
        return [outcome for outcome in self.outcomes if outcome.passed]

    @property
    def retrieval_heads(self) -> list[RankedHead]:
        """The heads whose copy score is above the paper's threshold of 0.1, best first."""
        heads = self.rankings["copy"].heads if "copy" in self.rankings else []
        return [head for head in heads if is_retrieving(head.score)]

    @cached_property
    def pass_rates(self) -> list[PassRate]:
        """How many trials passed at each length of the haystack."""
        return pass_rates(self.outcomes, self.run["settings"]["seed"])

    @cached_property
    def needle_attention(self) -> dict[str, NeedleAttention]:
        """The top ten heads' attention on the answer, in the trials that "passed" and in those that "failed"."""
        heads = [(head.layer, head.head) for head in self.ranking[:TOP]]
        return needle_attention(self.outcomes, heads, self.run["settings"]["seed"])

    @property
    def why_no_ranking(self) -> str | None:
        """Why `ranking` is empty, as the summary and the report say it. None if it is not."""
        return self._why_no_ranking("--scores query")

    def no_ranking_error(self) -> MinillmError:
        return MinillmError("no ranking, as " + str(self._why_no_ranking('`scores="query"`')))

    def _why_no_ranking(self, query_score: str) -> str | None:
        verdicts = [outcome.verdict for outcome in self.outcomes if outcome.verdict]
        if self.ranking:
            return None
        if self.passed or not SCORES[self.ranked_by].needs_reply:
            return f"no head has a {SCORES[self.ranked_by].title.lower()} other than 0"
        best = max(verdict.gated_recall for verdict in verdicts)
        cause = f"a reply needs over {PASS_MARK}% of the answer's words, and the best had {best:.0f}%"
        if not any(verdict.reply.strip() for verdict in verdicts):
            cause = "the model ended every reply without writing anything"
        return f"none of the {len(verdicts)} trials passed: {cause} ({query_score} needs no reply)"

    def summary(self) -> dict[str, Any]:
        return {
            "n_layers": self.config.n_layers,
            "heads_per_layer": self.config.n_heads,
            "n_trials": len(self.outcomes) or len(self.rankings[self.ranked_by].values),
            "n_passed": len(self.passed),
            "input_file": self.input_file,
            "retrieval_heads": [head.name for head in self.retrieval_heads],
            "split_half": {name: ranking.split_half for name, ranking in self.rankings.items()},
            "needle_attention": {name: each.mean._asdict() for name, each in self.needle_attention.items()},
            "why_no_ranking": self.why_no_ranking,
            "top_heads": [[head.name, head.score] for head in self.ranking],
        }

    def tables(self) -> dict[str, Rows]:
        tables = {"heads.csv": self._head_rows()} if self.rankings else {}
        if self.outcomes:
            tables["trials.jsonl"] = map(self._trial_row, self.outcomes)
        if self.pass_rates:
            tables["pass_rate.csv"] = self._pass_rate_rows()
        if self.needle_attention:
            tables["needle_attention.csv"] = self._attention_rows()
        return tables

    def _pass_rate_rows(self) -> Rows:
        for length, n_trials, n_passed, (percent, low, high) in self.pass_rates:
            counts = {"length": length, "n_trials": n_trials, "n_passed": n_passed}
            yield counts | {"percent": percent, "low": low, "high": high}

    def _attention_rows(self) -> Rows:
        for place, head in enumerate(self.ranking[:TOP]):
            row: dict[str, Any] = {"layer": head.layer, "head": head.head}
            for name, (_, (mean, low, high), _) in self.needle_attention.items():
                row |= {name: mean[place], f"{name}_low": low[place], f"{name}_high": high[place]}
            yield row

    def _head_rows(self) -> Rows:
        group = self.config.n_heads // self.config.n_kv_heads
        for layer, head in next(iter(self.rankings.values())).by_head:
            row: dict[str, Any] = {"layer": layer, "head": head, "kv_head": head // group}
            for name, ranking in self.rankings.items():
                columns = name, f"{name}_low", f"{name}_high", f"{name}_frequency"
                row.update(zip(columns, ranking.by_head[layer, head][2:], strict=True))
            yield row

    def _trial_row(self, outcome: Outcome) -> dict[str, Any]:
        assert self.plan
        trial = outcome.trial
        copying = outcome.scores["copy"][0].nonzero().tolist() if "copy" in outcome.scores else []
        return {
            "item": self.plan.needles.index(trial.needle),
            "length": trial.length,
            "depth": trial.depth,
            "achieved_depth": trial.achieved_depth,
            "answer": trial.needle.answer,
            "reply_start": trial.reply_start,
            **(outcome.verdict._asdict() if outcome.verdict else {}),
            "passed": outcome.passed,
            "scores": {head_name(i, j): float(outcome.scores["copy"][0, i, j]) for i, j in copying},
            "span": [trial.span.start, trial.span.stop],
            "prompt_ids": trial.prompt_ids,
        }


@analysis_call(DetectArguments)
def detect(model: Transformer, tokenizer: Tokenizer, options: DetectArguments, sweep: Sweep) -> Detection:
    """Hide facts in long texts, ask for them, and rank the heads by how they attend to the fact meanwhile."""
    for name in () if options.scores is None else options.scores or [""]:
        check_choice("score", name, SCORES)
    plan = build_trials(tokenizer, model.config.context_limit, options.only(TrialOptions))
    scores = _chosen_scores(options.scores, plan)
    run = sweep.begin(describe_run("detect", model, {**plan.describe(), "scores": scores}, template=plan.template))
    outcomes = _run_short_trials_first(model, tokenizer, plan, scores, sweep)
    answers = [tuple(trial.prompt_ids[trial.span.start : trial.span.stop]) for trial in plan.trials]
    spelled = {answer: spell(tokenizer, answer, mid_text=True) for answer in set(answers)}
    return Detection(run, model.config, rank(plan, outcomes), plan, outcomes, [spelled[each] for each in answers])


def _chosen_scores(asked: Sequence[str] | None, plan: Plan) -> list[str]:
    if asked is None:
        return [name for name in SCORES if name != "query" or plan.wording.asks_last]
    if "query" in asked and not plan.wording.asks_last:
        raise MinillmError("the query score needs a {question} after the {context} in `prompt_format`")
    return list(dict.fromkeys(asked))


def _run_short_trials_first(
    model: Transformer, tokenizer: Tokenizer, plan: Plan, scores: list[str], sweep: Sweep
) -> list[Outcome]:
    """Return the outcomes in the plan's order, and note a provisional ranking once the short trials have ended."""
    goes_first = [is_short(trial.length, plan.max_length) for trial in plan.trials]
    if not any(goes_first):
        return run_trials(model, tokenizer, plan, scores, sweep)
    short_trials = list(compress(plan.trials, goes_first))
    short = run_trials(model, tokenizer, replace(plan, trials=short_trials), scores, sweep, "Short trials")
    if (ranking := rank(plan, short).get(scores[0])) and ranking.heads:
        best = ", ".join(f"{head.name} ({head.score:.2f})" for head in ranking.heads[:PROVISIONAL_HEADS])
        sweep.note(f"Provisional ranking, from {len(short)} short trials: {best}")
    elif SCORES[scores[0]].needs_reply:
        sweep.note(f"No ranking so far: {sum(each.passed for each in short)} of {len(short)} short trials passed.")
    long_trials = [trial for trial, is_done in zip(plan.trials, goes_first, strict=True) if not is_done]
    long = run_trials(model, tokenizer, replace(plan, trials=long_trials), scores, sweep, "Long trials")
    stages = {True: iter(short), False: iter(long)}
    return [next(stages[each]) for each in goes_first]


def rank(plan: Plan, outcomes: list[Outcome]) -> dict[str, Ranking]:
    """Rank the heads by each score. A score that needs a reply counts only the trials that passed."""
    rankings = {}
    numbers = {needle: number for number, needle in enumerate(plan.needles)}
    for name in outcomes[0].scores:
        counted = [
            each for each in outcomes if (each.passed or not SCORES[name].needs_reply) and len(each.scores[name])
        ]
        needles = [numbers[each.trial.needle] for each in counted]
        units = needles if len(set(needles)) > 1 else range(len(counted))
        clusters = [unit for unit, each in zip(units, counted, strict=True) for _ in range(len(each.scores[name]))]
        if counted:
            values = torch.cat([each.scores[name] for each in counted])
            rankings[name] = Ranking(values, clusters, plan.settings.seed, SCORES[name].limits)
    return rankings
