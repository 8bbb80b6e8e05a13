"""Running a checkpoint in transformers, on the prompts and replies that `verify` ran in minillm."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm.checkpoint import placement
from minillm.checkpoint.config import parse_config
from minillm.checkpoint.families import TEXT_TOWERS
from minillm.checkpoint.keys import QUANTISATION_KEYS
from minillm.checkpoint.saving import config_json
from minillm.errors import MinillmError
from minillm.model import Source, Transformer
from minillm.text.files import one_line
from minillm_kernels import memory
from minillm_kernels.products import full_precision, honours_float32

LOGIT_ROWS = 32


class Ours(NamedTuple):
    prompt: list[int]
    logits: Tensor  # [row, vocab] at logit_rows
    attention: Tensor  # [step, layer × head, key]
    reply: list[int]


class Theirs(NamedTuple):
    logits: Tensor
    attention: Tensor
    reply_logits: Tensor  # [step, vocab], following our reply


def config_for_transformers(model: Transformer, is_rescaled: bool) -> dict[str, Any] | None:
    """Return None if transformers can follow the checkpoint's own config.json."""
    assert model.source
    stored = model.source.config
    if not is_rescaled and not any(map(stored.get, QUANTISATION_KEYS)):
        return None
    if model.source.adapter:  # The config is for the base, whose vocabulary and tying the adapter may have changed.
        base = parse_config(stored, None, model.source.config_origin)
        model = copy.copy(model)
        model.config = replace(model.config, vocab_size=base.vocab_size, tied_embeddings=base.tied_embeddings)
    if stored["model_type"] in TEXT_TOWERS:  # The tensors have the names of the whole model.
        outer = {key: value for key, value in stored.items() if key not in QUANTISATION_KEYS}
        return outer | {"text_config": config_json(model)}
    return config_json(model)


def logit_rows(prompt: list[int]) -> Tensor:
    """Return the indices of the tokens whose logits are compared: evenly spaced, and ending with the last."""
    return torch.arange(len(prompt) - 1, -1, -math.ceil(len(prompt) / LOGIT_ROWS), device="cpu").flip(0)


def reference_device(model: Transformer) -> torch.device:
    """Return the device for transformers' float32 copy: our model's if it fits once ours is freed, or else the CPU."""
    size = [sum(each.numel() for each in model.parameters()) * torch.float32.itemsize]
    held = sum(each.nbytes for each in model.parameters() if each.device == model.device)
    if honours_float32(model.device) and placement.plan(size, {model.device: memory.available(model.device) + held}):
        return model.device
    return placement.place(size, [torch.device("cpu")], "transformers' float32 copy")[0]


def has_room_for_float64(model: Transformer) -> bool:
    size = [sum(each.numel() for each in model.parameters()) * torch.float64.itemsize]
    held = sum(each.nbytes for each in model.parameters() if each.is_cpu)
    return bool(placement.plan(size, {placement.CPU: memory.available(placement.CPU) + held}))


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Import transformers, silence its logs and progress bars, and turn its errors into one line."""
    import transformers

    noise = transformers.utils.logging
    verbosity = noise.get_verbosity()
    had_bars = noise.is_progress_bar_enabled()
    noise.set_verbosity_error()
    noise.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        raise MinillmError(f"transformers cannot run this checkpoint: {one_line(error)}") from error
    finally:
        noise.set_verbosity(verbosity)
        if had_bars:
            noise.enable_progress_bar()


def run_theirs(
    transformers: Any,
    source: Source,
    config: dict[str, Any] | None,
    dtype: torch.dtype,
    device: torch.device,
    runs: list[Ours],
) -> list[Theirs]:
    options = {"config": transformers.AutoConfig.for_model(**config)} if config else {}
    if dtype == torch.float64:
        options["experts_implementation"] = "eager"  # torch's grouped product has no float64.
    with torch.device("cpu"), full_precision(device):  # The yardstick must not follow torch's global settings either.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, **options
        )
        if source.adapter:
            model = _with_adapter(model, source.adapter, vocab_size=runs[0].logits.shape[-1])
        return [_follow(model.to(device), transformers.DynamicCache(config=model.config), run) for run in runs]


def _with_adapter(model: Any, adapter: Path, vocab_size: int) -> Any:
    """Put PEFT's layers into the model. They stay unmerged, so that the check does not rest on another merge."""
    from peft import PeftModel

    if len(model.get_input_embeddings().weight) != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").get_base_model()


@torch.no_grad()
def _follow(model: Any, cache: Any, ours: Ours) -> Theirs:
    """Feed transformers our prompt and reply. Only its eager attention returns maps, so only the steps use that."""

    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # renamed within 5.x

    def feed(ids: list[int], **options: Any) -> Any:
        inputs = torch.tensor([ids], device=model.device)
        return model(inputs, use_cache=True, return_dict=True, **{keyword: cache}, **options)

    can_use_sdpa = model.config.model_type != "gemma2"  # SDPA cannot cap scores.
    model.set_attn_implementation("sdpa" if can_use_sdpa else "eager")
    out = feed(ours.prompt, logits_to_keep=logit_rows(ours.prompt).to(model.device))
    logits = out.logits[0].float().cpu()
    reply_logits = [logits[-1]]
    attention = []
    model.set_attn_implementation("eager")
    for n_keys, token in enumerate(ours.reply[:-1], len(ours.prompt) + 1):
        out = feed([token], output_attentions=True)
        reply_logits.append(out.logits[0, -1].float().cpu())
        # A layer with a window returns only its last keys.
        after = ours.attention.shape[-1] - n_keys
        rows = [F.pad(layer[0, :, 0], (n_keys - layer.shape[-1], after)) for layer in out.attentions]
        attention.append(torch.cat(rows).float().cpu())
    return Theirs(logits, torch.stack(attention), torch.stack(reply_logits))
