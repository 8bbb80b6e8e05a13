import os
from pathlib import Path

import pytest
import torch

import minillm

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as each kernel is defined.


@pytest.fixture(scope="session")
def real_checkpoints():
    """A folder of real configs and tokenizers without weights, one subfolder a model."""
    if not (folder := os.environ.get("MINILLM_TEST_CHECKPOINTS")):
        pytest.skip("MINILLM_TEST_CHECKPOINTS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "qwen2", num_hidden_layers=3)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """A random float32 model with 3 layers, 6 heads of size 16 over 2 KV heads, and no end token."""
    return minillm.load_model(tiny_folder)


@pytest.fixture
def rows_per_pass(monkeypatch):
    """Call it to set how many prompt tokens go into one pass."""
    from minillm.decoding.passes import ROWS_PER_PASS

    return lambda count: [monkeypatch.setitem(ROWS_PER_PASS, device, count) for device in ROWS_PER_PASS]
