"""Loading a checkpoint strictly: everything is checked from the headers before any weight is allocated."""

import logging
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minillm.checkpoint import layout
from minillm.checkpoint.config import note_leftover_quantisation
from minillm.checkpoint.contents import Contents, contents_of, tokenizer_named, tokenizer_of
from minillm.checkpoint.extras import without_extras
from minillm.checkpoint.families import FAMILIES, Names
from minillm.checkpoint.files import Readable, are_equal, place_on_disk
from minillm.checkpoint.in_memory import is_a, tokenizer_files
from minillm.checkpoint.merging import embedding_name, merge, share_kept
from minillm.checkpoint.placement import candidates, place
from minillm.checkpoint.rope import RopeScaling
from minillm.checkpoint.settings import JsonFields
from minillm.errors import MinillmError, checks_keywords
from minillm.model import Config, Transformer
from minillm.model.layers import Weight
from minillm.text import Tokenizer
from minillm_kernels import devices, memory

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOST_LOST = 0.05  # of an adapter's update, before "auto" gives up half precision


@checks_keywords
def load(
    name: str | Path | nn.Module,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    *,
    revision: str | None = None,
    rope_scaling: RopeScaling = None,
    base: str | Path | None = None,
    tokenizer: object = None,
) -> tuple[Transformer, Tokenizer]:
    """Load a model and its tokenizer.

    name: a folder, a name under weights/, or a Hub id, of a whole model or of a LoRA adapter. Or a transformers or PEFT
        model in memory, which is copied and never changed.
    dtype: "float32", "bfloat16", "float16", or "auto" for the stored one. On a card that has no bfloat16, "auto" takes
        float16 in its place. For an adapter that half precision would partly round away, it takes float32.
    device: "auto" takes one GPU if the model fits, else several, and the CPU if they cannot be used.
    revision: a branch, tag or commit of a Hub model or adapter.
    rope_scaling: "TYPE:FACTOR", or config.json's block of that name as a dict or as JSON.
    base: the model to merge an adapter into, in place of the one that it names. A Hub id may end in @REVISION.
    tokenizer: one of transformers' or of ours, or a folder or Hub id that has one. A model in memory needs it.
    """
    if tokenizer is None and isinstance(name, nn.Module):
        raise MinillmError("a model in memory has no tokenizer: give `tokenizer`, or call load_model")
    checkpoint = _Checkpoint(name, dtype, device, revision, rope_scaling, base, tokenizer=tokenizer is None)
    # The tokenizer comes before the weights, so that it fails early.
    loaded = tokenizer_of(checkpoint.source) if tokenizer is None else load_tokenizer(tokenizer)
    checkpoint.model.source = replace(checkpoint.source, tokenizer_files=loaded.files)
    _add_turn_end(checkpoint.model, loaded)
    return checkpoint.read(), loaded


@checks_keywords
def load_model(
    name: str | Path | nn.Module,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    *,
    revision: str | None = None,
    rope_scaling: RopeScaling = None,
    base: str | Path | None = None,
) -> Transformer:
    """Load a model without its tokenizer. The arguments are those of `load`."""
    return _Checkpoint(name, dtype, device, revision, rope_scaling, base, tokenizer=False).read()


@checks_keywords
def load_tokenizer(name: Any, *, revision: str | None = None, base: str | Path | None = None) -> Tokenizer:
    """Load a tokenizer from a folder, a name under weights/ or a Hub id, or copy one of transformers'.

    No weights are fetched. `revision` and `base` are those of `load`.
    """
    if isinstance(name, Tokenizer):
        return name
    if is_a(name, "PreTrainedTokenizerBase"):
        return Tokenizer.from_files(tokenizer_files(name))
    return tokenizer_named(name, revision, base)


