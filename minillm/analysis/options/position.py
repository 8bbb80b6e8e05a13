"""The arguments of the lost-in-the-middle studies and their training data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from minillm.analysis.keywords import About, Options
from minillm.analysis.options.common import Heads, Resumable, Seeded, ShowsProgress
from minillm.errors import MinillmError, check_range

if TYPE_CHECKING:
    from minillm.analysis.questions import Document, Question
    from minillm.text import Tokenizer


ANSWER_TOKENS = 40
_REMEDIES = "query-aware, pam, calibrated, calibrated-order, head-order, restart, parallel"


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(Options):
    """The option of the remedy that rescales attention to each document's calibrated relevance."""

    temperature: Annotated[
        float | None,
        About("Of the calibrated method's softmax; 0 takes 0.2 over the prompt's length.", low=0, high=10**6),
    ] = 5e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("temperature", self.temperature or None)
        check_range("`temperature`", self.temperature, 1e-12, 1e6)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(CalibrationOptions, Seeded):
    """The task of a position study, its size, and the remedies that it compares."""

    task: Annotated[str, About("kv (key-value retrieval), qa (question answering) or flenqa (reasoning).")] = "qa"
    methods: Annotated[
        Sequence[str], About(f"Remedies to compare with the plain run: all, or any of {_REMEDIES}.", flag="--method")
    ] = ()
    data: Annotated[str | Path | None, About("The papers' files or your own. Default: generated.", metavar="FILE")] = (
        None
    )
    items: Annotated[
        int | None, About("How many questions. Default: 40 for kv, 30 for qa, 6 for flenqa.", low=2, high=10_000)
    ] = None
    documents: Annotated[
        int | None,
        About("Documents in a prompt. Default: as in the file, or 40 pairs, or 10 passages.", low=3, high=10_000),
    ] = None
    positions: Annotated[int, About("How many places the gold document takes.", low=3, high=100)] = 5
    lengths: Annotated[
        Sequence[int] | None,
        About("Tokens of flenqa's texts. Default: 250, 500, 1000.", low=100, high=1_000_000, flag="--length"),
    ] = None
    uuids: Annotated[bool, About("Generate kv's keys at their published length, not as eight digits.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("methods", [name for name in dict.fromkeys(self.methods) if name != "plain"])


@dataclass(frozen=True, kw_only=True)
class StudyArguments(StudyOptions, Resumable):
    """The arguments of `position.study`."""

    heads: Heads = None


@dataclass(frozen=True)
class QuestionOnDocuments(ShowsProgress):
    """The arguments that `position.answer` and `position.rank` share."""

    question: Annotated[str, About("What to ask.")]
    documents: Annotated[Sequence["str | Document"], About("The texts that may hold the answer.")]
    _: KW_ONLY
    heads: Heads = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.documents or not self.question.strip():
            raise MinillmError("give a `question` and a list of one or more `documents`")


@dataclass(frozen=True)
class AnswerArguments(QuestionOnDocuments, CalibrationOptions):
    """The arguments of `position.answer`."""

    method: Annotated[str, About(f"plain, or one of the remedies: {_REMEDIES}.")] = "plain"
    _: KW_ONLY
    max_tokens: Annotated[int, About("The longest reply.", low=1)] = ANSWER_TOKENS


@dataclass(frozen=True)
class RankArguments(QuestionOnDocuments):
    """The arguments of `position.rank`."""

    by: Annotated[
        Literal["heads", "calibrated"], About("The retrieval heads' attention, or all heads' calibrated attention.")
    ] = "heads"


_USUAL_LENGTHS = {"in2": (4096, 32_768), "pam": (1024, 8192)}


def _fraction(help_text: str, flag: bool = False) -> About:
    return About(help_text, low=0, high=1, flag=flag)


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Seeded):
    """The format, the lengths and the mix of a set of training examples."""

    format: Annotated[Literal["in2", "pam"], About("Shuffled segments, or numbered documents to name.")] = "in2"
    min_length: Annotated[
        int | None, About("Tokens of the shortest context. Default: 4096, or 1024 for pam.", low=1)
    ] = None
    max_length: Annotated[
        int | None, About("Tokens of the longest context. Default: 32768, or 8192 for pam.", low=1, high=1_000_000)
    ] = None
    test_share: Annotated[float, _fraction("The share of the source passages in the test split.", flag=True)] = 0.1
    short_share: Annotated[float, _fraction("in2: the share of questions that keep their passage as it is.")] = 0.1
    hard_share: Annotated[float, _fraction("pam: the share whose distractors are the nearest by BM25.")] = 0.7
    shuffled_share: Annotated[float, _fraction("pam: the share whose distractors are shuffled.")] = 0.5
    unanswerable_share: Annotated[float, _fraction("pam: the share whose gold passages are left out.")] = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("`min_length`", self.min_length, 1, self.lengths[1])

    @property
    def lengths(self) -> tuple[int, int]:
        """The shortest and the longest context, with the format's defaults filled in."""
        usual_shortest, usual_longest = _USUAL_LENGTHS[self.format]
        longest = self.max_length or usual_longest
        return self.min_length or min(usual_shortest, longest), longest


@dataclass(frozen=True)
class DatasetArguments(DatasetOptions, ShowsProgress):
    """The arguments of `position.write_training_data`."""

    tokenizer: Annotated["Tokenizer", About("It measures the lengths.")]
    questions: Annotated[
        str | Path | Sequence["Question"],
        About("A file of records with question, answer and passage, or a list of Question."),
    ]
    folder: Annotated[str | Path, About("Where train.jsonl and test.jsonl go.")]
