"""The arguments of the attention viewer and the self-explanation check."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from minillm.analysis.keywords import About, Options
from minillm.analysis.options.common import Heads, Resumable, Seeded

if TYPE_CHECKING:
    from minillm.analysis.questions import Question


@dataclass(frozen=True, kw_only=True)
class AttendOptions(Options):
    """How the attention viewer's reply is generated, and what is kept of it."""

    max_tokens: Annotated[int, About("The longest reply.", low=1, high=512)] = 64
    heads: Heads = None
    chat: Annotated[bool, About("Ask in the chat template, or else continue the text as it is.")] = True
    every_row: Annotated[bool, About("Keep every head's whole rows, for maps.safetensors.", flag="--save-maps")] = False


@dataclass(frozen=True)
class AttendArguments(AttendOptions, Resumable):
    """The arguments of `rollout.attend`."""

    text: Annotated[str, About("What to ask the model.")]


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(Seeded):
    """How a self-explanation check is run and labelled.

    The three thresholds are published heuristics. They rest on 30 cases, and on a rollout formula other than ours.
    """

    max_tokens: Annotated[int, About("The longest answer, and the longest explanation.", low=1, high=4096)] = 48
    aggregate: Annotated[Literal["mean", "last"], About("Which of a reply's steps count.")] = "mean"
    consistent_kl: Annotated[float, About("A consistent answer has a KL divergence below this.", flag=False)] = 0.1
    suspect_kl: Annotated[float, About("A suspect answer has a KL divergence above this.", flag=False)] = 1.0
    ratio_threshold: Annotated[
        float, About("The context-to-answer ratio is above this if consistent, and below it if suspect.", flag=False)
    ] = 1.0


@dataclass(frozen=True)
class ExplainArguments(ExplainOptions, Resumable):
    """The arguments of `rollout.explain`."""

    prompt: Annotated[str, About("The question to ask.")]


@dataclass(frozen=True)
class ExplainQuestionsArguments(ExplainOptions, Resumable):
    """The arguments of `rollout.explain_questions`."""

    questions: Annotated[
        str | Path | Sequence["Question"],
        About("A file of records with question and answer, and perhaps a passage; or a list of Question."),
    ]
