"""One self-contained HTML file. A report's template extends templates/page.html."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from minillm.analysis.results import Run, versions, write_text

PAGE = "report.html"


def write_page(folder: Path, template: str, run: Run, **values: Any) -> None:
    write_text(folder / PAGE, _templates().get_template(template).render(run=run, versions=versions(), **values))


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("minillm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
