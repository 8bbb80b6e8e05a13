"""Tensors that are slow to compute, kept on disk under a digest of all that they depend on."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from minillm.analysis.results import digest_of, replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def cache_folder() -> Path:
    """The user's cache."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minillm")
    return Path(os.environ.get("MINILLM_CACHE") or usual).expanduser()


def path_for(kind: str, *inputs: object) -> Path:
    """The file in the user's cache for a tensor of this kind that was computed from these inputs."""
    return cache_folder() / f"{kind}-v{FORMAT_VERSION}-{digest_of(inputs)[:32]}.safetensors"


def read(path: Path) -> Tensor | None:
    """Return the file's tensor, or None if the file is absent or damaged."""
    with suppress(OSError, SafetensorError, KeyError):
        return load(path.read_bytes())["value"]
    return None


def write(path: Path, value: Tensor) -> None:
    """Save a tensor. If that fails, only warn, since it can be computed again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock"), replacing(path) as file:
            file.write(save({"value": value.cpu().contiguous()}))
    except OSError as error:
        log.warning(
            "Cannot write to %s (%s), so this work is not kept. Set MINILLM_CACHE.", path.parent, error.strerror
        )


def read_or_compute(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    """Read the tensor from its file, or else compute it and save it there."""
    if (value := read(path)) is None:
        write(path, value := compute())
    return value
