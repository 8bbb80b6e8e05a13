"""The arguments that several analyses share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from minillm.analysis.keywords import About, Options

if TYPE_CHECKING:
    from minillm.analysis.facts import Fact
    from minillm.analysis.retrieval import HeadSource
    from minillm.analysis.sweep import Sweep


Progress = Callable[[str, int, int], object]  # It is told what is being done, how many are done, and how many in all.

HEAD_SOURCES = "A detection or its folder, a head_score or QRHead file, or in Python a list of (layer, head)."
Heads = Annotated["HeadSource | None", About(f"The retrieval heads. {HEAD_SOURCES}", metavar="PATH")]


@dataclass(frozen=True, kw_only=True)
class Seeded(Options):
    """The option of every call that draws random numbers."""

    seed: Annotated[int, About("Fixes every random choice.", low=0, high=2**63 - 1, panel="Model")] = 0


@dataclass(frozen=True, kw_only=True)
class ShowsProgress(Options):
    """The option of every call that takes long enough to show its progress."""

    progress: Annotated[
        bool | Progress | None,
        About(
            "By default progress shows in a terminal or a notebook. True shows it in a log too, False turns it off, "
            "and a function is called with (stage, done, total).",
            flag=False,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Resumable(ShowsProgress):
    """The options of a call that can save its trials as they end, and resume from them."""

    sweep: Annotated[
        "Sweep | None",
        About("From `sweeping(folder)`. It saves each trial, resumes, and shares work under torchrun.", flag=False),
    ] = None


FactPrompt = Annotated[str, About("Text that the target follows, with the subject in it or {} for it.")]
Subject = Annotated[str, About("What the fact is about.")]
Facts = Annotated[
    str | Path | Sequence["Fact"],
    About("CounterFact, ROME's known facts, a CSV of prompt, subject and target, or a list of Fact."),
]
