"""The ways of scoring a head. Each is one entry of SCORES, and all read the same run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.retrieval.trials import Trial
from minillm.model import WatchResult


class Evidence(NamedTuple):
    """What the scores are computed from: a trial, the model's reply, and the attention that was watched."""

    trial: Trial
    reply_ids: list[int]
    seen: WatchResult
    null_focus: Tensor | None  # the trial's focus under a question that asks nothing


class ScoringMethod(NamedTuple):
    """One way of scoring heads: what it needs to watch, and how it turns that into numbers."""

    title: str
    watch: Callable[[Trial], dict[str, Any]]  # the arguments of the Watch that it needs
    measure: Callable[[Evidence], Tensor]  # [observation, layer, head]; a head's score is the mean of all trials'
    needs_reply: bool  # If so, only trials that pass count.
    limits: tuple[float, float] | None = None  # the least and the most that an observation can be


def copied(prompt_ids: Sequence[int], span: range, reply_ids: Sequence[int], strongest: Tensor) -> Tensor:
    """[layer, head, answer token]: whether the head ever looked hardest at that token while the model wrote it.

    `strongest` [step, layer, head] is the key with the most weight in the row that produced each token.
    """
    answer_ids = strongest.new_tensor(prompt_ids[span.start : span.stop])
    same_token = strongest.new_tensor(reply_ids)[:, None] == answer_ids  # [step, answer]
    looked = strongest[..., None] == strongest.new_tensor(span)  # [step, layer, head, answer]
    return (looked & same_token[:, None, None]).any(0)


def filtered_sum(x: Tensor) -> Tensor:
    """Sum over the last axis, leaving out entries that are two or more standard deviations below the mean.

    If all entries are equal, all count.
    """
    deviation = x.std(-1, keepdim=True) if x.shape[-1] > 1 else torch.zeros_like(x)
    return (x * ((x > x.mean(-1, keepdim=True) - 2 * deviation) | (deviation == 0))).sum(-1)


def copies_in(evidence: Evidence) -> Tensor:
    """Return `copied` for one trial: [layer, head, answer token]."""
    trial, reply_ids, seen, _ = evidence
    return copied(trial.prompt_ids, trial.span, reply_ids, seen.top_index[..., 0])


def _logit_contribution(evidence: Evidence) -> Tensor:
    """Return [step, layer, head] for the steps that write a token of the answer.

    Each value is what the head adds to that token's logit from the answer's keys, minus what as many other keys add on
    average.
    """
    trial, reply_ids, seen, _ = evidence
    inside, whole = seen.contribution["answer"], seen.contribution[None]
    n_written = whole.new_tensor(range(len(reply_ids)))[:, None, None]
    n_other_keys = len(trial.prompt_ids) - len(trial.span) + n_written
    answer_ids = trial.prompt_ids[trial.span.start : trial.span.stop]
    steps = [step for step, token in enumerate(reply_ids) if token in answer_ids]
    return (inside - len(trial.span) / n_other_keys * (whole - inside))[steps]


def _query_focused_mass(evidence: Evidence) -> Tensor:
    """Return [1, layer, head]: the question's attention on the needle, minus that of a question that asks nothing."""
    assert evidence.seen.focus is not None
    assert evidence.null_focus is not None
    return filtered_sum(evidence.seen.focus - evidence.null_focus)[None]


SCORES = {
    "copy": ScoringMethod(
        "Copy score", lambda trial: {"top_k": 1}, lambda e: copies_in(e).double().mean(-1)[None], True, (0, 1)
    ),
    "logit": ScoringMethod(
        "Logit contribution",
        lambda trial: {"spans": {"answer": trial.span}, "contribution": True},
        _logit_contribution,
        True,
    ),
    "query": ScoringMethod(
        "Query-focused mass", lambda trial: {"focus": trial.focus}, _query_focused_mass, False, (-1, 1)
    ),
}
