"""Judging one trial: when the reply ends, whether it holds the answer, and which heads copied it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minillm.analysis.retrieval.settings import Gate
from minillm.analysis.retrieval.trials import Trial
from minillm.analysis.retrieval.words import distinctive_words, recall, words
from minillm.text import Tokenizer

PASS_MARK = 50  # a trial passes with a recall strictly above this


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcome:
    trial: Trial
    reply_ids: list[int]
    reply: str
    recall: float  # of all the answer's words, from 0 to 100
    distinctive_recall: float
    passed: bool
    scores: Tensor  # [layer, head] float64


def stop_rule(tokenizer: Tokenizer) -> Callable[[Sequence[int]], bool]:
    """A reply is over at the first line break after some text. End tokens and the step limit end it too."""
    return lambda reply_ids: "\n" in tokenizer.decode(reply_ids, skip_special=True).lstrip()


def score_trial(
    tokenizer: Tokenizer, trial: Trial, reply_ids: Sequence[int], strongest: Tensor, gate: Gate = "distinctive"
) -> Outcome:
    """`strongest` [step, layer, head] is the key with the most weight in the row that produced each token."""
    needle, reply = trial.needle, tokenizer.decode(reply_ids, skip_special=True, mid_text=True)
    plain = recall(words(needle.answer), reply)
    distinctive = recall(distinctive_words(needle.answer, needle.question), reply)
    return Outcome(
        trial=trial,
        reply_ids=list(reply_ids),
        reply=reply,
        recall=plain,
        distinctive_recall=distinctive,
        passed=(plain if gate == "paper" else distinctive) > PASS_MARK,
        scores=copied(trial.prompt_ids, trial.span, reply_ids, strongest).double().mean(-1),
    )


def copied(prompt_ids: Sequence[int], span: range, reply_ids: Sequence[int], strongest: Tensor) -> Tensor:
    """[layer, head, answer token]: whether the head ever looked hardest at that token while the model wrote it."""
    same_token = torch.tensor(reply_ids)[:, None] == torch.tensor(prompt_ids[span.start : span.stop])  # [step, answer]
    looked = strongest[..., None] == torch.tensor(span)  # [step, layer, head, answer]
    return (looked & same_token[:, None, None]).any(0)
