"""Opening a results folder again."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minillm.analysis.records import csv_reader, read_json
from minillm.analysis.results import (
    FILES_KEY,
    SUMMARY,
    TABLE_SUFFIXES,
    Result,
    Rows,
    Run,
    as_folder,
    check_version,
    owner_of,
    report_package,
)
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.rome import Edit

_RUN_KEYS = (
    "format_version",
    "command",
    "method_version",
    "model",
    "revision",
    "base",
    "model_fingerprint",
    "dtype",
    "device",
    "settings",
    "template",
)


@dataclass(frozen=True, eq=False)
class StoredResult(Result):
    """A result that lives in its folder. Tables are read from there when they are asked for."""

    run: Run
    folder: Path
    content: dict[str, Any]  # all of summary.json

    @cached_property
    def files(self) -> list[str]:
        """The names of the result's own files, with its main table first. Whatever else is in the folder is not."""
        names = self.content.get(FILES_KEY) or report_package().files_of(self.run["command"])
        return [name for name in names if Path(name).name == name and (self.folder / name).is_file()]

    @property
    def edit(self) -> "Edit | None":
        """The edit that the run made, or None if it left none."""
        from minillm.analysis.rome import Edit

        return Edit.load(self.folder) if "edit.safetensors" in self.files else None

    def summary(self) -> dict[str, Any]:
        return {key: value for key, value in self.content.items() if key not in (*self.run, "versions", FILES_KEY)}

    def tables(self) -> dict[str, Rows]:
        return {name: _rows(self.folder / name) for name in self.files if name.endswith(TABLE_SUFFIXES)}


def load_result(folder: str | Path) -> StoredResult:
    """Open the folder that a command or `result.save` wrote.

    What comes back has the result's `run`, `summary()`, `tables()`, `to_frame()`, `save()` and report. A detection's
    serves as `heads=`, and an edit's has its `edit`.
    """
    folder = as_folder(folder).absolute()
    if not (folder / SUMMARY).is_file():
        raise MinillmError(f"{folder} holds no finished result: it has no {SUMMARY}")
    content = read_json(folder / SUMMARY)
    if not isinstance(content, dict) or not _is_summary(content):
        raise MinillmError(f"{folder / SUMMARY} is not a summary that minillm wrote")
    check_version(str(folder), content)
    run = owner_of(folder) or {key: content[key] for key in _RUN_KEYS if key in content}
    return StoredResult(run, folder, content)


def _is_summary(content: dict[str, Any]) -> bool:
    return isinstance(content.get("format_version"), int) and isinstance(content.get("command"), str)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".jsonl":
                yield from map(json.loads, filter(str.strip, file))
                return
            with csv_reader(file) as reader:
                lines = list(reader)
        for line in lines[1:]:
            yield dict(zip(lines[0], map(_cell, line), strict=True))
    except ValueError:
        raise MinillmError(f"{path} is cut short or damaged") from None
    except OSError as error:
        raise MinillmError(f"cannot read {path}: {error.strerror}") from None


def _cell(text: str) -> Any:
    """The value that a CSV cell was written from. Text such as 007 is no way to write a number, so it stays text."""
    for number in (int, float):
        with suppress(ValueError):
            if str(number(text)) == text:
                return number(text)
    return {"": None, "True": True, "False": False}.get(text, text)
