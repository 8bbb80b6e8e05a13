"""Merging a LoRA adapter into its base. A weight is merged as it is read, so no second copy of the model exists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.checkpoint import layout
from minillm.checkpoint.families import FAMILIES, Family
from minillm.checkpoint.files import Held, Readable, are_equal, read_whole
from minillm.errors import MinillmError
from minillm.model import Config

_BLOCK_ROWS = 256
_SAMPLED_MATRICES = 8


class Lora(NamedTuple):
    """The update of one module: `scale` × `b` @ `a` is added to its weight."""

    a: Readable  # [rank, in]
    b: Readable  # [out, rank]
    scale: float
    is_embedding: bool = False  # An embedding's table is [in, out].
    bias: Readable | None = None  # [out], which is scaled too
    magnitude: Readable | None = None  # [out]: DoRA then rescales each row to this length


@dataclass(frozen=True)
class Adapter:
    """What an adapter changes. The keys are the names of tensors in transformers' model."""

    name: str
    updates: dict[str, list[Lora]] = field(default_factory=dict)
    overwritten: dict[str, Readable] = field(default_factory=dict)  # the base's own, so a tied tensor follows
    copies: dict[str, Readable] = field(default_factory=dict)  # modules_to_save, which were trained apart from any tie


@dataclass(frozen=True)
class Merged:
    """A weight or a bias of the base, with its updates."""

    base: Readable
    updates: Sequence[Lora]
    is_transposed: bool  # The base is stored [in, out].

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> torch.dtype | None:
        return self.base.dtype

    @property
    def code(self) -> str:
        return self.base.code

    def read_into(self, target: Tensor) -> None:
        weight = read_whole(self.base, torch.float32)
        for rows, merged in self.blocks(weight):
            rows.copy_(merged)
        Held(weight).read_into(target)

    def blocks(self, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of the base's rows, each with its merged values.

        Those are float64, so that once they are rounded, the model's digest does not depend on the order of a sum.
        """
        if weight.ndim == 1:
            yield weight, weight + sum(each.scale * _exact(each.bias) for each in self.updates if each.bias)
            return
        by_output = weight.T if self.is_transposed else weight
        factors = [(each.scale * _exact(each.b), _exact(each.a)) for each in self.updates]
        magnitude = self.updates[0].magnitude
        lengths = _exact(magnitude) if magnitude else None
        for start in range(0, len(by_output), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            merged = by_output[rows] + sum(b[rows] @ a for b, a in factors)
            if lengths is not None:
                merged *= lengths[rows, None] / merged.norm(dim=1, keepdim=True)
            yield by_output[rows], merged


def merge(adapter: Adapter, config: Config, base: Mapping[str, Readable]) -> tuple[Config, dict[str, Readable]]:
    """Return the config and the tensors of the base with the adapter in it, or refuse an adapter that does not fit."""
    family = FAMILIES[config.family]
    updates = layout.weights_by_name(adapter.updates, family)
    overwritten = layout.weights_by_name(adapter.overwritten, family)
    copies = layout.weights_by_name(adapter.copies, family)
    tables = embedding, head = embedding_name(family), layout.HEAD
    tensors = dict(base)

    if config.tied_embeddings:
        tensors[head] = tensors[embedding]
        if shared := overwritten.get(embedding) or overwritten.get(head):
            overwritten = dict.fromkeys(tables, shared) | overwritten
    for name in (*overwritten, *copies, *updates):
        if name not in tensors:
            raise MinillmError(f"{adapter.name} changes {name!r}, which its base does not have")
    for name, tensor in (overwritten | copies).items():
        kept_axes = slice(1 if name in tables else 0, None)  # A vocabulary may have been resized.
        if tensor.shape[kept_axes] != tensors[name].shape[kept_axes]:
            raise _misfit(adapter, name, tensor.shape, tensors[name].shape)
        tensors[name] = tensor
    for name, loras in updates.items():
        tensors |= _updated(adapter, name, loras, tensors, family.transposed and name != head)

    is_tied = config.tied_embeddings and not updates.keys() & tables and are_equal(tensors[embedding], tensors[head])
    if is_tied:
        del tensors[head]
    return replace(config, tied_embeddings=is_tied, vocab_size=tensors[embedding].shape[0]), tensors


def embedding_name(family: Family) -> str:
    """Return the name under which the family stores its token embedding."""
    return f"{family.layouts[0]['token_embed'][0]}.weight"


def share_kept(tensors: Mapping[str, Readable], dtype: torch.dtype) -> float:
    """Return how much of the updates survives when some of the merged matrices are rounded to `dtype`.

    The base's values lie on that dtype's grid, so an update of less than half a step is rounded away whole.
    """
    matrices = [tensors[name] for name in sorted(tensors)]
    merged = [each for each in matrices if isinstance(each, Merged) and len(each.shape) == 2]
    kept = total = 0.0
    for matrix in merged[:: max(len(merged) // _SAMPLED_MATRICES, 1)]:
        before, after = next(matrix.blocks(read_whole(matrix.base, torch.float32)))
        update = after - before
        kept += float(((after.to(dtype).double() - before.to(dtype).double()) * update).sum())
        total += float(update.square().sum())
    return kept / total if total else 1.0


def _updated(
    adapter: Adapter, name: str, loras: list[Lora], tensors: Mapping[str, Readable], is_transposed: bool
) -> dict[str, Readable]:
    """Return a module's weight with its updates, and its bias if they change that too."""
    weight = tensors[name]
    is_transposed = is_transposed or loras[0].is_embedding
    module = name.removesuffix(".weight")
    for lora in loras:
        n_out, n_in = lora.b.shape[0], lora.a.shape[1]
        if (shape := (n_in, n_out) if is_transposed else (n_out, n_in)) != weight.shape:
            raise _misfit(adapter, name, shape, weight.shape)
        if lora.magnitude and (lora.is_embedding or len(loras) > 1):
            where = "on an embedding" if lora.is_embedding else "beside another adapter"
            raise MinillmError(f"{adapter.name} has DoRA {where}, in {module!r}, which minillm cannot merge")
    changed: dict[str, Readable] = {name: Merged(weight, loras, is_transposed)}
    if any(lora.bias for lora in loras):
        if (bias := f"{module}.bias") not in tensors:
            raise MinillmError(f"{adapter.name} has lora_bias, and its base has no bias in {module!r} to merge it into")
        changed[bias] = Merged(tensors[bias], loras, is_transposed=False)
    return changed


def _misfit(adapter: Adapter, name: str, found: Sequence[int], needed: Sequence[int]) -> MinillmError:
    return MinillmError(
        f"{adapter.name} is for a {name!r} of the shape {list(found)}, and its base has {list(needed)}: "
        "give the model that it was trained on as `base`"
    )


def _exact(tensor: Readable) -> Tensor:
    return read_whole(tensor, torch.float64)
