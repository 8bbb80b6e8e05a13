"""Digests that name a model by its contents.

Result folders, edits and cached statistics are found by these digests, so a model's digest must never change. It covers
the text that `config_text` gives, and the names and the order of the parameters. tests/released pins all three.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from minillm.model import AttentionSpec, Config, Transformer
from minillm.model.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, Rope, YarnRope

# These names are part of format version 1. They stay as they are, whatever becomes of the classes and their fields.
_CONFIG_FIELDS = (
    *("family", "vocab_size", "context_limit", "width", "n_layers", "tied_embeddings", "rope", "norm", "norm_eps"),
    *("n_heads", "n_kv_heads", "head_size", "score_scales", "windows", "qkv_bias", "out_bias", "qk_norm"),
    *("mlp_width", "activation", "gated_mlp", "mlp_bias", "n_experts", "experts_per_token"),
)
_ROPE_FIELDS = ("size", "theta", "amplitude")
_ROPES: dict[type, tuple[str, tuple[str, ...]]] = {
    Rope: ("Rope", _ROPE_FIELDS),
    LinearRope: ("LinearRope", (*_ROPE_FIELDS, "factor")),
    DynamicRope: ("DynamicRope", (*_ROPE_FIELDS, "factor", "trained_length")),
    Llama3Rope: ("Llama3Rope", (*_ROPE_FIELDS, "factor", "trained_length", "low_freq_factor", "high_freq_factor")),
    YarnRope: ("YarnRope", (*_ROPE_FIELDS, "factor", "trained_length", "beta_fast", "beta_slow", "truncate")),
    LongRope: ("LongRope", (*_ROPE_FIELDS, "trained_length", "short_factors", "long_factors")),
}


def fingerprint(model: Transformer) -> str:
    """Return a digest of the config and the weights as they are now, whatever their devices and their source."""
    return _digest(config_text(model.config), model, None)


def weights_fingerprint(model: Transformer) -> str:
    """Return a digest of the weights alone, rounded to bfloat16, so that it is the same in that dtype and float32."""
    return _digest("", model, torch.bfloat16)


def config_text(config: Config) -> str:
    """Return the text that stands for a config in a digest.

    The fields of format version 1 come first. A later field follows only if it differs from its default, so adding one
    changes the digest of no model that could be loaded before.
    """
    values = _values_to_write(config, _CONFIG_FIELDS)
    specs = values.pop("attention")  # Version 1 had a field for each of the layers' settings.
    values["score_scales"] = tuple(spec.scale for spec in specs)
    values["windows"] = tuple(spec.window for spec in specs)
    for name, default in AttentionSpec._field_defaults.items():
        if any(getattr(spec, name) != default for spec in specs):
            values[f"attention_{name}"] = tuple(getattr(spec, name) for spec in specs)
    return _object_text("Config", _CONFIG_FIELDS, values)


def _values_to_write(instance: Any, frozen_names: tuple[str, ...]) -> dict[str, Any]:
    """Return a dataclass's values by name, without those of later fields that are at their defaults."""
    return {
        field.name: getattr(instance, field.name)
        for field in fields(instance)
        if field.name in frozen_names or getattr(instance, field.name) != _default(field)
    }


def _default(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _object_text(class_name: str, frozen_names: tuple[str, ...], values: dict[str, Any]) -> str:
    later_names = sorted(values.keys() - set(frozen_names))  # Sorting leaves the class free to reorder its fields.
    parts = [f"{name}={_value_text(values[name])}" for name in (*frozen_names, *later_names)]
    return f"{class_name}({', '.join(parts)})"


def _value_text(value: object) -> str:
    if is_dataclass(value):
        class_name, frozen_names = _ROPES.get(type(value), (type(value).__name__, ()))
        return _object_text(class_name, frozen_names, _values_to_write(value, frozen_names))
    if isinstance(value, tuple):
        items = ", ".join(map(_value_text, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)


def _digest(opening: str, model: Transformer, dtype: torch.dtype | None) -> str:
    def of(name: str, parameter: Tensor) -> bytes:
        digest = hashlib.sha256(f"{name} {dtype or parameter.dtype}".encode())
        for chunk in parameter.detach().flatten().split(1 << 20):
            digest.update(chunk.to("cpu", dtype).view(torch.uint8).numpy().data)
        return digest.digest()

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
        parts = threads.map(of, *zip(*model.named_parameters(), strict=True))
    return hashlib.sha256(opening.encode() + b"".join(parts)).hexdigest()[:32]
