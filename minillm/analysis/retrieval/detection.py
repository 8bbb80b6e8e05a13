"""Finding the retrieval heads, and what a detection returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minillm.analysis.options.retrieval import DetectArguments, TrialOptions
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.analysis.retrieval.judging import PASS_MARK
from minillm.analysis.retrieval.outcomes import Outcome, run_trials
from minillm.analysis.retrieval.ranking import RETRIEVAL_THRESHOLD, RankedHead, Ranking, head_name
from minillm.analysis.retrieval.scoring import SCORES
from minillm.analysis.retrieval.trials import Plan, build_trials
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.errors import MinillmError, check_choice
from minillm.model import Config, Transformer
from minillm.text import Tokenizer
from minillm.text.spelling import Piece, spell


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
        return [head for head in heads if head.score > RETRIEVAL_THRESHOLD]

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

    def sample_replies(self, passed: bool, count: int) -> list[Outcome]:
        """Return up to `count` trials that passed, or that failed. Each needle's commonest replies come first."""
        ranked_replies: list[tuple[int, Outcome]] = []
        for needle in self.plan.needles if self.plan else ():
            own = [each for each in self.outcomes if each.passed == passed and each.trial.needle == needle]
            replies = [(each.verdict.reply, each) for each in own if each.verdict]
            common = Counter(reply for reply, _ in replies).most_common(count)
            longest = dict(replies)
            ranked_replies += enumerate(longest[reply] for reply, _ in common)
        return [outcome for _, outcome in sorted(ranked_replies, key=lambda pair: pair[0])[:count]]

    def summary(self) -> dict[str, Any]:
        return {
            "n_layers": self.config.n_layers,
            "heads_per_layer": self.config.n_heads,
            "n_trials": len(self.outcomes) or len(self.rankings[self.ranked_by].values),
            "n_passed": len(self.passed),
            "input_file": self.input_file,
            "retrieval_heads": [head.name for head in self.retrieval_heads],
            "split_half": {name: ranking.split_half for name, ranking in self.rankings.items()},
            "why_no_ranking": self.why_no_ranking,
            "top_heads": [[head.name, head.score] for head in self.ranking],
        }

    def tables(self) -> dict[str, Rows]:
        tables = {"heads.csv": self._head_rows()} if self.rankings else {}
        return tables | ({"trials.jsonl": map(self._trial_row, self.outcomes)} if self.outcomes else {})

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
    scores = list(SCORES if options.scores is None else dict.fromkeys(options.scores))
    for name in scores or [""]:
        check_choice("score", name, SCORES)
    plan = build_trials(tokenizer, model.config.context_limit, options.only(TrialOptions))
    run = sweep.begin(describe_run("detect", model, {**plan.describe(), "scores": scores}, template=plan.template))
    outcomes = run_trials(model, tokenizer, plan, scores, sweep)
    answers = [tuple(trial.prompt_ids[trial.span.start : trial.span.stop]) for trial in plan.trials]
    spelled = {answer: spell(tokenizer, answer, mid_text=True) for answer in set(answers)}
    return Detection(run, model.config, rank(plan, outcomes), plan, outcomes, [spelled[each] for each in answers])


def rank(plan: Plan, outcomes: list[Outcome]) -> dict[str, Ranking]:
    """Rank the heads by each score. A score that needs a reply counts only the trials that passed."""
    rankings = {}
    for name in outcomes[0].scores:
        counted = [
            each for each in outcomes if (each.passed or not SCORES[name].needs_reply) and len(each.scores[name])
        ]
        needles = [plan.needles.index(each.trial.needle) for each in counted]
        units = needles if len(set(needles)) > 1 else range(len(counted))
        clusters = [unit for unit, each in zip(units, counted, strict=True) for _ in range(len(each.scores[name]))]
        if counted:
            rankings[name] = Ranking(torch.cat([each.scores[name] for each in counted]), clusters, plan.settings.seed)
    return rankings
