import pytest


@pytest.fixture
def passes(tiny, monkeypatch):
    """The number of tokens in each forward pass of the tiny model."""
    sizes, embed = [], tiny.embed
    monkeypatch.setattr(tiny, "embed", lambda batch: sizes.append(len(batch.ids)) or embed(batch))
    return sizes
