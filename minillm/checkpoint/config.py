"""From config.json to a Config and back, and the checkpoint's generation defaults."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minillm.checkpoint.families import FAMILIES, TEXT_TOWERS, Family
from minillm.checkpoint.files import INDEX
from minillm.checkpoint.keys import GENERATION_KEYS, ONLY_VALUES, QUANTISATION_KEYS, check_keys
from minillm.checkpoint.rope import RopeScaling, parse_ropes, ropes_as_json
from minillm.checkpoint.settings import JsonFields, read_json
from minillm.model import AttentionSpec, Config
from minillm.model.rope import Rope
from minillm_kernels import Activation

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "relu": "relu",
}
_QUANTISED_TENSOR = r"\.(qweight|scales|SCB|absmax|weight_packed|(weight|input)_scale\w*)$"
_SCORE_CAP = "attn_logit_softcapping"
_SCORE_DIVISOR = "query_pre_attn_scalar"  # Scores are divided by its square root.
_MAX_SIZE = 2**24  # with the limits on counts, no tensor's size overflows and a mistyped config fails quickly


def read_config(folder: Path, rope_scaling: RopeScaling = None) -> Config:
    """Read a checkpoint's config.json. `rope_scaling` replaces the checkpoint's own."""
    given = JsonFields(read_json(folder / CONFIG), str(folder / CONFIG))
    config = parse_config(given.values, rope_scaling, given.origin)
    if any(map(given.values.get, QUANTISATION_KEYS)) and (folder / INDEX).exists():
        # The index shows a quantiser's scales before any shard is downloaded.
        names = JsonFields(read_json(folder / INDEX), str(folder / INDEX)).section("weight_map")
        if scales := [name for name in names if re.search(_QUANTISED_TENSOR, name)]:
            raise given.error(f"this checkpoint is quantised (it has {scales[0]!r}); use the unquantised model")
    return config


def note_leftover_quantisation(given: JsonFields) -> None:
    """Give notice if the config speaks of quantisation. Call this once the weights have proved to be plain floats."""
    for key in filter(given.values.get, QUANTISATION_KEYS):
        given.notice(f"{key} is ignored, as the weights are plain floats")


def read_generation_defaults(folder: Path) -> dict[str, Any]:
    """Return all of generation_config.json. As in transformers, config.json counts only if that file is absent."""
    path = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else CONFIG)
    values = read_json(path)
    if path.name == CONFIG:
        values = text_tower(values, str(path))
        values = {key: values[key] for key in GENERATION_KEYS if values.get(key) is not None}
    settings = JsonFields(values, str(path))
    end = values.get("eos_token_id")
    settings.flag("do_sample")
    if end is not None and any(type(each) is not int for each in (end if isinstance(end, list) else [end])):
        raise settings.error("eos_token_id must be a token id or a list of them")
    return values


def parse_config(values: Mapping[str, Any], rope_scaling: RopeScaling = None, origin: str = CONFIG) -> Config:
    """Turn the values of a config.json into a Config, or refuse what is not supported. `origin` names it in errors."""
    JsonFields(values, origin).choice("model_type", [*FAMILIES, *TEXT_TOWERS])
    values = text_tower(values, origin)
    given = JsonFields(values, origin)
    name = values["model_type"]
    family = FAMILIES[name]
    check_keys(given, family)
    renamed = {key: values[alias] for alias, key in family.aliases.items() if alias in given}
    settings = JsonFields({**family.defaults, **values, **renamed}, origin)
    key = family.keys

    width = settings.count(key["width"], most=_MAX_SIZE)
    n_layers = settings.count(key["n_layers"], most=1024)
    heads = _heads(settings, family, width)
    rope = window_rope = None
    limit = settings.count(key["context_limit"])
    if family.rope != "none":
        rope, window_rope, limit = parse_ropes(settings, family, heads["head_size"], rope_scaling)
    elif rope_scaling is not None:
        raise settings.error(f"{name} learns its positions and has no RoPE to scale")

    flags = [field for field in ("qkv_bias", "out_bias", "mlp_bias", "parallel") if field in key]
    optional: dict[str, Any] = {field: settings.flag(key[field]) for field in flags}
    if "logit_cap" in key:
        optional["logit_cap"] = _cap(settings, key["logit_cap"])
    if "n_experts" in key:
        optional["n_experts"] = settings.count(key["n_experts"], most=256)
        optional["experts_per_token"] = settings.count(key["experts_per_token"], most=optional["n_experts"])
    return Config(
        family=name,
        vocab_size=settings.count(key["vocab_size"], most=_MAX_SIZE),
        context_limit=limit,
        width=width,
        n_layers=n_layers,
        tied_embeddings=settings.flag(key["tied_embeddings"]),
        rope=rope,
        norm_eps=settings.number(key["norm_eps"], most=1),
        attention=_attention(settings, family, n_layers, heads["head_size"], window_rope),
        mlp_width=settings.count(
            key["mlp_width"], 4 * width if key["mlp_width"] in family.defaults else None, most=_MAX_SIZE
        ),
        activation=_ACTIVATIONS[settings.choice(key["activation"], _ACTIVATIONS)],
        **heads,
        **optional,
        **family.design._asdict(),
        **family.fixed,
    )


def text_tower(values: Mapping[str, Any], origin: str = CONFIG) -> dict[str, Any]:
    """Return the config.json of a multimodal checkpoint's text tower as a model of its own, and any other as it is."""
    if (name := TEXT_TOWERS.get(str(values.get("model_type")))) is None:
        return dict(values)
    whole = JsonFields(values, origin)
    text = JsonFields(whole.section("text_config"), f"{origin}'s text_config")
    text.choice("model_type", [name], name)
    # In transformers the outer model holds the output head, and does not cap its logits.
    whole.ignore([key for key in ["final_logit_softcapping"] if key in text])
    outer = {key: values[key] for key in (*GENERATION_KEYS, *ONLY_VALUES) if key in whole}
    outer |= {"tie_word_embeddings": values.get("tie_word_embeddings", True), "final_logit_softcapping": None}
    return {**text.values, **outer, "model_type": name, "architectures": [FAMILIES[name].architecture]}


