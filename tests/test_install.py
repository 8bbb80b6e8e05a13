"""The package as a stranger gets it: in a new environment, outside the checkout, read-only, without transformers."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from minillm import __version__

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
# Root may write anywhere, unless it gives that up.
PLAIN_USER = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)


@pytest.fixture(scope="module")
def place(planted):
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", place, ROOT], check=True)
        subprocess.run([sys.executable, "-m", "venv", place / "env"], check=True)
        install(place, "--constraint", ROOT / "constraints.txt", *place.glob("*.whl"))
        shutil.copytree(planted, place / "model")
        (place / "home").mkdir()
        yield place


def install(place, *arguments):
    subprocess.run([place / "env/bin/pip", "install", "-q", *arguments], check=True, cwd=place)


def minillm(place, *arguments):
    environment = {"HOME": str(place / "home"), "PATH": os.defpath}
    command = [*PLAIN_USER, place / "env/bin/minillm", *arguments]
    subprocess.run(["chmod", "-R", "a-w", place / "env"], check=True)
    try:
        return subprocess.run(command, env=environment, cwd=place / "home", capture_output=True, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", place / "env"], check=True)


def test_the_wheel(place):
    model = ["--model", place / "model"]
    files = ["--needles", place / "model/needles.jsonl", "--haystack", place / "model/haystack.txt"]
    assert minillm(place, "detect", *model, *files, "--max-length", "64", "--out", "out").returncode == 0
    assert json.loads((place / "home/out/summary.json").read_text())["top_heads"][0] == ["1-2", 1.0]
    assert "Retrieval heads" in (place / "home/out/report.html").read_text()
    assert not list((place / "env").rglob("*.nbi"))  # The compiled kernels went to the user's cache.
    chat = minillm(place, "chat", *model, "--prompt", "Hello", "--max-tokens", "3")
    assert (chat.returncode, "Compiling" in chat.stderr) == (0, False)
    assert minillm(place, "attend", *model).returncode == 0
    assert "transformers, which is not installed" in minillm(place, "verify", *model).stderr
    assert len(list((place / "env").glob("lib/*/site-packages/minillm*/py.typed"))) == 2


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url(place):
    install(place, "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    assert minillm(place, "--version").stdout == f"minillm {__version__}\n"
    assert minillm(place, "chat", "--model", place / "model", "--prompt", "Hello", "--max-tokens", "3").returncode == 0
