"""What every analysis returns, and its folder. A folder belongs to one run, and no file in it is ever half written."""

import csv
import hashlib
import json
import os
import platform
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any, ClassVar

from filelock import FileLock, Timeout

from minillm import __version__
from minillm.checkpoint import fingerprint
from minillm.errors import MinillmError, check_choice
from minillm.model import Transformer

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1
# A command's number rises when a change of its rules changes what it finds. A run that has none is of version 1.
METHOD_VERSIONS = {
    "detect": 2,
    "ablate": 2,
    "explain": 2,
    "trace": 2,
    "edit": 2,
    "position": 2,
    "dataset": 2,
    "patch": 2,
}
RESULTS = Path("results")  # where a run goes that is given no folder
SUMMARY = "summary.json"
TABLE_SUFFIXES = (".csv", ".jsonl")
FILES_KEY = "result_files"  # in the summary of a result that writes files which its command is not known for
JOURNALS = ".trials"  # the subfolder in which a sweep saves each trial as it ends
_OWNER = "run.json"

Run = dict[str, Any]  # what `describe_run` returns: equal for two runs only if they are the same experiment
Rows = Iterable[dict[str, Any]]


class Result(ABC):
    """What every analysis returns. A subclass has a `run`, and defines `summary` and `tables`.

    It can then be saved, read as data frames, and shown in a notebook. `minillm.load_result` opens its folder again.
    """

    run: Run
    report_name: ClassVar[str] = "plain"  # the module of minillm.report that draws it, and its template

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # @dataclass writes a repr of all the fields, unless the class itself has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The headline figures, as summary.json holds them."""

    @abstractmethod
    def tables(self) -> dict[str, Rows]:
        """The rows of each table by the name of its .csv or .jsonl file, with the main table first.

        Text from users or models belongs in JSON lines only, where no spreadsheet will run it.
        """

    def to_frame(self, name: str | None = None) -> "pandas.DataFrame":
        """The main table as a pandas DataFrame, or the table of this name, with or without its file's suffix."""
        try:
            import pandas
        except ImportError:
            raise MinillmError("to_frame needs pandas, which is not installed: pip install pandas") from None
        tables = self.tables()
        if not tables:
            raise MinillmError("this result has no table")
        files = {Path(file).stem: file for file in tables}
        if name is None:
            name = next(iter(tables))
        elif name not in list(tables):
            check_choice("table", name, files)
            name = files[name]
        return pandas.DataFrame(list(map(_plain_row, tables[name])))

    def save(self, folder: str | Path | None = None) -> Path:
        """Write the summary, tables, figures and report, and return the folder. The default one is under results/."""
        saved: Path = report_package().save(self, folder)
        return saved

    def __repr__(self) -> str:
        model = f" on {self.run['model']}" if "model" in self.run else ""
        figures = [
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in self.summary().items()
            if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 60)
        ]
        headline = textwrap.shorten(", ".join(figures), 160, placeholder=" …")
        parts = [f"{self.run['command']}{model}", headline, f"tables: {', '.join(self.tables()) or 'none'}"]
        return f"<{type(self).__name__}: {'; '.join(filter(None, parts))}>"

    def _repr_html_(self) -> str:
        page: str = report_package().show(self)._repr_html_()
        return page


def report_package() -> ModuleType:
    """`minillm.report`. It is a layer above this one and imports matplotlib, so it is loaded only when needed."""
    return import_module("minillm.report")


def check_version(source: str, summary: dict[str, Any]) -> None:
    """Refuse a summary whose format is newer than this version can read. `source` names it in the message."""
    if (found := summary["format_version"]) > FORMAT_VERSION:
        raise MinillmError(
            f"{source} is from a later minillm (format {found}, not {FORMAT_VERSION}): upgrade to read it"
        )


def describe_run(command: str, model: Transformer, settings: dict[str, Any], **more: Any) -> Run:
    """What identifies a run: the analysis's name, the model, and every setting that can change the result."""
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        **({"method_version": METHOD_VERSIONS[command]} if command in METHOD_VERSIONS else {}),
        "model": model.source.name if model.source else "unnamed",
        **(model.source.labels if model.source else {}),
        "model_fingerprint": fingerprint(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "settings": settings,
        **more,
    }