def _heads(settings: JsonFields, family: Family, width: int) -> dict[str, Any]:
    key = family.keys
    n_heads = settings.count(key["n_heads"], most=1024)
    n_kv_heads = settings.count(key["n_kv_heads"], n_heads) if "n_kv_heads" in key else n_heads
    if n_heads % n_kv_heads:
        raise settings.error(f"{n_heads} attention heads cannot be shared evenly among {n_kv_heads} key-value heads")
    if "head_size" in key and key["head_size"] in settings:
        head_size = settings.count(key["head_size"], most=1024)
    elif width % n_heads:
        raise settings.error(f"a width of {width} cannot be split among {n_heads} attention heads")
    else:
        head_size = width // n_heads
    return {"n_heads": n_heads, "n_kv_heads": n_kv_heads, "head_size": head_size}


def _attention(
    settings: JsonFields, family: Family, n_layers: int, head_size: int, window_rope: Rope | None
) -> tuple[AttentionSpec, ...]:
    cap = _cap(settings, _SCORE_CAP) if _SCORE_CAP in family.defaults else None
    layers = zip(
        _score_scales(settings, family, n_layers, head_size), _windows(settings, family, n_layers), strict=True
    )
    return tuple(AttentionSpec(scale, window, cap, window_rope if window else None) for scale, window in layers)


def _cap(settings: JsonFields, key: str) -> float | None:
    return settings.number(key, least=1e-3, most=1e9) if key in settings else None


def _score_scales(settings: JsonFields, family: Family, n_layers: int, head_size: int) -> tuple[float, ...]:
    if _SCORE_DIVISOR in family.defaults:
        return (settings.number(_SCORE_DIVISOR, least=1e-3, most=1e9) ** -0.5,) * n_layers
    if "scale_attn_weights" not in family.defaults:
        return (head_size**-0.5,) * n_layers
    scale = head_size**-0.5 if settings.flag("scale_attn_weights") else 1.0
    by_layer = settings.flag("scale_attn_by_inverse_layer_idx")
    return tuple(scale / (layer + 1) if by_layer else scale for layer in range(n_layers))


def _windows(settings: JsonFields, family: Family, n_layers: int) -> tuple[int | None, ...]:
    if family.windows == "none":
        return (None,) * n_layers

    upper = family.windows == "upper layers"
    in_use = "sliding_window" in settings and (not upper or settings.flag("use_sliding_window"))
    window = settings.count("sliding_window") if in_use else None
    if "layer_types" not in settings or not family.layer_types:
        if family.windows in ("even layers", "by pattern"):
            period = 2 if family.windows == "even layers" else settings.count("sliding_window_pattern")
            return tuple(settings.count("sliding_window") if (i + 1) % period else None for i in range(n_layers))
        first = settings.count("max_window_layers", least=0) if upper and in_use else 0
        return tuple(window if layer >= first else None for layer in range(n_layers))

    types = settings.values["layer_types"]
    known = ["full_attention", "sliding_attention"]
    if not isinstance(types, list) or len(types) != n_layers or any(each not in known for each in types):
        raise settings.error(f"layer_types must name {' or '.join(known)} for each of the {n_layers} layers")
    if "sliding_attention" in types and not in_use:
        raise settings.error("layer_types has sliding_attention, but no sliding window is in use")
    return tuple(window if each == "sliding_attention" else None for each in types)


def config_as_json(config: Config) -> dict[str, Any]:
    """Return the keys of config.json for this Config. A family may lack some, so parse them again to check."""
    family = FAMILIES[config.family]
    values = {key: getattr(config, field) for field, key in family.keys.items()}
    values |= {"model_type": config.family, "architectures": [family.architecture]}
    values[family.keys["activation"]] = next(key for key, ours in _ACTIVATIONS.items() if ours == config.activation)
    if config.rope:
        values |= ropes_as_json(config, family)
    if _SCORE_CAP in family.defaults:
        values[_SCORE_CAP] = config.attention[0].cap
    if _SCORE_DIVISOR in family.defaults:
        values[_SCORE_DIVISOR] = round(config.attention[0].scale ** -2)
    if family.windows != "none":
        values["sliding_window"] = window = next(filter(None, config.windows), None)
        if family.windows == "upper layers":
            values["use_sliding_window"] = window is not None
        if family.windows != "all layers" or len(set(config.windows)) > 1:
            values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in config.windows]
    return values
