"""Reading a LoRA adapter as PEFT saves it. Whatever would not merge into the same model is refused by name."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minillm.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Readable, read_header
from minillm.checkpoint.merging import Adapter, Lora
from minillm.checkpoint.settings import JsonFields, read_json
from minillm.errors import MinillmError

# Options that are read here, or that have no part in what a trained adapter computes. Any other must be unset.
_KNOWN_OPTIONS = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "lora_bias", "bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # init_lora_weights decides
}
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector(?:\.weight)?)")
_DEFAULT_RANK_AND_ALPHA = 8


def check_options(options: JsonFields) -> None:
    """Refuse any other method than LoRA, and the options of it that are not a change of the weights."""
    if (method := options.values.get("peft_type")) != "LORA":
        raise options.error(f"peft_type {method!r} is not supported: minillm merges only LORA")
    for key, value in options.values.items():
        if key not in _KNOWN_OPTIONS and value:
            raise options.error(f"the option {key!r} is set, and minillm cannot merge such an adapter exactly")


def read_options(folder: Path) -> JsonFields:
    """Read a folder's adapter_config.json, or refuse it."""
    options = JsonFields(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
    check_options(options)
    start = options.values.get("init_lora_weights", True)
    if start is not None and str(start).lower() not in _PLAIN_INITIALISATIONS:
        raise options.error(
            f"init_lora_weights {start!r} changed the base before training, and the adapter does not hold that change: "
            "merge it with PEFT, or load the PeftModel in Python"
        )
    return options


def read_adapter(name: str, folder: Path, options: JsonFields) -> Adapter:
    """Sort the tensors of an adapter's file by what they do. Only the file's header is read."""
    adapter = Adapter(name)
    parts: dict[str, dict[str, Readable]] = defaultdict(dict)
    tensors = read_header(folder / ADAPTER_WEIGHTS)
    if not tensors:
        raise MinillmError(f"{folder / ADAPTER_WEIGHTS} holds no tensors: save the adapter again")
    copied_modules = tuple(_names(options, "modules_to_save"))
    for stored_name, tensor in tensors.items():
        if tensor.dtype is None:
            raise MinillmError(f"{name} is quantised ({stored_name!r} is {tensor.code}); use the unquantised adapter")
        key = stored_name.removeprefix("base_model.model.")
        own_name = re.sub(r"\.(base_layer|original_module|modules_to_save)\.", ".", key)
        if part := _PART.fullmatch(key):
            parts[part[1]][part[2].removesuffix(".weight").removeprefix("embedding_")] = tensor
        elif ".modules_to_save." in key or (key == own_name and key.rpartition(".")[0].endswith(copied_modules)):
            adapter.copies[own_name] = tensor
        else:
            adapter.overwritten[own_name] = tensor
    for module, own_parts in parts.items():
        _check_targeted(module, options)
        is_embedding = any(key.endswith(f"{module}.lora_embedding_A") for key in tensors)
        adapter.updates[f"{module}.weight"] = [_lora(module, own_parts, is_embedding, options)]
    return adapter


def _lora(module: str, parts: Mapping[str, Readable], is_embedding: bool, options: JsonFields) -> Lora:
    rank = _setting_for(module, options, "r", "rank_pattern").count("r", _DEFAULT_RANK_AND_ALPHA)
    alpha = _setting_for(module, options, "lora_alpha", "alpha_pattern").values["lora_alpha"]
    alpha = _DEFAULT_RANK_AND_ALPHA if alpha is None else alpha
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise options.error(f"lora_alpha must be a number, not {alpha!r}")

    expected = {"A", "B"}
    if options.flag("use_dora"):
        expected.add("magnitude_vector")
    if options.flag("lora_bias"):
        expected.add("B.bias")
    if odd := sorted(expected.symmetric_difference(parts)):
        problem = "needs" if odd[0] in expected else "has no place for"
        raise options.error(f"it {problem} the tensor {f'{module}.lora_{odd[0]}'!r}, unlike {ADAPTER_WEIGHTS}")
    a, b = parts["A"], parts["B"]
    vectors = [parts[key].shape for key in expected - {"A", "B"}]
    if len(a.shape) != 2 or a.shape[0] != rank or b.shape[1:] != (rank,) or any(x != b.shape[:1] for x in vectors):
        shapes = ", ".join(str(list(parts[key].shape)) for key in sorted(parts))
        raise options.error(f"it gives {module!r} the rank {rank}, but its tensors have the shapes {shapes}")
    scale = alpha / (math.sqrt(rank) if options.flag("use_rslora") else rank)
    return Lora(a, b, scale, is_embedding, parts.get("B.bias"), parts.get("magnitude_vector"))


def _setting_for(module: str, options: JsonFields, key: str, patterns_key: str) -> JsonFields:
    """Return the value of `key` for one module: that of the first pattern that matches its path, or a tail of it."""
    patterns = options.section(patterns_key)
    matching = (value for pattern, value in patterns.items() if _matches(rf"(.*\.)?({pattern})", module, options))
    return JsonFields({key: next(matching, options.values.get(key))}, options.origin)


def _check_targeted(module: str, options: JsonFields) -> None:
    """PEFT would leave out a tensor that the config does not target. Then the two files are not of one training."""
    layer = re.search(r"\.(\d+)\.", module)
    if not layer:  # Tying adds the embedding or the head to the targets by itself.
        return
    layers = options.values.get("layers_to_transform")
    is_targeted = (
        (options.values.get("target_modules") in (None, "all-linear") or _lists(options, "target_modules", module))
        and not _lists(options, "exclude_modules", module)
        and (layers in (None, []) or int(layer[1]) in (layers if isinstance(layers, list) else [layers]))
    )
    # A target that is given in full is taken whatever its layer.
    if not is_targeted and module not in _names(options, "target_modules"):
        raise options.error(f"it does not target {module!r}, for which {ADAPTER_WEIGHTS} has tensors")


def _lists(options: JsonFields, key: str, module: str) -> bool:
    """A string is a pattern for the whole path. A list holds paths, or their tails."""
    if isinstance(pattern := options.values.get(key), str):
        return _matches(pattern, module, options)
    return any(f".{module}".endswith(f".{name}") for name in _names(options, key))


def _names(options: JsonFields, key: str) -> list[str]:
    value: Any = options.values.get(key) or []
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise options.error(f"{key} must be a list of names")
    return names


def _matches(pattern: str, module: str, options: JsonFields) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise options.error(f"{pattern!r} is not a valid pattern: {error}") from None
