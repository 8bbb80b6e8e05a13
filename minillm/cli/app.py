"""The `minillm` command."""

import gc
import io
import logging
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from minillm import __version__
from minillm.cli import attention, chat, compare, facts, position, retrieval, verify
from minillm.cli.options import with_flags
from minillm.cli.output import escape_controls, with_flag_names
from minillm.errors import MinillmError

COMMANDS: Sequence[Callable[..., None]] = (
    chat.chat,
    retrieval.detect,
    retrieval.ablate,
    compare.compare,
    attention.attend,
    attention.explain,
    facts.trace,
    facts.edit,
    position.position,
    position.dataset,
    verify.verify,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in COMMANDS:
    app.command()(with_flags(command))


@app.callback(invoke_without_command=True)
def _before(version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False) -> None:
    """A small transformer runtime that shows attention at full speed.

    Example: minillm attend --prompt "Ada lives in Oslo. Where does Ada live?"
    """
    if version:
        print(f"minillm {__version__}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An error that the user can put right ends it with one line instead of a traceback."""
    gc.set_threshold(100_000)  # Importing torch would otherwise start hundreds of collections that free nothing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A reply may hold what the locale cannot spell.
    for package in ("minillm", "minillm_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).handlers = [logging.StreamHandler()]
    try:
        app(arguments, prog_name="minillm")
    except (MinillmError, OSError) as error:
        sys.exit(f"error: {escape_controls(_message(error, sys.argv[1:] if arguments is None else arguments))}")
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError, on a CPU and on a GPU.
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        sys.exit("error: out of memory: use a shorter input, a smaller model or a narrower --dtype")


def _message(error: Exception, arguments: Sequence[str]) -> str:
    group: Any = typer.main.get_command(app)
    running = next((group.commands[word] for word in arguments if word in group.commands), group)
    return with_flag_names(error, running)
