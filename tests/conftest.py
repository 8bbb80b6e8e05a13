import gc
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

import minillm

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as each kernel is defined.


@pytest.fixture(scope="session")
def real_checkpoints():
    """Folders of real configs and tokenizers without weights, by the model's name."""
    if not (roots := os.environ.get("MINILLM_TEST_CHECKPOINTS")):
        pytest.skip("MINILLM_TEST_CHECKPOINTS is not set")
    return {folder.name: folder for root in roots.split(os.pathsep) for folder in sorted(Path(root).glob("*/"))}


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "qwen2", num_hidden_layers=3)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """A random float32 model with 3 layers, 6 heads of size 16 over 2 KV heads, and no end token."""
    return minillm.load_model(tiny_folder)


@pytest.fixture
def needs_graphs(tiny):
    if tiny.device.type != "cpu" and not torch.cuda.is_available():
        pytest.skip("this device has no graphs")


@pytest.fixture
def rows_per_pass(monkeypatch):
    """Call it to set how many prompt tokens go into one pass."""
    from minillm.decoding.passes import ROWS_PER_PASS

    return lambda count: [monkeypatch.setitem(ROWS_PER_PASS, device, count) for device in ROWS_PER_PASS]


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The folder of a model with one copy head, and of its needles and haystack."""
    from tests.analysis.planted import write_planted

    return write_planted(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The folder of a random model with a tokenizer, in which each byte is a token."""
    from tests.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("talker"), tokenizer=True, num_hidden_layers=4)


@pytest.fixture(scope="session")
def editable(talker, tmp_path_factory):
    """As `talker`, with weak attention: a token's key then hardly depends on what comes before it, as ROME assumes."""
    from tests.tiny import edit_weights

    folder = shutil.copytree(talker, tmp_path_factory.mktemp("editable") / "model")
    edit_weights(folder, lambda weights: {name: x / (30 if "o_proj" in name else 1) for name, x in weights.items()})
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MINILLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run `minillm` in an empty folder, and return its exit status or error line."""
    from minillm.cli.app import main

    monkeypatch.chdir(tmp_path)
    for name in ("freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    for package in ("minillm", "minillm_kernels"):  # main's handlers would outlive this test's stderr
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code

    return run


@pytest.fixture(scope="session")
def _chromium():
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1280,1000"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def browser(_chromium):
    """Headless Chromium. The test fails if a page logs an error or asks for anything over a network."""
    for log in ("browser", "performance"):
        _chromium.get_log(log)
    yield _chromium
    assert _chromium.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in _chromium.get_log("performance")]
    requests = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert requests
    assert not [url for url in requests if not url.startswith(("file:", "data:", "chrome"))]


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass."""
    from minillm.model.forward_pass import ForwardPass

    sizes, commit = [], ForwardPass.commit
    monkeypatch.setattr(ForwardPass, "commit", lambda done: sizes.append(len(done.batch)) or commit(done))
    return sizes
