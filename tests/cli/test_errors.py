"""Bad input ends a command with one clear line, a non-zero exit and no traceback."""

import shutil
import subprocess
import sys

import pytest
import torch

from minillm import MinillmError, Watch, generate, load_model
from minillm.cli.app import main
from minillm_kernels import memory
from tests.tiny import edit_config, edit_weights, write_checkpoint


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


FAULTS = {
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: cut(folder / "config.json"),
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "model.safetensors is cut short": lambda folder: cut(folder / "model.safetensors"),
    "tokenizer.json is cut short": lambda folder: cut(folder / "tokenizer.json"),
    "missing the tensor 'layers.2.": lambda folder: edit_config(folder, num_hidden_layers=3),
    "leftover tensor 'score'": lambda folder: edit_weights(folder, lambda old: old | {"score": torch.ones(1)}),
    "model_type 'gemma' is not supported": lambda folder: edit_config(folder, model_type="gemma"),
    "rope_type 'spiral' is not supported": lambda folder: edit_config(folder, rope_parameters={"rope_type": "spiral"}),
    "there is no folder": shutil.rmtree,
}
COMMANDS = {"chat": ["--prompt", "Hello"], "detect": [], "verify": []}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer=True, max_position_embeddings=128)


@pytest.fixture
def error_of(capsys, tmp_path, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        line = ending.value.code  # Python prints it on stderr and exits with 1
        assert line.startswith("error: ")
        assert "\n" not in line
        assert not capsys.readouterr().out
        return line

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_checkpoint(message, command, healthy, tmp_path, error_of):
    folder = shutil.copytree(healthy, tmp_path / "broken")
    FAULTS[message](folder)
    assert message in error_of(command, "--model", folder, *COMMANDS[command])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "--prompt", "word " * 100], "128"),
        (["chat", "--prompt", "Hello", "--rope-scaling", "10"], "TYPE:FACTOR"),
        (["chat", "--prompt", "Hello", "--device", "gpu"], "unknown device 'gpu'"),
        (["verify", "--length", "500"], "from 1 to 112"),
        (["chat", "--prompt", "word " * 10**6], "5,000,000 characters cannot fit"),
        (["attend", "--prompt", "word " * 10**6], "5,000,000 characters cannot fit"),
        (["attend", "--max-tokens", "513"], "from 1 to 512"),
        (["explain", "--prompt", "word " * 10], "context holds 128 tokens"),
        (["detect", "--lengths", "1000"], "from 1 to 128"),
        (["detect", "--scores", "best"], "no score 'best'"),
        (["ablate", "--top", "7"], "from 1 to 6"),
        (["trace", "--prompt", "A b", "--subject", "c"], "not in the prompt"),
        (["trace", "--kind", "all"], "no --kind 'all'"),
        (["edit", "--layer", "high"], "--layer must be a whole number or auto"),
        (["edit", "--edit", "absent"], "cannot read the edit"),
        (["position", "--documents", "5000"], "cannot fit"),
        (["position", "--method", "magic"], "no method 'magic'"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
def test_a_bad_argument(arguments, message, healthy, error_of):
    assert message in error_of(*arguments, "--model", healthy)


def test_a_head_that_does_not_exist(healthy):
    with pytest.raises(MinillmError, match=r"^there is no head 1-6: this model has layers 0 to 1 and heads 0 to 5$"):
        generate(load_model(healthy, device="cpu"), [1, 2], watch=Watch(rows=[(1, 6)]))


def test_as_a_process(tmp_path):
    command = [sys.executable, "-m", "minillm.chat", "--model", tmp_path, "--prompt", "Hello"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout, run.stderr) == (1, "", f"error: {tmp_path / 'config.json'} is missing\n")


def test_a_file_over_the_limit_is_refused_unread(healthy, tmp_path, error_of):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(10**10)
    assert "over the limit of 250 MB" in error_of("detect", "--model", healthy, "--needles", "huge.jsonl")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_a_memory_cap_counts_as_the_machines_size(healthy, tmp_path, monkeypatch, error_of):
    (tmp_path / "memory.max").write_text("50000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 7\n")
    monkeypatch.setattr(memory, "CONTROL_GROUP", tmp_path)
    assert memory.available("cpu") == 49_000
    assert "free" in error_of("chat", "--model", healthy, "--device", "cpu", "--prompt", "Hi")
