"""Real weights against transformers."""

import pytest
import torch

import minillm
from minillm.analysis.verify import verify
from tests.tiny import reference_model, reference_reply

pytestmark = pytest.mark.hub

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The keeper of the lighthouse wrote the day's weather in a green book, and the code for the store room was 7413. "
    "In winter the boat came only twice a month. When the new keeper asked for the code for the store room, he said:"
)


@pytest.mark.parametrize("name", [SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"])
def test_float32(name):
    model, tokenizer = minillm.load(name, "float32", "cpu")
    reference, ids = reference_model(model.source.folder), tokenizer.encode(TEXT)

    expected = reference(torch.tensor([ids]), output_attentions=True)
    torch.testing.assert_close(model(torch.tensor([ids])), expected.logits, atol=1e-3, rtol=0)
    rows = minillm.observe(model, ids, minillm.Watch(rows="all")).rows
    torch.testing.assert_close(
        torch.stack(list(rows.values())), torch.cat(expected.attentions, 1)[0], atol=1e-4, rtol=0
    )
    reply = minillm.generate(model, ids, max_tokens=8, sampling=minillm.Sampling.greedy()).tokens
    assert ids + reply == reference_reply(reference, ids, 8).sequences[0].tolist()


def test_pythia_passes_verify():
    assert verify("EleutherAI/pythia-160m", device="cpu", length=100).passed


def test_bfloat16_error_is_no_greater_than_transformers_own():
    model, tokenizer = minillm.load(SMALL, device="cpu")
    assert model.dtype == torch.bfloat16
    ids = torch.tensor([tokenizer.encode(TEXT)])
    exact = reference_model(model.source.folder)(ids).logits
    theirs = reference_model(model.source.folder, torch.bfloat16)(ids).logits - exact
    ours = model(ids) - exact
    assert ours.norm() <= theirs.norm()
    assert ours.abs().max() <= theirs.abs().max()
