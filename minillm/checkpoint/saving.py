"""Writing a model as an ordinary checkpoint."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minillm.checkpoint import layout
from minillm.checkpoint.config import CONFIG, GENERATION_CONFIG, config_as_json, parse_config, text_tower
from minillm.checkpoint.families import FAMILIES
from minillm.checkpoint.files import INDEX, WEIGHTS
from minillm.checkpoint.keys import QUANTISATION_KEYS
from minillm.errors import MinillmError, checks_keywords
from minillm.model import Transformer
from minillm.text.files import write_files


@checks_keywords
def save(model: Transformer, folder: str | Path, *, shard_bytes: int = 4 * 10**9) -> None:
    """Write the model as it is now, with its source's tokenizer files, as a Hugging Face checkpoint.

    folder: a new or empty folder.
    shard_bytes: the size at which the weights are split into another file.
    """
    target = check_target(model, folder)
    config = config_json(model)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
            draft = Path(scratch) / "checkpoint"  # unlike the scratch folder, it gets the usual permissions
            draft.mkdir()
            _write_json(draft / CONFIG, config)
            _write_json(draft / GENERATION_CONFIG, model.generation_defaults)
            if model.source:
                write_files(
                    {name: file for name, file in model.source.tokenizer_files.items() if name != CONFIG}, draft
                )
            _write_weights(_stored_views(model), draft, shard_bytes)
            if target.exists():  # Windows renames nothing onto a folder. This fails if it has been filled meanwhile.
                target.rmdir()
            draft.rename(target)
    except (OSError, SafetensorError) as error:
        raise MinillmError(f"could not save to {folder}: {error}") from None


def check_target(model: Transformer, folder: str | Path) -> Path:
    """Return the folder as an absolute path, or raise if the model cannot be saved there."""
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise MinillmError(f"{folder} already exists, and saving never overwrites: choose a new folder")
    origins = [model.source.folder, model.source.adapter] if model.source else []
    if any(origin and target.is_relative_to(origin) for origin in origins):
        raise MinillmError(f"{folder} is inside the checkpoint that the model came from: choose another folder")
    parent = next(each for each in target.parents if each.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise MinillmError(f"could not save to {folder}: {parent} is not a folder that you can write to")
    return target


def config_json(model: Transformer) -> dict[str, Any]:
    """Return the config.json to save: that of the model's source, rewritten if it no longer describes the model."""
    config = model.config
    family = FAMILIES.get(model.config.family)
    if family is None:
        raise MinillmError(f"{config.family!r} is not a family of checkpoints; minillm knows {', '.join(FAMILIES)}")
    origin = model.source.config_origin if model.source else CONFIG  # A notice is given once for each origin.
    if model.source:
        values = text_tower(model.source.config, origin)
    else:
        values = {key: model.generation_defaults.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if (
        not model.source
        or replace(parse_config(values, None, origin), tied_embeddings=config.tied_embeddings) != config
    ):
        for key in ("rope_parameters", "original_max_position_embeddings", "layer_types", *family.aliases):
            values.pop(key, None)
        values |= config_as_json(config)
        kind = (values.get("rope_scaling") or {}).get("rope_type", "default")
        if family.rope_types and kind not in family.rope_types:
            raise MinillmError(f"transformers cannot open a {config.family} model with {kind} RoPE scaling")
    for key in ("auto_map", *QUANTISATION_KEYS):  # No code is copied, and the weights are plain floats.
        values.pop(key, None)
    dtype = str(model.dtype).removeprefix("torch.")
    values |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": config.tied_embeddings}
    if parse_config(values, None, origin) != config:
        raise MinillmError(f"a {config.family} checkpoint cannot describe this model's config")
    return values


def _stored_views(model: Transformer) -> dict[str, Tensor]:
    """The weights under the names and in the shapes of the family's checkpoints."""
    family = FAMILIES[model.config.family]
    views = layout.views(model, family.layouts[0])
    return {layout.saved_name(name, family): view for name, view in views.items()}


def _write_weights(views: dict[str, Tensor], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    room = 0
    for name, view in views.items():
        if view.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= view.nbytes

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: views[name].contiguous().cpu() for name in names}, folder / file, metadata={"format": "pt"})
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors makes its files private
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(view.nbytes for view in views.values())
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
