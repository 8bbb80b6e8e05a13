import torch


def assert_same_attention(got, expected):
    assert torch.equal(got.top_index, expected.top_index)
    for name in ("top_weight", "mass", "rows", "contribution", "focus"):
        torch.testing.assert_close(getattr(got, name), getattr(expected, name), rtol=0, atol=2e-5)


def assert_same_generation(got, expected):
    assert (got.tokens, got.finish) == (expected.tokens, expected.finish)
    assert_same_attention(got.attention, expected.attention)


def assert_same_logits(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=1e-4)
