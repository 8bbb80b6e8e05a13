import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_checkpoints():
    """A folder of real configs and tokenizers without weights, one subfolder a model."""
    if not (folder := os.environ.get("MINILLM_TEST_CHECKPOINTS")):
        pytest.skip("MINILLM_TEST_CHECKPOINTS is not set")
    return Path(folder)
