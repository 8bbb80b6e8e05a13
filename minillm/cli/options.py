"""From classes of options to flags. A command takes such a class as one parameter, and gets a flag for each field."""

import gc
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

from typer import Option

from minillm.analysis.keywords import About, Declared, Options, alternatives, declared, explanation
from minillm.analysis.options.checkpoints import CheckpointName, CheckpointOptions, Device, Dtype
from minillm.analysis.options.position import StudyArguments
from minillm.analysis.options.retrieval import AblateArguments
from minillm.analysis.options.rollout import AttendOptions

if TYPE_CHECKING:
    from minillm.model import Transformer
    from minillm.text import Tokenizer

WithHeads = TypeVar("WithHeads", AblateArguments, AttendOptions, StudyArguments)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Default: a folder under results/ that is named for the run.")
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use only the file's first N usable records.")]


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Options):
    """The --model flag."""

    model: CheckpointName = DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class Setup(CheckpointOptions, Checkpoint):
    """The flags that choose and load a model."""

    dtype: Dtype = "auto"
    device: Device = "auto"
    edit: Annotated[
        Sequence[Path],
        About("An edit.safetensors to apply. Edits made in turn go in that order.", metavar="FILE", panel="Model"),
    ] = ()

    def load(self) -> tuple["Transformer", "Tokenizer"]:
        from minillm.analysis.processes import own_device
        from minillm.checkpoint import load

        edits = []
        if self.edit:
            from minillm.analysis.rome import Edit

            edits = list(map(Edit.load, self.edit))
        device = own_device(self.device)
        model, tokenizer = load(self.model, self.dtype, device, **self.for_load)
        for edit in edits:
            edit.apply(model)
        gc.freeze()  # What has been imported stays, so the collector need not walk it again and again.
        return model, tokenizer


def with_heads_read(options: WithHeads) -> WithHeads:
    """The options with their file of heads read, so that a mistake in it does not wait for a large model to load."""
    from minillm.analysis.retrieval import head_scores

    return options if options.heads is None else replace(options, heads=head_scores(options.heads))


def help_of(options: type[Options], name: str) -> str:
    """The help of an argument that Python requires, for a command in which it is an optional flag."""
    return declared(options)[name].about.help


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it, with a parameter for each flag of its classes of options.

    A field that two of the classes have, such as `seed`, is one flag, and both get its value.
    """
    own = inspect.signature(command).parameters
    classes = {name: each.annotation for name, each in own.items() if _is_options(each.annotation)}
    fields = {
        name: {key: each for key, each in declared(options).items() if each.about.flag}
        for name, options in classes.items()
    }

    @wraps(command)
    def flat(**flags: Any) -> None:
        arguments = {name: flags[name] for name in own if name not in classes}
        for name, options in classes.items():
            given = {key: _parsed(flags[key], each) for key, each in fields[name].items() if flags[key] is not None}
            arguments[name] = options(**given)
        command(**arguments)

    parameters = {name: each for name, each in own.items() if name not in classes}
    parameters |= {key: _flag(each) for group in fields.values() for key, each in group.items()}
    flat.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [each.replace(kind=each.KEYWORD_ONLY) for each in parameters.values()]
    )
    flat.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return flat


def _is_options(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Options)


def _flag(option: Declared) -> inspect.Parameter:
    parameter, about = option
    kind = _flag_type(parameter.annotation)
    default = parameter.default
    help_text = explanation(about) if parameter.name != "seed" else about.help
    if get_origin(kind) is list:
        help_text += " It may be repeated."
        default = list(default) if default else None
    name = about.flag if isinstance(about.flag, str) else f"--{parameter.name.replace('_', '-')}"
    if default is True:
        name += f"/--no-{name.removeprefix('--')}"
    metavar = about.metavar or {int: "N", list[int]: "N", list[str]: "NAME"}.get(kind)
    flag = Option(name, help=help_text, metavar=metavar, rich_help_panel=about.panel)
    return parameter.replace(annotation=Annotated[kind | None, flag], default=default)


def _flag_type(kind: Any) -> Any:
    """The type that typer parses a flag as. An option that Python takes in several forms is given as text."""
    members = [member for member in alternatives(kind) if member is not NoneType]
    if len(members) > 1:
        return str
    (member,) = members
    if get_origin(member) is Sequence:
        return list[get_args(member)[0]]  # type: ignore[misc]
    return member if member in (bool, int, float) or get_origin(member) is Literal else str


def _parsed(value: Any, option: Declared) -> Any:
    kind = option.parameter.annotation
    if _flag_type(kind) == list[str]:
        return [name for text in value for name in re.findall(r"[^,\s]+", text)]
    if isinstance(value, str) and int in alternatives(kind) and value.isdecimal():
        return int(value)
    return value
