"""A run's folder. It belongs to one run, and no file in it is ever half written."""

import csv
import hashlib
import json
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, Protocol

from filelock import FileLock, Timeout

from minillm import __version__
from minillm.checkpoint import fingerprint
from minillm.errors import MinillmError
from minillm.model import Transformer

FORMAT_VERSION = 1
JOURNALS = ".trials"  # the subfolder in which a sweep saves each trial as it ends
_OWNER = "run.json"

Run = dict[str, Any]  # what `describe_run` returns: equal for two runs only if they are the same experiment
Rows = Iterable[dict[str, Any]]


class Result(Protocol):
    """What every analysis returns."""

    @property
    def run(self) -> Run: ...

    def summary(self) -> dict[str, Any]: ...

    def tables(self) -> dict[str, Rows]:
        """By file name. Text from users or models goes into JSON lines only, where no spreadsheet will run it."""


def describe_run(command: str, model: Transformer, settings: dict[str, Any], **more: Any) -> Run:
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "model": model.source.name if model.source else "unnamed",
        "model_fingerprint": fingerprint(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "settings": settings,
        **more,
    }


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "tokenizers", "numba")}
    return {"minillm": __version__, "python": platform.python_version(), **libraries}


def digest_of(value: object) -> str:
    """Stands for an input in a run's settings, so that files count by their content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()


def default_folder(run: Run) -> Path:
    model = re.sub(r"[^\w.-]+", "-", Path(run["model"]).name)
    return Path("results", f"{run['command']}-{model}-{digest_of(run)[:8]}")


@contextmanager
def claim(folder: Path, run: Run, files: Sequence[str]) -> Iterator[None]:
    """Hold the folder for a run that will write `files`, or refuse if that would touch another run's results."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise MinillmError(f"another run is writing to {folder}: wait for it, or choose another --out") from None
    except OSError as error:
        raise MinillmError(f"cannot use {folder} as the results folder: {error.strerror}") from None
    with held:
        owner = _owner(folder)
        taken = [name for name in (*files, JOURNALS) if (folder / name).exists()]
        if owner is None and (foreign := taken + [_OWNER] * (folder / _OWNER).exists()):
            raise MinillmError(f"{folder} already holds a {foreign[0]} that is not this run's: choose another --out")
        if owner is not None and taken and (changed := differences(owner, run)):
            raise MinillmError(
                f"{folder} holds the results of a run with another {', '.join(changed)}: choose another --out"
            )
        write_json(folder / _OWNER, run)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: dict[str, Any]) -> None:
    """One key a line: short enough to read, however long the lists are."""
    lines = (f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def write_table(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
            return
        rows = list(rows)
        table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        table.writeheader()
        table.writerows(rows)


def _owner(folder: Path) -> Run | None:
    try:
        run = json.loads((folder / _OWNER).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return run if isinstance(run, dict) and "model_fingerprint" in run else None


def differences(old: Run, new: Run) -> list[str]:
    """The facts and settings in which two runs differ."""
    old, new = (json.loads(json.dumps({**run, **run["settings"], "settings": None})) for run in (old, new))
    return [key for key in old | new if old.get(key) != new.get(key)]