def versions() -> dict[str, str]:
    """Return the versions of minillm, of Python, and of the libraries that can change a result."""
    libraries = {name: version(name) for name in ("torch", "tokenizers", "numba")}
    return {"minillm": __version__, "python": platform.python_version(), **libraries}


def digest_of(value: object) -> str:
    """The SHA-256 of an input. A run's settings hold it in the input's place, so that files count by content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()


def as_folder(folder: str | Path) -> Path:
    """A caller's `folder` as a path, with ~ expanded."""
    if not isinstance(folder, str | os.PathLike):
        raise MinillmError(f"`folder` must be a path, not {type(folder).__name__}")
    return Path(folder).expanduser()


def default_folder(run: Run) -> Path:
    """Return the folder under results/ that is named for the run's command, model and settings."""
    model = [Path(run["model"]).name] if "model" in run else []
    name = "-".join([run["command"], *model, digest_of(run)[:8]])
    return RESULTS / re.sub(r"[^\w.-]+", "-", name)


@contextmanager
def claim(folder: Path, run: Run, files: Sequence[str]) -> Iterator[None]:
    """Hold the folder for a run that will write `files`, or refuse if that would touch another run's results."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise MinillmError(f"another run is writing to {folder}: wait for it, or choose another `folder`") from None
    except OSError as error:
        raise MinillmError(f"cannot use {folder} as the results folder: {error.strerror}") from None
    with held:
        owner = owner_of(folder)
        taken = [name for name in (*files, JOURNALS) if (folder / name).exists()]
        if owner is None and (foreign := taken + [_OWNER] * (folder / _OWNER).exists()):
            raise MinillmError(f"{folder} already holds a {foreign[0]} that is not this run's: choose another `folder`")
        if owner is not None and taken:
            _check_same_run(folder, owner, run)
        write_json(folder / _OWNER, run)
        yield


def _check_same_run(folder: Path, owner: Run, run: Run) -> None:
    changed = differences(owner, run)
    if "method_version" in changed and "command" not in changed:
        if (folder / SUMMARY).exists():
            raise MinillmError(
                f"{folder} holds results that another version of minillm made, under other rules: "
                "choose another `folder`"
            )
        # No finished result is lost, and the saved trials are not used. The new rules may have new settings too.
        changed = [key for key in changed if key != "method_version" and key in owner | owner["settings"]]
    if changed:
        raise MinillmError(
            f"{folder} holds the results of a run with another {', '.join(changed)}: choose another `folder`"
        )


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
    """Write one key a line, which stays short enough to read however long the lists are."""
    lines = (f"  {json.dumps(key)}: {json.dumps(item, default=_plain)}" for key, item in value.items())
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def write_table(path: Path, rows: Rows) -> None:
    """Write rows as JSON lines or as CSV, according to the file's suffix."""
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, default=_plain) + "\n" for row in rows)
            return
        rows = list(map(_plain_row, rows))
        table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        table.writeheader()
        table.writerows(rows)


def _plain(value: Any) -> Any:
    """A tensor or an array as Python's own numbers and lists."""
    if not hasattr(value, "tolist"):
        raise MinillmError(f"a result holds JSON data, tensors and arrays, not {type(value).__name__}")
    return value.tolist()


def _plain_row(row: dict[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) if hasattr(value, "tolist") else value for key, value in row.items()}


def owner_of(folder: Path) -> Run | None:
    """The run that has claimed the folder, if any has."""
    try:
        run = json.loads((folder / _OWNER).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(run, dict) or "settings" not in run:
        return None
    return run if "model_fingerprint" in run or "format_version" in run else None


def differences(old: Run, new: Run) -> list[str]:
    """Return the names of the fields and settings in which two runs differ."""
    old, new = (json.loads(json.dumps({**run, **run["settings"], "settings": None})) for run in (old, new))
    return [key for key in old | new if old.get(key) != new.get(key)]
