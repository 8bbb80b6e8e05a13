import shutil
from functools import cache

import pytest

from tests.tiny import write_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family, tokenizer=True))


@pytest.fixture
def folder(original, tmp_path):
    """A tiny Llama that the test may spoil."""
    return shutil.copytree(original("llama"), tmp_path / "llama")
