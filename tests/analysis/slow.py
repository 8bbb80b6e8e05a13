"""Slow references for any family: transformers in eager mode, with torch hooks at the places of our sites."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch


def decoder_of(reference):
    return getattr(reference.base_model, "language_model", reference.base_model)


def blocks_of(reference):
    """Return the modules of each block, under the same names for every family."""
    decoder, family = decoder_of(reference), reference.config.model_type
    found = []
    for block in decoder.h if family == "gpt2" else decoder.layers:
        if family == "gpt2":
            out, down = block.attn.c_proj, block.mlp.c_proj
        elif family == "gpt_neox":
            out, down = block.attention.dense, block.mlp.dense_4h_to_h
        else:
            out, down = block.self_attn.o_proj, getattr(block.mlp, "down_proj", None)
        is_normed = hasattr(block, "post_feedforward_layernorm")
        ends = (block.post_attention_layernorm, block.post_feedforward_layernorm) if is_normed else (out, block.mlp)
        found.append(SimpleNamespace(block=block, out=out, down=down, attn_end=ends[0], mlp_end=ends[1]))
    return found


@contextmanager
def _hooked(reference, change):
    blocks, entering = blocks_of(reference), {}
    source = sys.modules[type(blocks[0].block).__module__]
    eager = source.eager_attention_forward

    def attention(module, q, k, v, *more, **options):
        layer = module.layer_idx
        q, k, v = (
            change(site, layer, x.transpose(1, 2)).transpose(1, 2) for site, x in zip("qkv", (q, k, v), strict=True)
        )
        heads, weights = eager(module, q, k, v, *more, **options)
        return change("heads", layer, heads), change("weights", layer, weights)

    def before(site, layer, module, inputs):
        entering[site] = change(site, layer, inputs[0])
        return entering[site], *inputs[1:]

    def after(site, layer, module, inputs, output):
        return change(site, layer, output)

    def after_attention(layer, module, inputs, output):
        return (
            change("resid_mid", layer, entering["resid_pre"] + change("attn_out", layer, output))
            - entering["resid_pre"]
        )

    with ExitStack() as hooks:
        add = hooks.enter_context
        add(patch.object(source, "eager_attention_forward", attention))
        add(reference.get_input_embeddings().register_forward_hook(partial(after, "embed", 0)))
        for layer, parts in enumerate(blocks):
            add(parts.block.register_forward_pre_hook(partial(before, "resid_pre", layer)))
            add(parts.attn_end.register_forward_hook(partial(after_attention, layer)))
            add(parts.mlp_end.register_forward_hook(partial(after, "mlp_out", layer)))
            add(parts.block.register_forward_hook(partial(after, "resid", layer)))
            if parts.down:
                add(parts.down.register_forward_pre_hook(partial(before, "mlp_act", layer)))
        yield


def run(reference, rows, change=lambda site, layer, x: None):
    """Run rows of ids whole. Return the logits, and each tensor [row, token, ...] by site and layer.

    `change` may write into each tensor. The site "weights" is the attention [row, head, query, key].
    """
    seen = {}

    def keep(site, layer, x):
        seen[site, layer] = x.clone()
        change(site, layer, seen[site, layer])
        return seen[site, layer]

    with _hooked(reference, keep):
        return reference(torch.tensor(rows), use_cache=False).logits, seen


def maps_of(reference, ids):
    """Return the attention [layer, head, query, key]."""
    return torch.cat(reference(torch.tensor([ids]), output_attentions=True).attentions)


def head_directions(reference, ids, tokens):
    """Return [layer, token, H * D]: what a unit of each head's output adds to the logit of that position's token.

    Each norm is rebuilt as the linear map that it was in this run. Its gain is found by calling it, whatever its kind.
    """
    decoder, given = decoder_of(reference), {}
    final = next(getattr(decoder, name) for name in ("norm", "ln_f", "final_layer_norm") if hasattr(decoder, name))
    blocks = blocks_of(reference)
    with ExitStack() as hooks:
        for module in (final, *(parts.attn_end for parts in blocks)):
            hooks.enter_context(module.register_forward_pre_hook(lambda own, x: given.update({own: x[0][0]})))
        reference(torch.tensor([ids]))

    def frozen(norm, written):
        whole = given[norm]
        if isinstance(norm, torch.nn.LayerNorm):
            scale = norm.weight / (whole.var(-1, keepdim=True, correction=0) + norm.eps).sqrt()
            return (written - written.mean(-1, keepdim=True)) * scale
        return written * norm(whole) / whole

    directions = []
    for parts in blocks:
        heads = torch.zeros(len(ids), parts.out.weight.numel() // given[final].shape[1], requires_grad=True)
        written = parts.out(heads) if parts.attn_end is parts.out else frozen(parts.attn_end, parts.out(heads))
        logits = frozen(final, written) * reference.get_output_embeddings().weight[tokens]
        directions += torch.autograd.grad(logits.sum(), heads)
    return torch.stack(directions)
