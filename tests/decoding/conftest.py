import pytest

from minillm.model import Batch


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass."""
    sizes, commit = [], Batch.commit
    monkeypatch.setattr(Batch, "commit", lambda batch: sizes.append(len(batch.ids)) or commit(batch))
    return sizes
