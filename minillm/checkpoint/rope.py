"""The RoPE settings of config.json: reading them, overriding them, and writing them back."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from minillm.checkpoint.families import Family
from minillm.checkpoint.settings import JsonFields, parse_json
from minillm.errors import MinillmError
from minillm.model import Config
from minillm.model.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, Rope, YarnRope

log = logging.getLogger(__name__)

RopeScaling = str | Mapping[str, Any] | None

_LENGTH = "max_position_embeddings"
_TRAINED = "original_max_position_embeddings"
_KEPT_KEYS = ("rope_theta", "partial_rotary_factor")
_ROTARY_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_WINDOW_THETA = "rope_local_base_freq"
_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "truncate",
        "mscale",
        "mscale_all_dim",
        "finetuned",
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}


def parse_ropes(
    config: JsonFields, family: Family, head_size: int, scaling: RopeScaling
) -> tuple[Rope, Rope | None, int]:
    """Return the model's RoPE, that of its windowed layers if they have their own, and the context limit.

    `scaling` changes only the first, since no distance within a window grows with the context.
    """
    window_rope = None
    if family.rope == "rotary keys":
        config = _from_rotary_keys(config)
    elif family.rope == "by layer type":
        config.ignore(set(config.section("rope_parameters")) - {_FULL, _SLIDING})
        window_rope, _ = _parse_rope(_of_layer_type(config, _SLIDING), family, head_size)
        if isinstance(window_rope, DynamicRope | LongRope):
            raise config.error(f"the RoPE of {_SLIDING} layers may not depend on the length of the sequence")
        config = _of_layer_type(config, _FULL)
    rope, limit = _parse_rope(config if scaling is None else _with_scaling(config, scaling), family, head_size)
    return rope, window_rope, limit


def _from_rotary_keys(config: JsonFields) -> JsonFields:
    """Return GPT-NeoX's config in the usual spelling. transformers ignores the usual keys at its top level."""
    renamed = JsonFields(
        {**config.values, **{key: config.values[own] for key, own in _ROTARY_KEYS.items()}}, config.origin
    )
    used = _gather(renamed).values
    config.ignore([key for key in _ROTARY_KEYS if key in config and config.values[key] != used.get(key)])
    return renamed


def _of_layer_type(config: JsonFields, layer_type: str) -> JsonFields:
    """Return Gemma 3's config in the usual spelling, as if all its layers were of one type."""
    by_type = JsonFields(config.section("rope_parameters"), config.origin)
    own = by_type.section(layer_type) or {"rope_type": "default"}
    rope = JsonFields(_typed(own | (config.section("rope_scaling") if layer_type == _FULL else {})), config.origin)
    unread = [key for key in ["truncate"] if rope.values.get(key) is False]  # transformers looks for it one level up.
    config.ignore([*unread, *(key for key in [_TRAINED] if key in config)])
    values = {key: value for key, value in rope.values.items() if key not in unread}
    if values.get("rope_type") == "linear":  # This family's length counts the stretch already.
        values.setdefault(_TRAINED, max(int(config.count(_LENGTH) / rope.number("factor", least=1)), 2))
    theta = config.values["rope_theta" if layer_type == _FULL else _WINDOW_THETA]
    usual = {"rope_theta": theta, "rope_parameters": values, "rope_scaling": None, _TRAINED: None}
    return JsonFields({**config.values, **usual}, config.origin)