class _Checkpoint:
    """A checkpoint that has passed every check, with its weights still unread."""

    def __init__(
        self,
        name: str | Path | nn.Module,
        dtype: str | torch.dtype,
        device: str | torch.device,
        revision: str | None,
        rope_scaling: RopeScaling,
        base: str | Path | None,
        tokenizer: bool,
    ) -> None:
        dtype = str(dtype).removeprefix("torch.")
        if dtype != "auto" and dtype not in DTYPES:
            raise MinillmError(f"unknown dtype {dtype!r}: use auto, {', '.join(DTYPES)}")
        self.devices = candidates(device)

        contents = contents_of(name, revision, base, rope_scaling, tokenizer)
        self.source = contents.source
        origin = self.source.base or self.source.name
        config, self.stored = _base_weights(contents, origin)
        self.dtype = DTYPES.get(dtype) or _stored_dtype(self.stored)
        self.dtype_is_chosen = dtype != "auto"
        self.model, self.names = _matching_model(config, self.stored, origin)
        note_leftover_quantisation(JsonFields(self.source.config, self.source.config_origin))

        if contents.adapter:
            config, self.stored = merge(contents.adapter, config, self.stored)
            self.model, self.names = _matching_model(config, self.stored, self.source.name)
            self._keep_updates()
        self.model.source = self.source
        self.model.generation_defaults = contents.generation_defaults

    def _keep_updates(self) -> None:
        """Take float32 if the stored dtype would round a part of an adapter away, and so pass a base for its tuning."""
        if self.dtype == torch.float32 or (lost := 1 - share_kept(self.stored, self.dtype)) <= _MOST_LOST:
            return
        loss = f"{str(self.dtype).removeprefix('torch.')} rounds away about {lost:.0%} of this adapter's update"
        if self.dtype_is_chosen:
            log.warning("%s, which float32 would keep.", loss)
        else:
            log.warning("Using float32, since %s.", loss)
            self.dtype = torch.float32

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
        keys = sorted(views, key=lambda key: place_on_disk(self.stored[key]))
        # Most of the time goes to faulting in fresh pages, which threads do side by side.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
            list(threads.map(lambda key: self.stored[key].read_into(views[key]), keys))
        return model


def _empty_model(config: Config) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def _matching_model(config: Config, stored: dict[str, Readable], origin: str) -> tuple[Transformer, Names]:
    """Return an empty model that these tensors fill exactly, and the scheme of their names, or raise."""
    model = _empty_model(config)
    names = layout.match(model, stored, origin)
    for key, view in layout.views(model, names).items():
        if (shape := stored[key].shape) != view.shape:
            raise MinillmError(f"{origin}: {key!r} has the shape {list(shape)}; its config needs {list(view.shape)}")
    return model, names


def _base_weights(contents: Contents, origin: str) -> tuple[Config, dict[str, Readable]]:
    """Return the tensors that belong to the model, and its config as they bear it out."""
    config = contents.config
    stored = layout.weights_by_name(contents.tensors, FAMILIES[config.family])
    stored = without_extras(_empty_model(replace(config, tied_embeddings=False)), stored, origin)
    for key, tensor in stored.items():
        if tensor.dtype is None:
            raise MinillmError(f"{origin} is quantised ({key!r} is {tensor.code}); use the unquantised model")
    return _settle_tying(config, stored), stored


def _add_turn_end(model: Transformer, tokenizer: Tokenizer) -> None:
    """Make the token with which the chat template closes a reply an end token, since some configs do not list it."""
    listed = model.generation_defaults.get("eos_token_id")
    end_ids = [] if listed is None else [listed] if isinstance(listed, int) else listed
    closing = tokenizer.turn_end().token
    if closing is not None and closing not in end_ids:
        model.generation_defaults["eos_token_id"] = [*end_ids, closing]


def _stored_dtype(stored: dict[str, Readable]) -> torch.dtype:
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


def _settle_tying(config: Config, stored: dict[str, Readable]) -> Config:
    """Tied embeddings may be stored under either name or both. Two that differ are untied, as in transformers."""
    embedding = embedding_name(FAMILIES[config.family])
    if not config.tied_embeddings or layout.HEAD not in stored:
        return config
    if embedding in stored and not are_equal(stored[embedding], stored[layout.HEAD]):
        log.warning("The config ties the embeddings, but the checkpoint holds two different matrices. Both are used.")
        return replace(config, tied_embeddings=False)
    stored.setdefault(embedding, stored.pop(layout.HEAD))
    return config
