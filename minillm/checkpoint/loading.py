"""Loading a checkpoint strictly: everything is checked from the headers before any weight is allocated."""

import logging
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from minillm.checkpoint import layout
from minillm.checkpoint.config import note_leftover_quantisation, read_config, read_generation_defaults
from minillm.checkpoint.extras import without_extras
from minillm.checkpoint.families import FAMILIES
from minillm.checkpoint.files import Stored, refuse_other_formats, stored_tensors
from minillm.checkpoint.find import find
from minillm.checkpoint.placement import candidates, place
from minillm.checkpoint.rope import RopeScaling
from minillm.errors import MinillmError, checks_keywords
from minillm.model import Config, Transformer
from minillm.model.layers import Weight
from minillm.model.transformer import Source
from minillm.text import Tokenizer
from minillm_kernels import devices, memory

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@checks_keywords
def load(
    name: str | Path,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    *,
    revision: str | None = None,
    rope_scaling: RopeScaling = None,
) -> tuple[Transformer, Tokenizer]:
    """Load a model and its tokenizer from a folder, a name under weights/, or a Hub id.

    dtype: "float32", "bfloat16", "float16", or "auto" for the stored one. On a card that has no bfloat16, "auto" takes
        float16 in its place.
    device: "auto" takes one GPU if the model fits, else several, and the CPU if they cannot be used.
    revision: a branch, tag or commit of a Hub model.
    rope_scaling: "TYPE:FACTOR", or config.json's block of that name as a dict or as JSON.
    """
    checkpoint = _Checkpoint(name, dtype, device, revision, rope_scaling, tokenizer=True)
    tokenizer = load_tokenizer(checkpoint.source.folder)  # before the weights, so that it fails early
    _add_turn_end(checkpoint.model, tokenizer)
    return checkpoint.read(), tokenizer


@checks_keywords
def load_model(
    name: str | Path,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    *,
    revision: str | None = None,
    rope_scaling: RopeScaling = None,
) -> Transformer:
    """Load a model without its tokenizer. The arguments are those of `load`."""
    return _Checkpoint(name, dtype, device, revision, rope_scaling, tokenizer=False).read()


@checks_keywords
def load_tokenizer(name: str | Path, *, revision: str | None = None) -> Tokenizer:
    """Load a tokenizer from a folder, a name under weights/, or a Hub id at some `revision`. No weights are fetched."""
    return Tokenizer.from_folder(find(name, revision, weights=False))


class _Checkpoint:
    """A checkpoint that has passed every check, with its weights still on disk."""

    def __init__(
        self,
        name: str | Path,
        dtype: str | torch.dtype,
        device: str | torch.device,
        revision: str | None,
        rope_scaling: RopeScaling,
        tokenizer: bool,
    ) -> None:
        dtype = str(dtype).removeprefix("torch.")
        if dtype != "auto" and dtype not in DTYPES:
            raise MinillmError(f"unknown dtype {dtype!r}: use auto, {', '.join(DTYPES)}")
        self.devices = candidates(device)

        folder = find(name, revision, tokenizer=tokenizer)
        self.source = Source(str(name), folder)
        files = {each.name for each in folder.iterdir()}
        refuse_other_formats(str(name), files)
        config = read_config(folder, rope_scaling)
        stored = layout.weights_by_name(stored_tensors(folder, files), FAMILIES[config.family])
        with torch.device("meta"):
            untied = Transformer(replace(config, tied_embeddings=False))
        self.stored = without_extras(untied, stored, str(name))
        for key, tensor in self.stored.items():
            if tensor.dtype is None:
                raise MinillmError(f"{name} is quantised ({key!r} is {tensor.code}); use the unquantised model")
        self.dtype = DTYPES.get(dtype) or _stored_dtype(self.stored)
        self.dtype_is_chosen = dtype != "auto"

        with torch.device("meta"):
            self.model = Transformer(_settle_tying(config, self.stored))
        self.model.source = self.source
        self.model.generation_defaults = read_generation_defaults(folder)
        self.names = layout.match(self.model, self.stored, str(name))
        for key, view in layout.views(self.model, self.names).items():
            if (shape := self.stored[key].shape) != view.shape:
                raise MinillmError(f"{name}: {key!r} has the shape {list(shape)}; its config needs {list(view.shape)}")
        note_leftover_quantisation(folder)

    @torch.inference_mode(False)  # an inference tensor could not be edited, or take part in a gradient
    def read(self) -> Transformer:
        model = self.model
        first = nn.ModuleList(filter(None, [model.token_embed, model.position_embed]))
        is_tied = model.config.tied_embeddings
        last = nn.ModuleList([model.final_norm] if is_tied else [model.final_norm, model.unembed])
        parts = [first, *model.layers, last]
        sizes = [sum(each.numel() for each in part.parameters()) * self.dtype.itemsize for part in parts]
        what = f"{self.source.name} in {str(self.dtype).removeprefix('torch.')}"
        placed = place(sizes, self.devices, what)
        dtype = self.dtype if self.dtype_is_chosen else _multipliable(self.dtype, placed)
        for part, device in zip(parts, placed, strict=True):
            for module in part.modules():
                for key, meta in list(module.named_parameters(recurse=False)):
                    weight = memory.empty(meta.shape, dtype, device)
                    setattr(module, key, Weight(weight, requires_grad=False))
        if is_tied:
            model.unembed.weight = model.token_embed.weight

        views = layout.views(model, self.names)
        keys = sorted(views, key=self.stored.__getitem__)  # in the order of the disk
        # Most of the time goes to faulting in fresh pages, which threads do side by side.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
            list(threads.map(lambda key: self.stored[key].read_into(views[key]), keys))
        return model


def _add_turn_end(model: Transformer, tokenizer: Tokenizer) -> None:
    """Make the token with which the chat template closes a reply an end token, since some configs do not list it."""
    listed = model.generation_defaults.get("eos_token_id")
    end_ids = [] if listed is None else [listed] if isinstance(listed, int) else listed
    closing = tokenizer.turn_end().token
    if closing is not None and closing not in end_ids:
        model.generation_defaults["eos_token_id"] = [*end_ids, closing]


def _stored_dtype(stored: dict[str, Stored]) -> torch.dtype:
    """The dtype of most of the weights, as some files keep their norms in float32."""
    counts: Counter[torch.dtype | None] = Counter()
    for tensor in stored.values():
        counts[tensor.dtype] += math.prod(tensor.shape)
    return max(DTYPES.values(), key=counts.__getitem__)


def _multipliable(dtype: torch.dtype, placed: list[torch.device]) -> torch.dtype:
    """Return the stored dtype, or float16 if one of the devices cannot multiply bfloat16. Both take the same room."""
    if lacking := [device for device in placed if not devices.multiplies(device, dtype)]:
        log.info("Using float16, since %s cannot multiply bfloat16.", lacking[0])
        return torch.float16
    return dtype


def _settle_tying(config: Config, stored: dict[str, Stored]) -> Config:
    """Tied embeddings may be stored under either name or both. Two that differ are untied, as in transformers."""
    embedding = f"{FAMILIES[config.family].layouts[0]['token_embed'][0]}.weight"
    if not config.tied_embeddings or layout.HEAD not in stored:
        return config
    if embedding in stored and not stored[embedding].equals(stored[layout.HEAD]):
        log.warning("The config ties the embeddings, but the checkpoint holds two different matrices. Both are used.")
        return replace(config, tied_embeddings=False)
    stored.setdefault(embedding, stored.pop(layout.HEAD))
    return config
