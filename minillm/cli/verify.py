"""`minillm verify`."""

from minillm.analysis.options.checkpoints import VerifyOptions
from minillm.cli.options import Checkpoint
from minillm.errors import MinillmError


def verify(checkpoint: Checkpoint, options: VerifyOptions) -> None:
    """Check that a model gives the token ids, logits, attention and greedy output that transformers gives.

    Example: minillm verify --model openai-community/gpt2
    """
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from minillm.analysis.verify import verify

    parity = verify(checkpoint.model, **options.as_dict(), progress=True)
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
