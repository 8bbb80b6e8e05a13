"""The `minillm` command."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import typer

from minillm.errors import MinillmError

app = typer.Typer(
    help="A small transformer runtime that shows attention at full speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in ("chat", "detect", "ablate", "compare", "attend", "explain", "trace", "edit", "position", "verify"):
    if find_spec(f"minillm.cli.{name}"):
        app.command()(getattr(import_module(f"minillm.cli.{name}"), name))


def main(arguments: Sequence[str] | None = None) -> None:
    for package in ("minillm", "minillm_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).handlers = [logging.StreamHandler()]
    try:
        app(arguments, prog_name="minillm")
    except (MinillmError, OSError) as error:
        sys.exit(f"error: {error}")
