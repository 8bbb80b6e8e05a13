"""Experiments on a model. Each returns data and prints nothing."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # `minillm.analysis.retrieval` works after a bare `import minillm`, and a command loads only its own analysis.
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
