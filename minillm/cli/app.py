"""The `minillm` command."""

import logging
import sys
from collections.abc import Sequence

import typer

from minillm.cli.chat import chat
from minillm.cli.detect import detect
from minillm.cli.verify import verify
from minillm.errors import MinillmError

app = typer.Typer(
    help="A small transformer runtime that shows attention at full speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (chat, detect, verify):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    for package in ("minillm", "minillm_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).handlers = [logging.StreamHandler()]
    try:
        app(arguments, prog_name="minillm")
    except (MinillmError, OSError) as error:
        sys.exit(f"error: {error}")
