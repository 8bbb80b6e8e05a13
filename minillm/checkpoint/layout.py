"""Where each tensor of a checkpoint lies in our parameters. Loading and saving go through the same views."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from torch import Tensor

from minillm.checkpoint.families import FAMILIES, Family, Names
from minillm.errors import MinillmError
from minillm.model import Transformer

T = TypeVar("T")

HEAD = "lm_head.weight"


def views(model: Transformer, names: Names) -> dict[str, Tensor]:
    """A view of the parameters for each tensor of the checkpoint, by its name without the family's prefix."""
    config = model.config
    qkv_rows = [heads * config.head_size for heads in (config.n_heads, config.n_kv_heads, config.n_kv_heads)]
    found = {}
    for name, parameter in model.named_parameters():
        module, kind = name.rsplit(".", 1)
        numbers = re.findall(r"\d+", module)
        stored = [each.format(*numbers) for each in names[re.sub(r"\d+", "{}", module)]]
        whole = parameter.detach()
        parts = whole.split(qkv_rows) if len(stored) == len(qkv_rows) else whole.chunk(len(stored))
        for stored_name, part in zip(stored, parts, strict=True):
            found[f"{stored_name}.{kind}"] = part.t() if numbers and FAMILIES[config.family].transposed else part
    return found


def bare_name(name: str, family: Family) -> str:
    """Return a tensor's name without the family's prefix. The output head is `lm_head`, whatever the file calls it."""
    for head in family.heads:
        if name.startswith(f"{head}."):
            return "lm_head" + name.removeprefix(head)
    prefixes = [prefix for prefix in (family.prefix, *family.other_prefixes) if name.startswith(prefix)]
    return name.removeprefix(max(prefixes, key=len, default=""))


def saved_name(name: str, family: Family) -> str:
    """Return the name that the family's files give to the tensor with this bare name."""
    return f"{family.heads[0]}.weight" if name == HEAD else family.prefix + name


def weights_by_name(tensors: Mapping[str, T], family: Family) -> dict[str, T]:
    """Return the tensors by their bare names, without the buffers that some files carry."""
    bare = {bare_name(name, family): tensor for name, tensor in tensors.items()}
    if len(bare) != len(tensors):
        raise MinillmError(f"the checkpoint holds a tensor twice, with and without the prefix {family.prefix!r}")
    return {name: tensor for name, tensor in bare.items() if not re.fullmatch(family.buffers, name)}


def match(model: Transformer, stored: Collection[str], origin: str) -> Names:
    """Return the family's naming scheme under which the stored tensors fill the model exactly, or raise."""
    candidates = [(set(views(model, names)), names) for names in FAMILIES[model.config.family].layouts]
    needed, names = min(candidates, key=lambda candidate: len(candidate[0].symmetric_difference(stored)))
    if missing := needed.difference(stored):
        raise MinillmError(f"{origin} is missing the tensor {_some(missing)}")
    if leftover := set(stored) - needed:
        raise MinillmError(f"{origin} has the leftover tensor {_some(leftover)}, which its config has no place for")
    return names


def _some(names: set[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
