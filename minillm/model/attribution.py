"""Direct logit attribution: how much of a logit each head, MLP and embedding wrote.

The last residual stream is the sum of what they wrote. Once the final norm's divisor is fixed at the value that it
really had, a logit is linear in that sum, so it splits exactly into one term for each. A norm of attention's
output is treated likewise. A cap on the logits is not linear: the terms split the logit as it is before the cap, and
what the cap takes off is a term of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.model.hooks import Site
from minillm.model.layers import Norm

Activations = Mapping[tuple[Site, int], Tensor]


def sites_needed(n_layers: int) -> set[tuple[Site, int]]:
    by_layer: list[Site] = ["heads", "mlp_out"]
    return {("resid_pre", 0), ("resid", n_layers - 1), *((site, i) for site in by_layer for i in range(n_layers))}


def belongs_to_no_part(site: Site, layer: int) -> bool:
    """True where a hook's change reaches the residual stream without passing for a head's, an MLP's or an embedding."""
    return site in ("attn_out", "resid_mid", "resid") or (site == "resid_pre" and layer > 0)


def attribute(
    model: Any,
    tokens: Sequence[int],
    activations: Activations,
    by_span: Sequence[Tensor],
    added_by_hooks: Sequence[Tensor],
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Split the logit of each row's token.

    `by_span` is empty, or has for each layer the part of the heads' outputs that came from each span, [span, T, H, D].
    Return each layer's terms [T, H, 1 + span], first from all keys, and the terms that are no head's.
    """
    final = activations["resid", len(model.layers) - 1]
    unembedding = model.unembedding[list(tokens)].to(final.device).float()  # [T, W]
    direction, bias = _back_through(model.final_norm, final, unembedding)

    def along(written: Tensor) -> Tensor:
        return torch.sum(written.to(direction.device) * direction, -1)

    uncapped = along(final) + bias
    heads = []
    for layer, block in enumerate(model.layers):
        out, outputs = block.attn.out, activations["heads", layer]
        before_norm = direction.to(out.weight.device)
        if block.attn.out_norm:
            written = kernels.linear(outputs.flatten(1), out.weight, out.bias)
            before_norm, of_norm = _back_through(block.attn.out_norm, written, before_norm)
            bias += of_norm.to(bias.device)
        if out.bias is not None:
            bias += torch.sum(out.bias * before_norm, -1).to(bias.device)
        before_projection = kernels.linear_transposed(before_norm, out.weight).view(outputs.shape)
        by_source = torch.cat([outputs[None].float(), by_span[layer]]) if by_span else outputs[None].float()
        heads.append((by_source * before_projection).sum(-1).permute(1, 2, 0))

    mlps = torch.stack([activations["mlp_out", layer].to(direction.device) for layer in range(len(model.layers))])
    others = {"embed": along(activations["resid_pre", 0]), "mlp": along(mlps).T, "bias": bias}
    others["hooks"] = sum(map(along, added_by_hooks), start=torch.zeros_like(bias))
    others["cap"] = kernels.soft_cap(uncapped, model.config.logit_cap) - uncapped
    return heads, {name: x.cpu() for name, x in others.items()}


def _back_through(norm: Norm, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Return the direction [T, W] and the constant [T] for which norm(x) · `direction` is x · direction + constant."""
    constant = x.new_zeros(len(x))
    before = direction * norm.gain.to(x.device)
    if norm.bias is not None:  # LayerNorm also takes away the mean, and adds a bias.
        x = x - x.mean(-1, keepdim=True)
        before = before - before.mean(-1, keepdim=True)
        constant += (direction * norm.bias.to(x.device)).sum(-1)
    return before * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt(), constant
