"""Reading transformers' models and tokenizers, and PEFT's models, while they are in memory.

They are only looked at: nothing is run, moved or kept. Neither library is imported, so classes are known by name.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from minillm.checkpoint.adapters import check_options
from minillm.checkpoint.files import Held, Readable, unstacked
from minillm.checkpoint.keys import GENERATION_KEYS
from minillm.checkpoint.merging import Adapter, Lora
from minillm.checkpoint.settings import JsonFields
from minillm.errors import MinillmError
from minillm.text.files import files_in, one_line

# What PEFT, torch.compile and activation checkpointing put into the names of the tensors that they wrap.
_WRAPPERS = re.compile(r"\b(base_layer|original_module|_orig_mod|_checkpoint_wrapped_module)\.")
_OF_ADAPTERS = re.compile(r"\.(lora_\w+|modules_to_save)\.")


def is_a(value: object, class_name: str) -> bool:
    """True if the value's class, or a base of it, has this name."""
    return any(each.__name__ == class_name for each in type(value).__mro__)


class ModelInMemory:
    """A transformers model, bare or inside wrappers such as PeftModel, DistributedDataParallel and torch.compile's."""

    def __init__(self, given: nn.Module) -> None:
        self._outer_modules = list(_down_to_the_models(given))
        models = [module for module in self._outer_modules if is_a(module, "PreTrainedModel")]
        if len(models) != 1:
            raise MinillmError(f"this {type(given).__name__} holds {len(models)} transformers models: give one")
        self._model: Any = models[0]
        self.name = f"{self._model.name_or_path or type(self._model).__name__} (in memory)"

    def config(self) -> dict[str, Any]:
        """Return what `save_pretrained` would write into config.json."""
        values: dict[str, Any] = json.loads(self._model.config.to_json_string())
        return values

    def generation_defaults(self) -> dict[str, Any]:
        """Return the generation config as it is now. A model without an unembedding has only its config."""
        if generation_config := getattr(self._model, "generation_config", None):
            values: dict[str, Any] = json.loads(generation_config.to_json_string())
            return values
        return {key: value for key, value in self.config().items() if key in GENERATION_KEYS and value is not None}

    def tensors(self) -> dict[str, Readable]:
        """Return the tensors by their own names, without those of an adapter."""
        own = {key: value for key, value in self._model.state_dict().items() if not _OF_ADAPTERS.search(key)}
        return unstacked({_WRAPPERS.sub("", key): self._held(key, value) for key, value in own.items()})

    def adapter(self) -> Adapter | None:
        """Return what PEFT's layers would add in a forward pass now: the active adapters, at their present scales."""
        configs = [each for module in self._outer_modules for each in getattr(module, "peft_config", {}).values()]
        for config in configs:
            values = config.to_dict() | {"peft_type": config.peft_type.value}
            check_options(JsonFields(values, f"the adapter of {self.name}"))

        adapter = Adapter(f"the adapter of {self.name}")
        for wrapped_path, module in self._model.named_modules():
            path = _WRAPPERS.sub("", f"{wrapped_path}.")
            if is_a(module, "LoraLayer") and (loras := self._loras(path, module)):
                adapter.updates[f"{path}weight"] = loras
            elif is_a(module, "ModulesToSaveWrapper"):
                adapter.copies.update(self._copies(path, module))
        return adapter if adapter.updates or adapter.copies else None

    def _loras(self, path: str, layer: Any) -> list[Lora]:
        if layer.merged and layer.disable_adapters:
            raise MinillmError(f"the adapter of {self.name} is disabled but still merged: call unmerge_adapter first")
        if layer.merged or layer.disable_adapters:
            return []
        loras = []
        for name in layer.active_adapters:
            if is_embedding := name in layer.lora_embedding_A:
                a, b, bias = layer.lora_embedding_A[name], layer.lora_embedding_B[name], None
            elif name in layer.lora_A:
                a, b, bias = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_B[name].bias
            else:
                continue
            lora = Lora(self._held(path, a), self._held(path, b), layer.scaling[name], is_embedding)
            if bias is not None:
                lora = lora._replace(bias=self._held(path, bias))
            if layer.use_dora.get(name):
                lora = lora._replace(magnitude=self._held(path, layer.lora_magnitude_vector[name].weight))
            loras.append(lora)
        return loras

    def _copies(self, path: str, wrapper: Any) -> Mapping[str, Readable]:
        active = wrapper.active_adapters
        if wrapper.disable_adapters or not active or any(name not in wrapper.modules_to_save for name in active):
            return {}
        tensors = wrapper.modules_to_save[active[0]].state_dict(prefix=path)
        return {key: self._held(key, value) for key, value in tensors.items()}

    def _held(self, key: str, value: object) -> Held:
        if is_a(value, "DTensor"):
            raise MinillmError(f"{self.name} is sharded across processes ({key!r} is a DTensor): gather it first")
        # A quantiser's tensor may claim a float dtype while it wraps others, which torch then has it list.
        if not isinstance(value, Tensor) or hasattr(value, "__tensor_flatten__"):
            raise MinillmError(
                f"{self.name} is quantised ({key!r} is a {type(value).__name__}); use the unquantised model"
            )
        if value.is_meta:
            raise MinillmError(
                f"{self.name} has no values for {key!r}, which is on the meta device: load it without offloading"
            )
        return Held(value.detach())


def _down_to_the_models(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not is_a(module, "PreTrainedModel"):
        for child in module.children():
            yield from _down_to_the_models(child)


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Return the files that a transformers tokenizer would save, with any tokens and templates that it was given."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            tokenizer.save_pretrained(scratch)
        except Exception as error:
            raise MinillmError(f"this {type(tokenizer).__name__} cannot be read: {one_line(error)}") from error
        return {name: path.read_bytes() for name, path in files_in(Path(scratch)).items()}
