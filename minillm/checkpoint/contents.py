"""From whatever a user gives `load` to one form: a folder, a Hub id, an adapter with its base, or a model in memory."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from minillm.checkpoint.adapters import read_adapter, read_options
from minillm.checkpoint.config import CONFIG, GENERATION_CONFIG, parse_config, read_generation_defaults
from minillm.checkpoint.files import (
    ADAPTER_CONFIG,
    Readable,
    is_adapter,
    refuse_other_adapters,
    refuse_other_formats,
    stored_tensors,
)
from minillm.checkpoint.find import find
from minillm.checkpoint.in_memory import ModelInMemory
from minillm.checkpoint.merging import Adapter
from minillm.checkpoint.rope import RopeScaling
from minillm.checkpoint.settings import JsonFields, read_json
from minillm.errors import MinillmError
from minillm.model import Config
from minillm.model.source import Source
from minillm.text import Tokenizer
from minillm.text.files import VOCABULARY_FILES, files_in

log = logging.getLogger(__name__)

Name = str | Path


@dataclass(frozen=True)
class Contents:
    """All that a model is made from. No weight has been read yet."""

    source: Source
    config: Config
    generation_defaults: dict[str, Any]
    tensors: Mapping[str, Readable]
    adapter: Adapter | None = None


def contents_of(
    given: Name | nn.Module, revision: str | None, base: Name | None, rope_scaling: RopeScaling, tokenizer: bool
) -> Contents:
    """Find a model and read its settings. `tokenizer` says whether a download must fetch the tokenizer's files."""
    if isinstance(given, nn.Module):
        if revision is not None or base is not None:
            raise MinillmError("a model in memory takes no `revision` and no `base`")
        return _in_memory(ModelInMemory(given), rope_scaling)
    folder = _find(given, revision, base, weights=True, tokenizer=tokenizer)
    if base is None and not is_adapter(_listing(folder)):
        if (folder / ADAPTER_CONFIG).exists():
            log.warning("%s has whole weights, so the adapter beside them is merged only if you name a base.", given)
        contents = _in_folder(str(given), folder, rope_scaling)
        return replace(contents, source=replace(contents.source, revision=revision))

    options = read_options(folder)
    refuse_other_adapters(str(given), _listing(folder))
    adapter = read_adapter(str(given), folder, options)
    with _Base(str(given), options, base) as named:
        base_folder = named.find(weights=True, tokenizer=tokenizer and not _has_vocabulary(folder))
        contents = _in_folder(named.label, base_folder, rope_scaling)
    source = replace(
        contents.source,
        name=str(given),
        tokenizer_files=_adapters_tokenizer(folder, base_folder),
        revision=revision,
        adapter=folder,
        base=named.label,
    )
    if (folder / GENERATION_CONFIG).exists():
        contents = replace(contents, generation_defaults=read_generation_defaults(folder))
    return replace(contents, source=source, adapter=adapter)


def tokenizer_of(source: Source) -> Tokenizer:
    """Read the tokenizer that belongs to a model from a folder."""
    assert source.folder
    return _tokenizer(source.adapter, source.folder) if source.adapter else Tokenizer.from_folder(source.folder)


def tokenizer_named(name: Name, revision: str | None, base: Name | None) -> Tokenizer:
    """Find and read a tokenizer, without any weights. An adapter's base is looked for only if it is needed."""
    folder = _find(name, revision, base, weights=False, tokenizer=True)
    if _has_vocabulary(folder) or not (folder / ADAPTER_CONFIG).exists():
        return Tokenizer.from_folder(folder)
    options = JsonFields(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
    with _Base(str(name), options, base) as named:
        return _tokenizer(folder, named.find(weights=False, tokenizer=True))


def _tokenizer(adapter: Path, base: Path) -> Tokenizer:
    if _has_vocabulary(adapter):
        return Tokenizer.from_folder(adapter)
    if not _has_vocabulary(base) or not files_in(adapter):
        return Tokenizer.from_folder(base)
    return Tokenizer.from_files(_adapters_tokenizer(adapter, base))


def _find(name: Name, revision: str | None, base: Name | None, weights: bool, tokenizer: bool) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise MinillmError(f"give a folder, a Hub id or an object of transformers', not a {type(name).__name__}")
    if not isinstance(base, str | Path | None):
        raise MinillmError(f"`base` must be a folder or a Hub id, not a {type(base).__name__}")
    folder = find(name, revision, weights=weights, tokenizer=tokenizer, as_adapter=base is not None)
    if base is not None and not (folder / ADAPTER_CONFIG).exists():
        raise MinillmError(f"{name} is not an adapter, as it has no {ADAPTER_CONFIG}: drop `base`")
    return folder


def _listing(folder: Path) -> set[str]:
    return {each.name for each in folder.iterdir()}


def _in_folder(name: str, folder: Path, rope_scaling: RopeScaling) -> Contents:
    files = _listing(folder)
    if is_adapter(files):
        raise MinillmError(f"{name} is itself an adapter")
    refuse_other_formats(name, files)
    source = Source(name, folder, read_json(folder / CONFIG), files_in(folder))
    return Contents(
        source=source,
        config=parse_config(source.config, rope_scaling, source.config_origin),
        tensors=stored_tensors(folder, files),
        generation_defaults=read_generation_defaults(folder),
    )


def _in_memory(model: ModelInMemory, rope_scaling: RopeScaling) -> Contents:
    source = Source(model.name, None, model.config(), {})
    return Contents(
        source=source,
        config=parse_config(source.config, rope_scaling, source.config_origin),
        adapter=model.adapter(),
        tensors=model.tensors(),
        generation_defaults=model.generation_defaults(),
    )


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def _adapters_tokenizer(adapter: Path, base: Path) -> dict[str, Path]:
    """Return the adapter's tokenizer if it has one, or else the base's with any settings or template of its own."""
    own = files_in(adapter)
    if _has_vocabulary(adapter):
        return own
    inherited = files_in(base)
    if "tokenizer_config.json" in own and read_json(own["tokenizer_config.json"]).get("chat_template"):
        inherited = {name: path for name, path in inherited.items() if not name.endswith(".jinja")}  # They would win.
    return inherited | own


class _Base:
    """The base of an adapter. Inside its `with` block, an error says whose base is meant and how to give another."""

    def __init__(self, adapter: str, options: JsonFields, given: Name | None) -> None:
        self.adapter = adapter
        self.is_given = given is not None
        name = options.values.get("base_model_name_or_path") if given is None else given
        revision = options.values.get("revision") if given is None else None
        if not isinstance(name, str | Path) or not name or not f"{name}{revision}".isprintable():
            raise MinillmError(f"{adapter} is an adapter that names no base model: give one as `base`")
        if isinstance(given, str) and "@" in given and not Path(given).expanduser().exists():
            name, _, revision = given.partition("@")
        self.name = name
        self.revision = str(revision) if revision else None
        self.label = f"{name}@{revision}" if revision else str(name)

    def find(self, weights: bool, tokenizer: bool) -> Path:
        # PEFT ignores the revision of a base that lies in a folder.
        revision = None if not self.is_given and Path(self.name).is_dir() else self.revision
        return find(self.name, revision, weights=weights, tokenizer=tokenizer)

    def __enter__(self) -> "_Base":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, MinillmError) and not self.is_given:
            raise MinillmError(f"{self.adapter} is an adapter for {self.label}, but {error} (`base` gives another)")
