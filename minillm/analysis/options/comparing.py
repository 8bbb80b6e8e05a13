"""The arguments of comparing head scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from minillm.analysis.keywords import About, Options


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    """How sets of head scores are compared."""

    top: Annotated[int, About("How many of each one's best heads to follow.", low=1, high=10_000, metavar="K")] = 10
    score: Annotated[
        str | None, About("Which score of the detections. Default: the one that each was ranked by.", metavar="NAME")
    ] = None
    # The flag is the command's own, since other lists of names are split at spaces.
    labels: Annotated[Sequence[str], About("A name for each source.", flag=False)] = ()