def _parse_rope(config: JsonFields, family: Family, head_size: int) -> tuple[Rope, int]:
    """Return the table and the context limit that it allows."""
    rope = _gather(config)
    kind = rope.choice("rope_type", _KEYS_BY_TYPE)
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise rope.error(f"this family has one RoPE for all its layers, and so no setting {nested[0]!r}")
    rope.ignore(_unused_keys(rope))
    share = rope.number("partial_rotary_factor", 1.0, most=1)
    if share != 1 and not family.partial_rotary:
        if kind != "default":  # transformers then builds a narrow table, and fails to apply it.
            raise rope.error(f"partial_rotary_factor is not supported for {config.values['model_type']}")
        rope.ignore(["partial_rotary_factor"])
        share = 1
    size = int(head_size * share)
    if size % 2 or size < 4:
        raise rope.error(f"RoPE needs an even number of dimensions, at least 4, not {size}")

    plain: dict[str, Any] = {"size": size, "theta": rope.number("rope_theta", least=1.001)}
    length = config.count(_LENGTH)
    if kind == "default":
        return Rope(**plain), length

    trained = rope.count(_TRAINED, length, least=2)
    if kind != "linear":
        trained = length if kind == "dynamic" else config.count(_TRAINED, trained, least=2)
    factor = rope.number(
        "factor", max(length / trained, 1) if kind in ("yarn", "longrope") else None, least=1, most=1e6
    )
    stretched = max(length, round(trained * factor))
    if kind == "linear":
        return LinearRope(**plain, factor=factor), stretched
    if kind == "dynamic":
        return DynamicRope(**plain, factor=factor, trained_length=trained), stretched
    if kind == "yarn":
        return _yarn(rope, plain, factor, trained), stretched
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.error("high_freq_factor must be above low_freq_factor")
        table = Llama3Rope(**plain, factor=factor, trained_length=trained, low_freq_factor=low, high_freq_factor=high)
        return table, length
    return LongRope(
        **plain,
        amplitude=rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(trained))),
        trained_length=trained,
        short_factors=rope.numbers("short_factor", size // 2),
        long_factors=rope.numbers("long_factor", size // 2),
    ), length


def _unused_keys(rope: JsonFields) -> list[str]:
    of_its_type = _KEYS_BY_TYPE.get(str(rope.values["rope_type"]), ())
    return sorted(set(rope.values) - {"rope_type", _TRAINED, *_KEPT_KEYS, *of_its_type})


def _yarn(rope: JsonFields, plain: dict[str, Any], factor: float, trained: int) -> YarnRope:
    def gain(scale: float) -> float:
        return 0.1 * scale * math.log(factor) + 1

    amplitude = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        amplitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return YarnRope(
        **plain,
        amplitude=rope.number("attention_factor", amplitude),
        factor=factor,
        trained_length=trained,
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
    )


def _gather(config: JsonFields) -> JsonFields:
    """Bring transformers 4's and 5's spellings into one dict, with `rope_type` set."""
    old = config.section("rope_scaling")
    new = config.section("rope_parameters")
    values = {"rope_type": "default"} | {key: config.values[key] for key in _KEPT_KEYS if key in config}
    values |= _typed(old or new)
    if old and new and old != new:
        # transformers drops rope_parameters whole. Where the model's theta goes with it, nobody meant that.
        if any(new[key] != values.get(key, 1) for key in _KEPT_KEYS if key in new):
            raise config.error("has both rope_scaling and rope_parameters: merge the first into the second")
        config.ignore(["rope_parameters"])
    return JsonFields(values, config.origin)


def _typed(section: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in section.items() if value is not None}
    if "type" in values:
        values.setdefault("rope_type", values.pop("type"))
    if values.get("rope_type") in ("su", "yarn") and "long_factor" in values:  # Phi-3's early names
        values["rope_type"] = "longrope"
    return values


def _with_scaling(config: JsonFields, scaling: str | Mapping[str, Any]) -> JsonFields:
    """Put another scaling in place of the checkpoint's own. Theta and the rotated share stay."""
    gathered = _gather(config)
    unused = _unused_keys(gathered)
    own = {key: value for key, value in gathered.values.items() if key not in unused}
    new = _typed(_parse_scaling(scaling, own))
    rope = JsonFields({key: own[key] for key in _KEPT_KEYS if key in own} | new, "the RoPE scaling")
    kind = rope.choice("rope_type", _KEYS_BY_TYPE)
    if unknown := _unused_keys(rope):  # Unlike a file's, these are typing mistakes.
        raise rope.error(f"{kind} RoPE has no setting {unknown[0]!r}")
    if own.get("rope_type") not in ("default", kind):
        log.warning("The %s RoPE scaling replaces this checkpoint's own %s scaling.", kind, own.get("rope_type"))

    values = {**config.values, "rope_scaling": None, "rope_parameters": rope.values}
    if _TRAINED in rope:
        values[_TRAINED] = rope.values[_TRAINED]
    if kind in ("llama3", "longrope") and "factor" in rope:  # these two take their limit from the config's length
        trained = values[_TRAINED] = JsonFields(values, rope.origin).count(_TRAINED, config.count(_LENGTH))
        values[_LENGTH] = max(config.count(_LENGTH), round(trained * rope.number("factor")))
    return JsonFields(values, rope.origin)


def _parse_scaling(scaling: str | Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(scaling, Mapping):
        return scaling
    if (text := str(scaling).strip()).startswith("{"):
        return parse_json(text, "the RoPE scaling")
    kind, _, factor = text.partition(":")
    try:
        short = {"rope_type": kind.strip().lower(), "factor": float(factor)}
    except ValueError:
        raise MinillmError(f"the RoPE scaling must be TYPE:FACTOR, such as linear:10, or JSON, not {text!r}") from None
    return {**own, **short} if own.get("rope_type") == short["rope_type"] else short


def ropes_as_json(config: Config, family: Family) -> dict[str, Any]:
    """Return the keys of config.json for a model's RoPE, in the spelling that both transformers 4 and 5 read."""
    assert config.rope
    values = _rope_as_json(config.rope, config.context_limit, config.head_size)
    if family.rope == "rotary keys":
        values |= {own: values.get(key, 1.0) for key, own in _ROTARY_KEYS.items()}
    elif family.rope == "by layer type":
        values.pop(_TRAINED, None)
        if isinstance(config.rope, LinearRope):
            values[_LENGTH] = config.context_limit
        if window_rope := next((spec.rope for spec in config.attention if spec.rope), None):
            values[_WINDOW_THETA] = window_rope.theta
            if scaling := _rope_as_json(window_rope, config.context_limit, config.head_size)["rope_scaling"]:
                values["rope_parameters"] = {_FULL: {"rope_type": "default"}, _SLIDING: scaling}  # Only 5 can say this.
    return values


def _rope_as_json(rope: Rope, limit: int, head_size: int) -> dict[str, Any]:
    kinds = {LinearRope: "linear", DynamicRope: "dynamic", Llama3Rope: "llama3", YarnRope: "yarn", LongRope: "longrope"}
    kind = kinds.get(type(rope), "default")
    scaling = {key: getattr(rope, key) for key in _KEYS_BY_TYPE[kind] if hasattr(rope, key)} | {"rope_type": kind}
    values: dict[str, Any] = {"rope_theta": rope.theta, "rope_scaling": None if kind == "default" else scaling}
    if rope.size != head_size:
        values["partial_rotary_factor"] = rope.size / head_size
    if isinstance(rope, LinearRope | DynamicRope):
        return values | {_LENGTH: round(limit / rope.factor)}
    if isinstance(rope, Llama3Rope | YarnRope | LongRope):
        scaling[_TRAINED] = values[_TRAINED] = rope.trained_length
    if isinstance(rope, YarnRope | LongRope):
        scaling["attention_factor"] = rope.amplitude
    if isinstance(rope, LongRope):
        scaling |= {"short_factor": list(rope.short_factors), "long_factor": list(rope.long_factors)}
    return values | {_LENGTH: limit}
