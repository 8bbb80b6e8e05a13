"""Running the trials, and ranking the heads."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.results import Run, describe_run
from minillm.analysis.retrieval.scoring import PASS_MARK, Outcome, score_trial, stop_rule
from minillm.analysis.retrieval.trials import Plan, build_trials
from minillm.decoding import Sampling, generate_each
from minillm.errors import MinillmError
from minillm.model import Transformer, Watch
from minillm.text import Tokenizer

RETRIEVAL_THRESHOLD = 0.1  # a retrieval head's mean score is above this

Progress = Callable[[int, int], None]  # (trials done, trials in all)


class RankedHead(NamedTuple):
    layer: int
    head: int
    score: float  # the mean over the trials that passed
    frequency: float  # the share of those trials in which it copied anything

    @property
    def name(self) -> str:
        return head_name(self.layer, self.head)


@dataclass(frozen=True, eq=False)
class Detection:
    run: Run
    plan: Plan
    outcomes: list[Outcome]  # in the order of the plan's trials

    @cached_property
    def passed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.passed]

    @cached_property
    def trial_scores(self) -> Tensor:
        """[passed trial, layer, head]"""
        if not self.passed:
            raise MinillmError(self.why_no_ranking)
        return torch.stack([outcome.scores for outcome in self.passed])

    @property
    def scores(self) -> Tensor:
        """[layer, head], the mean over the trials that passed."""
        return self.trial_scores.mean(0)

    @cached_property
    def ranking(self) -> list[RankedHead]:
        """Every head that ever copied in a trial that passed, best first."""
        if not self.passed:
            return []
        scores, frequencies = self.scores.tolist(), (self.trial_scores > 0).double().mean(0).tolist()
        heads = [RankedHead(i, j, scores[i][j], frequencies[i][j]) for i, j in self.scores.nonzero().tolist()]
        return sorted(heads, key=lambda head: -head.score)

    @property
    def retrieval_heads(self) -> list[RankedHead]:
        return [head for head in self.ranking if head.score > RETRIEVAL_THRESHOLD]

    @property
    def n_heads(self) -> int:
        return self.outcomes[0].scores.numel()

    @property
    def why_no_ranking(self) -> str | None:
        if self.ranking:
            return None
        if self.passed:
            return "trials passed, but in none of them did a head copy a token of the answer"
        replies = Counter(outcome.reply.strip() for outcome in self.outcomes)
        paper = self.plan.settings.gate == "paper"
        best = max(outcome.recall if paper else outcome.distinctive_recall for outcome in self.outcomes)
        cause = f"a reply needs over {PASS_MARK}% of the answer's words, and the best had {best:.0f}%"
        if set(replies) == {""}:
            cause = "the model ended every reply without writing anything"
        return f"none of the {len(self.outcomes)} trials passed: {cause}"

    def sample_replies(self, passed: bool, count: int) -> list[Outcome]:
        """Trials with the commonest replies among those that passed or failed, the needles taking turns."""
        turns: list[tuple[int, Outcome]] = []
        for needle in self.plan.needles:
            own = [each for each in self.outcomes if each.passed == passed and each.trial.needle == needle]
            longest = {each.reply: each for each in own}
            common = Counter(each.reply for each in own).most_common(count)
            turns += enumerate(longest[reply] for reply, _ in common)
        return [outcome for _, outcome in sorted(turns, key=lambda turn: turn[0])[:count]]


def detect(model: Transformer, tokenizer: Tokenizer, *, progress: Progress | None = None, **options: Any) -> Detection:
    """Find the heads that copy a hidden fact out of a long text. The options are those of Settings."""
    plan = build_trials(tokenizer, model.config.context_limit, **options)
    return Detection(describe_detection(model, plan), plan, run_trials(model, tokenizer, plan, progress))


def run_trials(model: Transformer, tokenizer: Tokenizer, plan: Plan, progress: Progress | None = None) -> list[Outcome]:
    replies = generate_each(
        model,
        [trial.prompt_ids for trial in plan.trials],
        max_tokens=plan.settings.max_tokens,
        sampling=Sampling.greedy(),
        watch=Watch(top_k=1),
        stop=stop_rule(tokenizer),
    )
    outcomes = {}
    for index, reply in replies:
        assert reply.attention
        strongest = reply.attention.top_index[..., 0]
        outcomes[index] = score_trial(tokenizer, plan.trials[index], reply.tokens, strongest, plan.settings.gate)
        if progress:
            progress(len(outcomes), len(plan.trials))
    return [outcomes[index] for index in sorted(outcomes)]


def describe_detection(model: Transformer, plan: Plan) -> Run:
    return describe_run("detect", model, plan.describe(), template=plan.template)


def head_name(layer: int, head: int) -> str:
    return f"{layer}-{head}"
