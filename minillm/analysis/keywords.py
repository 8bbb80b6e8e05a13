"""How an option is declared once, and then serves Python, `help()`, type checkers and the command line.

An option is a field of a frozen dataclass that derives from `Options`:

    samples: Annotated[int, About("Draws of the noise.", low=1, high=100)] = 10

`takes` turns a function of such a dataclass into a function of its fields. Nothing here imports torch.
"""

import inspect
import math
import os
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ForwardRef, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

from minillm.errors import MinillmError, check_choice, check_keywords, check_range

Keywords = ParamSpec("Keywords")
SomeOptions = TypeVar("SomeOptions", bound="Options")
Returned = TypeVar("Returned")

_HOW_TO_RUN = ("sweep", "progress")  # These change no result.
_LISTED_LAST = ("seed", *_HOW_TO_RUN)
_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class About:
    """What an option's annotation says besides its type. The limits and choices of a list hold for each item."""

    help: str
    low: float | None = None
    high: float | None = None
    choices: Collection[str] = ()
    flag: str | bool = True  # True spells it as the keyword, False leaves it to Python, and text is its own spelling.
    metavar: str | None = None
    panel: str | None = None  # the heading that --help lists it under


class Declared(NamedTuple):
    """One option: its parameter, with the bare type as its annotation, and what else is known about it."""

    parameter: inspect.Parameter
    about: About


@dataclass(frozen=True)
class Options:
    """The base of all classes of options. Each value is converted to its declared type, and checked."""

    def __post_init__(self) -> None:
        for name, (parameter, about) in declared(type(self)).items():
            value = _converted(name, getattr(self, name), parameter.annotation)
            for item in value if isinstance(value, list) else [value]:
                _check(name, item, about)
            self._set(name, value)

    def as_dict(self) -> dict[str, Any]:
        """The values by keyword, without `sweep` and `progress`."""
        return {name: getattr(self, name) for name in declared(type(self)) if name not in _HOW_TO_RUN}

    def only(self, base: type[SomeOptions]) -> SomeOptions:
        """These options as an instance of one of their base classes, without the fields that it lacks."""
        return base(**{each.name: getattr(self, each.name) for each in fields(base)})

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def declared(options: type) -> dict[str, Declared]:
    """Return the options of a class by name. Those that most calls share, such as `seed`, come last."""
    found = {}
    parameters = inspect.signature(options).parameters
    for name in [*(x for x in parameters if x not in _LISTED_LAST), *(x for x in _LISTED_LAST if x in parameters)]:
        kind, about = get_args(parameters[name].annotation)
        found[name] = Declared(parameters[name].replace(annotation=kind), about)
    return found


def takes(
    options: Callable[Keywords, SomeOptions],
) -> Callable[[Callable[[SomeOptions], Returned]], Callable[Keywords, Returned]]:
    """Decorate `function(options)`, so that it is called with the fields of that class."""
    return lambda function: with_keywords(function, options, function)


def with_keywords(function: Callable[..., Any], options: Any, run: Callable[..., Returned]) -> Callable[..., Returned]:
    """Return the public form of `function`, which takes each field of the class `options` as a keyword.

    The public form builds an `options` from those keywords. It calls `run` with the arguments that come before the
    parameter named "options", and then with that instance.
    """
    own = inspect.signature(function)
    leading = list(own.parameters.values())[: list(own.parameters).index("options")]
    signature = own.replace(parameters=[*leading, *(_shown(each.parameter) for each in declared(options).values())])

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Returned:
        given = _bound(function.__name__, signature, arguments, keywords)
        first = [given.pop(parameter.name) for parameter in leading]
        return run(*first, options(**given))

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    call.__annotations__["return"] = signature.return_annotation
    lines = [_explained(name, each.about) for name, each in declared(options).items()]
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
    return call


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type alone."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def explanation(about: About) -> str:
    """An option's help, followed by its range."""
    if about.low is None:
        return about.help
    limits = f"At least {about.low:,}." if about.high is None else f"From {about.low:,} to {about.high:,}."
    return f"{about.help} {limits}"


def _explained(name: str, about: About) -> str:
    return textwrap.fill(f"{name}: {explanation(about)}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


def _shown(parameter: inspect.Parameter) -> inspect.Parameter:
    kind = parameter.annotation
    return parameter.replace(annotation=kind.__forward_arg__) if isinstance(kind, ForwardRef) else parameter


def _bound(
    call: str, signature: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    check_keywords(call, keywords, signature.parameters)
    try:
        return dict(signature.bind(*arguments, **keywords).arguments)
    except TypeError as error:
        raise MinillmError(f"{call}: {error}") from None


class _WrongType(Exception):
    pass


def _converted(name: str, value: Any, kind: Any) -> Any:
    if isinstance(kind, ForwardRef):  # Such a type needs torch, so the code that reads the value checks it.
        return value
    if isinstance(value, Iterator):
        value = list(value)
    for member in alternatives(kind):
        with suppress(_WrongType):
            return _as_type(value, member)
    if get_origin(kind) is Literal:
        check_choice(f"`{name}`", value, get_args(kind))
    wanted = " or ".join(_type_name(member) for member in alternatives(kind) if member is not NoneType)
    raise MinillmError(f"`{name}` must be {wanted}, not {' '.join(repr(value).split()):.60}")


def _as_type(value: Any, kind: Any) -> Any:
    if hasattr(value, "tolist"):  # an array, a tensor, or one of numpy's scalars
        is_one_row = getattr(value, "ndim", 0) == 2 and len(value) == 1 and kind == Sequence[int]
        value = (value[0] if is_one_row else value).tolist()  # transformers gives token ids as a batch of one row
    origin = get_origin(kind) or kind
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if origin is Sequence:
        return _as_list(value, get_args(kind)[0])
    if origin is Literal:
        fits = isinstance(value, str) and value in get_args(kind)
    elif isinstance(kind, str):  # the names of classes that cannot be imported without torch
        fits = any(base.__name__ in kind.split(" | ") for base in type(value).__mro__)
    elif kind is int:
        fits = is_number and value % 1 == 0
        value = int(value) if fits else value
    elif kind is float:
        fits = is_number and (isinstance(value, int) or not math.isnan(value))
    elif kind is Path:
        fits = isinstance(value, os.PathLike)
        value = Path(value) if fits else value
    else:
        fits = isinstance(value, origin)
    if not fits:
        raise _WrongType
    return value


def _as_list(value: Any, item_kind: Any) -> list[Any]:
    """A lone item stands for a list of one."""
    with suppress(_WrongType):
        return [_as_type(value, item_kind)]
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise _WrongType
    items = copy(value) if isinstance(value, list) else []  # A list that was read from a file keeps its account.
    items[:] = [_as_type(item, item_kind) for item in value]
    return items


def _type_name(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin is Literal:
        return " or ".join(get_args(kind))
    if origin is Sequence:
        return f"a list in which each item is {_type_name(get_args(kind)[0])}"
    if isinstance(kind, str):
        return " or ".join("text" if name == "str" else f"a {name}" for name in kind.split(" | "))
    return _TYPE_NAMES.get(kind) or f"a {origin.__name__.lower()}"


def _check(name: str, value: Any, about: About) -> None:
    if about.choices:
        check_choice(f"`{name}`", value, about.choices)
    if about.low is None or not isinstance(value, int | float):
        return
    if about.high is not None:
        check_range(f"`{name}`", value, about.low, about.high)
    elif value < about.low:
        raise MinillmError(f"`{name}` must be at least {about.low:,}, not {value:,}")
