"""A result as a folder of data, figures and one offline page. Each command has a module of its name here."""

import shutil
import tempfile
from dataclasses import dataclass
from html import escape
from importlib import import_module
from pathlib import Path

from minillm.analysis.results import Result, claim, default_folder, versions, write_json, write_table
from minillm.report.page import Report

PAGE, SUMMARY = "report.html", "summary.json"
_DRAFT = ".draft"


def save(result: Result, folder: str | Path | None = None) -> Path:
    """Write what the command writes, unless the folder holds another run's results. Return the folder."""
    folder = Path(folder).expanduser() if folder else default_folder(result.run)
    with claim(folder, result.run, files_of(result.run["command"])):
        write_files(result, folder)
    return folder


@dataclass(frozen=True, repr=False)
class Shown:
    html: str
    height: int

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {self.height}px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def show(result: Result, height: int = 800) -> Shown:
    """The report, for a notebook to display."""
    with tempfile.TemporaryDirectory() as scratch:
        write_files(result, Path(scratch))
        return Shown(Path(scratch, PAGE).read_text(encoding="utf-8"), height)


def files_of(command: str) -> list[str]:
    """Every file that a run of this command may write. The summary is the last to appear."""
    module = import_module(f"{__name__}.{command}")
    return [*module.DATA, *(f"{name}.{kind}" for name in module.FIGURES for kind in ("png", "svg")), PAGE, SUMMARY]


def write_files(result: Result, folder: Path) -> None:
    """Into a folder that the caller has claimed. Nothing is replaced until all files are written."""
    command, draft = result.run["command"], folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
    draft.mkdir()
    try:
        for name, rows in result.tables().items():
            write_table(draft / name, rows)
        report = Report(draft)
        import_module(f"{__name__}.{command}").draw(result, report)
        (draft / PAGE).write_text(report.page(result), encoding="utf-8")
        write_json(draft / SUMMARY, {**result.run, "versions": versions(), **result.summary()})
        for name in files_of(command):
            if (draft / name).exists():
                (draft / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)  # An earlier try of the same run may have had it.
    finally:
        shutil.rmtree(draft, ignore_errors=True)
