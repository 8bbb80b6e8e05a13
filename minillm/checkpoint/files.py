"""Which files hold the weights, and reading tensors out of them."""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from minillm.checkpoint.settings import JsonFields, read_json
from minillm.errors import MinillmError
from minillm.text.files import reading
from minillm_kernels import memory

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_QUANTISED = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|weight\.absmax|SCB|scales)$")
_CHUNK_BYTES = 2 << 20


def refuse_other_formats(name: str, files: Collection[str]) -> None:
    """Raise if these files are of a format that minillm does not load, and say which format it is."""
    if WEIGHTS in files or INDEX in files:
        return  # The tensors then tell. A quantiser's settings may be left over beside float weights.
    if {"hf_quant_config.json", "quantize_config.json", "quant_config.json"} & set(files):
        raise MinillmError(f"{name} is quantised; use the unquantised model")
    suffixes = {Path(file).suffix for file in files}
    if "adapter_config.json" in files:
        raise MinillmError(f"{name} holds only an adapter: merge it into its base model and save that")
    if ".gguf" in suffixes:
        raise MinillmError(f"{name} holds only GGUF weights: use the original safetensors checkpoint")
    if suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
        raise MinillmError(
            f"{name} holds only pickled (.bin or .pt) weights, which can run code when opened: "
            "use a safetensors copy, or save one with transformers"
        )


def weight_files(folder: Path, files: Collection[str]) -> dict[str, set[str] | None]:
    """Each file to read, with the tensors that the index places in it. Other safetensors files are never touched."""
    if WEIGHTS in files:
        return {WEIGHTS: None}
    if INDEX not in files:
        raise MinillmError(f"{folder} has no weights: {WEIGHTS} is missing, and so is {INDEX}")
    index = JsonFields(read_json(folder / INDEX), str(folder / INDEX))
    shards: dict[str, set[str]] = {}
    for tensor, shard in index.section("weight_map").items():
        # By name alone, since the Hub's cache links every file to another folder. Windows paths split at both slashes.
        path = PureWindowsPath(str(shard))
        if path.anchor or ".." in path.parts or path.suffix != ".safetensors" or not str(shard).isprintable():
            raise index.error(f"the shard {shard!r} is not a safetensors file inside the folder")
        if _QUANTISED.search(tensor):  # Unlike the shards' headers, the index tells before a long download.
            raise index.error(f"this checkpoint is quantised (it has {tensor!r}); use the unquantised model")
        shards.setdefault(shard, set()).add(tensor)
    if not shards:
        raise index.error("weight_map names no tensors")
    return dict(shards)


class Stored(NamedTuple):
    """A tensor in a file. It is read, not mapped: mapped pages would count as a second copy of the weights."""

    path: Path
    offset: int
    code: str  # safetensors' name for the dtype
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype | None:
        """None for whatever is not a plain float."""
        return _DTYPES.get(self.code)

    def read_into(self, target: Tensor) -> None:
        if target.is_cpu and target.is_contiguous() and target.dtype == self.dtype:
            self._read(target, 0)
            return
        start = 0
        for rows in self._chunks():
            target[start : start + len(rows)].copy_(rows)
            start += len(rows)

    def equals(self, other: "Stored") -> bool:
        alike = (self.code, self.shape) == (other.code, other.shape)
        return alike and all(map(torch.equal, self._chunks(), other._chunks()))

    def _chunks(self) -> Iterator[Tensor]:
        """Runs of whole rows, in one buffer that is used again."""
        n_rows, *row = self.shape
        row_bytes = math.prod(row) * _DTYPES[self.code].itemsize
        step = min(max(_CHUNK_BYTES // row_bytes, 1), n_rows)
        buffer = memory.empty((step, *row), _DTYPES[self.code], "cpu")  # unlike malloc's, it goes back to the system
        for start in range(0, n_rows, step):
            yield self._read(buffer[: n_rows - start], start * row_bytes)

    def _read(self, target: Tensor, start: int) -> Tensor:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(target.view(torch.uint8).numpy().data) != target.nbytes:
                raise MinillmError(f"{self.path} was cut short while it was being read")
        return target


def stored_tensors(folder: Path, files: Collection[str]) -> dict[str, Stored]:
    """Every tensor of a checkpoint by name, from the headers alone. A stack of experts counts as its matrices."""
    tensors: dict[str, Stored] = {}
    for shard, listed in weight_files(folder, files).items():
        found = _read_header(folder / shard)
        if listed is not None and (absent := sorted(listed - set(found))):
            raise MinillmError(f"{folder / shard} is missing the tensor {absent[0]!r}, which {INDEX} places in it")
        if twice := sorted(set(found) & set(tensors)):
            raise MinillmError(f"{folder / shard} repeats the tensor {twice[0]!r} of another shard")
        tensors |= found
    return dict(part for name, tensor in tensors.items() for part in _unstack(name, tensor))


def _read_header(path: Path) -> dict[str, Stored]:
    # The library checks the header against itself and the file's length, but does not tell the offsets.
    with reading(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def _unstack(name: str, tensor: Stored) -> list[tuple[str, Stored]]:
    if len(tensor.shape) != 3 or ".experts." not in name or tensor.dtype is None or 0 in tensor.shape:
        return [(name, tensor)]
    count, rows, columns = tensor.shape
    step = rows * columns * tensor.dtype.itemsize
    return [
        (f"{name}.{expert}.weight", tensor._replace(offset=tensor.offset + expert * step, shape=(rows, columns)))
        for expert in range(count)
    ]
