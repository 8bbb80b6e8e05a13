"""`minillm verify`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from minillm.cli import options
from minillm.errors import MinillmError


@dataclass(frozen=True)
class Checked(options.Checkpoint):
    dtype: options.Dtype = "float32"


def verify(
    checkpoint: Checked,
    length: Annotated[
        int | None,
        Option(min=1, help="Tokens in the long prompt.", show_default="2,048, or past the window or original context"),
    ] = None,
) -> None:
    """Check that a model gives the token ids, logits, attention and greedy output that transformers gives.

    Example: minillm verify --model openai-community/gpt2
    """
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from minillm.analysis.verify import verify

    flags = dict(vars(checkpoint))
    parity = verify(flags.pop("model"), **flags, length=length)
    table = Table(
        "check",
        Column("prompt", justify="right"),
        Column("found", justify="right"),
        "",
        Column("limit", justify="right"),
        Column("result", no_wrap=True),
        title=f"minillm in {parity.dtype} against transformers {parity.transformers_version}",
        box=box.SIMPLE,
    )
    for check in parity.checks:
        tokens = f"{check.length:,}" if check.length else ""
        result = "[green]ok" if check.passed else "[bold red]MISMATCH"
        table.add_row(check.name, tokens, f"{check.difference:.2g}", check.measure, f"{check.limit:.2g}", result)
    Console().print(table)
    if failed := sum(not check.passed for check in parity.checks):
        raise MinillmError(f"{failed} of {len(parity.checks)} checks differ from transformers")
