"""The docs' Python examples and the notebook run on the real model, and their commands parse."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest
import typer

from minillm.cli.app import COMMANDS, app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


@pytest.mark.hub
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs) >= 3
    assert "Rome" in outputs[-1]["text"]


def test_commands_in_the_docs_and_in_every_help_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    lines += [command.__doc__.split("Example: ")[1].strip() for command in COMMANDS]
    commands, used = typer.main.get_command(app).commands, set()
    for line in lines:
        if match := re.search(r"(?:^|-m )minillm (\w.*?)(?: [<#].*)?$", line):
            name, *arguments = shlex.split(match[1])
            commands[name].make_context(name, arguments)
            used.add(name)
    assert used == set(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
