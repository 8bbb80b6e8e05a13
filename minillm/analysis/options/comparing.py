"""The arguments of comparing head scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from minillm.analysis.keywords import About, Options
from minillm.analysis.options.common import HEAD_SOURCES

if TYPE_CHECKING:
    from minillm.analysis.retrieval import HeadSource


@dataclass(frozen=True)
class CompareOptions(Options):
    """How two sets of head scores are compared."""

    top: Annotated[int, About("How many of the best heads to compare.", low=1, high=10_000, metavar="K")] = 10


@dataclass(frozen=True)
class _TwoSources(Options):
    first: Annotated["HeadSource", About(HEAD_SOURCES)]
    second: Annotated["HeadSource", About("Another of those.")]


@dataclass(frozen=True)
class CompareArguments(CompareOptions, _TwoSources):
    """The arguments of `retrieval.compare`."""
