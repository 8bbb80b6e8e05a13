"""The flags that every command shares."""

from typing import Annotated, Literal

from typer import Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, Option(help="A checkpoint folder, a name under weights/, or a Hugging Face Hub id.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub model.")]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], Option(help="auto is the stored one.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, …")]
RopeScaling = Annotated[
    str | None,
    Option(metavar="TYPE:FACTOR", help="Stretch the context, for example linear:10, or give the config's JSON."),
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Fixes every random choice.")]
