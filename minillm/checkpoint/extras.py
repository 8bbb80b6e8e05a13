"""Tensors that a checkpoint holds beside the language model. transformers loads such a file and ignores them.

They are skipped where they cannot have had a part in the logits. Any other is left for the strict check to refuse: a
stray bias or norm inside the model was most likely trained with it, and the model is wrong without it.
"""

import logging
import re
from collections.abc import Mapping

import torch

from minillm.checkpoint import layout
from minillm.checkpoint.families import FAMILIES
from minillm.checkpoint.files import Readable, read_whole
from minillm.model import Transformer

log = logging.getLogger(__name__)

# What is put on top of a model, such as v_head, score, classifier or medusa_head, and buffers of old releases.
_ON_TOP = re.compile(r"(\w*(head|score|classifier|reward|critic|outputs)\w*|mtp\w*)\..+|(.+\.)?position_ids")
_LAYER = re.compile(r"\w+\.(\d+)\..+")


def without_extras(model: Transformer, stored: Mapping[str, Readable], origin: str) -> dict[str, Readable]:
    """Return the tensors without those that are safe to ignore, which a notice names."""
    needed = {name for names in FAMILIES[model.config.family].layouts for name in layout.views(model, names)}
    modules = {name.split(".")[0] for name in needed}

    def is_extra(name: str) -> bool:
        if name.split(".")[0] not in modules and _ON_TOP.fullmatch(name):
            return True
        if (layer := _LAYER.fullmatch(name)) and int(layer[1]) >= model.config.n_layers:
            return True  # The config has been cut down to the first layers.
        return name.endswith(".bias") and _is_zero(stored[name])

    extras = set(filter(is_extra, stored.keys() - needed))
    if extras:
        more = f" and {len(extras) - 1} more" if len(extras) > 1 else ""
        log.warning("%s: ignoring the tensor %r%s, as transformers does.", origin, min(extras), more)
    return {name: tensor for name, tensor in stored.items() if name not in extras}


def _is_zero(bias: Readable) -> bool:
    return bias.dtype is not None and len(bias.shape) == 1 and not read_whole(bias, torch.float32).any()
