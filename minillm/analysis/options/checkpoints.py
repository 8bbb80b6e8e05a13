"""The arguments of loading and verifying a checkpoint."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from minillm.analysis.keywords import About
from minillm.analysis.options.common import Seeded, ShowsProgress

Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    About("What to compute in. auto is the stored type, or float16 on a card that has no bfloat16.", panel="Model"),
]
CheckpointName = Annotated[
    str | Path, About("A folder, a name under weights/, or a Hub id, of a model or a LoRA adapter.", panel="Model")
]
Device = Annotated[str, About("auto, cpu, cuda, cuda:N or mps.", panel="Model")]


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Seeded):
    """The options of loading a checkpoint that `verify` and the commands share."""

    revision: Annotated[str | None, About("A branch, tag or commit of a Hub model.", panel="Model")] = None
    base: Annotated[
        str | Path | None,
        About("Merge an adapter into this model, not the one that it names.", metavar="NAME[@REVISION]", panel="Model"),
    ] = None
    rope_scaling: Annotated[
        str | Mapping[str, Any] | None,
        About("Stretch the context, as in linear:10, or give the config's JSON.", metavar="TYPE:FACTOR", panel="Model"),
    ] = None

    @property
    def for_load(self) -> dict[str, Any]:
        """These options as keywords of `minillm.load`."""
        return {"revision": self.revision, "base": self.base, "rope_scaling": self.rope_scaling}


@dataclass(frozen=True)
class VerifyOptions(CheckpointOptions):
    """How `verify` loads a checkpoint, and how long a prompt it tries."""

    dtype: Dtype = "float32"
    device: Device = "auto"
    _: KW_ONLY
    length: Annotated[
        int | None, About("Tokens in the long prompt. Default: 2,048, or past the window or original context.", low=1)
    ] = None


@dataclass(frozen=True)
class _OneCheckpoint(ShowsProgress):
    name: CheckpointName


@dataclass(frozen=True)
class VerifyArguments(VerifyOptions, _OneCheckpoint):
    """The arguments of `verify`."""
