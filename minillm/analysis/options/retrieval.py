"""The arguments of detection and ablation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from minillm.analysis.keywords import About
from minillm.analysis.options.common import Heads, Resumable, Seeded

if TYPE_CHECKING:
    from minillm.analysis.retrieval import Example, Needle


SHORTEST_HAYSTACK = 32  # Below this, a grid's cells would be less than a token apart.
Grid = Literal["lattice", "percent"]
Gate = Literal["distinctive", "paper"]
Needles = Annotated[
    str | Path | Sequence["Needle"] | None,
    About(
        "JSON lines, JSON or CSV with needle, question and real_needle (the answer); or a built-in set: literal "
        "(the default of a detection), held-out, indirect, chinese. Python also takes a list of Needle.",
        metavar="FILE",
        panel="Trials",
    ),
]
GridLengths = Annotated[
    int | None, About("Lengths in the grid. A detection has 16, or 20 for percent.", low=1, high=128, panel="Trials")
]
PerCell = Annotated[
    int,
    About(
        "Needles tried in each cell of the grid. They take turns, and a cell gets more if that is needed to try all of "
        "your own.",
        low=1,
        panel="Trials",
    ),
]


@dataclass(frozen=True, kw_only=True)
class TrialOptions(Seeded):
    """How the needle-in-a-haystack trials of a detection or an ablation are written and judged."""

    needles: Needles = None
    haystack: Annotated[
        str | Path | None,
        About("A text file or a folder of .txt files. Default: generated prose.", metavar="PATH", panel="Trials"),
    ] = None
    max_length: Annotated[
        int | None,
        About("Tokens of the longest haystack. Default: 4096, or what fits.", low=SHORTEST_HAYSTACK, panel="Trials"),
    ] = None
    grid: Annotated[
        Grid,
        About("Where the needles go. lattice shares the most work; percent is the paper's.", panel="Trials"),
    ] = "lattice"
    lengths: GridLengths = None
    per_cell: PerCell = 3
    prompt_format: Annotated[
        str | Path | None,
        About(
            r"Your own wording, with {context} and {question} in it and \n for a line break; or a file that holds it.",
            metavar="TEXT|FILE",
            panel="Prompt",
        ),
    ] = None
    system: Annotated[str | None, About("A system message.", metavar="TEXT", panel="Prompt")] = None
    chat: Annotated[bool, About("Ask in the model's chat template, if it has one.", panel="Prompt")] = True
    gate: Annotated[
        Gate,
        About(
            "Which of the answer's words a reply is judged by: those that the question does not give away, or all.",
            panel="Trials",
        ),
    ] = "distinctive"
    prime: Annotated[bool, About("Start the reply with the needle's words before the answer.", panel="Prompt")] = True
    max_tokens: Annotated[int, About("The longest reply.", low=1, panel="Trials")] = 50


@dataclass(frozen=True, kw_only=True)
class DetectArguments(TrialOptions, Resumable):
    """The arguments of `retrieval.detect`."""

    scores: Annotated[
        Sequence[str] | None,
        About("Which of copy, logit and query to compute. The first ranks the heads. Default: all."),
    ] = None


@dataclass(frozen=True)
class DetectLabelledArguments(Seeded, Resumable):
    """The arguments of `retrieval.detect_labelled`."""

    examples: Annotated[str | Path | Sequence["Example"], About("QRHead's labelled JSON, or a list of Example.")]
    _: KW_ONLY
    calibrate: Annotated[bool, About("Subtract the attention under a question that asks nothing.")] = True
    filtered: Annotated[bool, About("Leave out tokens two standard deviations or more below the mean.")] = True


@dataclass(frozen=True)
class AblateArguments(TrialOptions, Resumable):
    """The arguments of `retrieval.ablate`."""

    heads: Heads = None
    _: KW_ONLY
    needles: Needles = "held-out"
    lengths: GridLengths = 4
    per_cell: PerCell = 6
    top: Annotated[
        int | None,
        About(
            "How many heads to mask. Up to three smaller counts run too. Default: 10, or all of a list of "
            "(layer, head).",
            metavar="K",
        ),
    ] = None
    controls: Annotated[int, About("How many random draws of heads to compare with.", low=1, high=100)] = 3
    mode: Annotated[
        Literal["uniform", "zero", "mean"],
        About("A masked head attends evenly, writes nothing, or writes its mean output."),
    ] = "uniform"
    scope: Annotated[Literal["decode", "all"], About("Mask from the prompt's last token on, or at every token.")] = (
        "decode"
    )

    def __post_init__(self) -> None:
        for name in ("needles", "lengths"):  # None means an ablation's own default, not a detection's.
            if getattr(self, name) is None:
                self._set(name, getattr(AblateArguments, name))
        super().__post_init__()
