"""Which files hold the weights, and reading tensors out of them."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from minillm.checkpoint.settings import JsonFields, read_json
from minillm.errors import MinillmError
from minillm.text.files import reading
from minillm_kernels import memory

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_QUANTISED = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|weight\.absmax|SCB|scales)$")
_CHUNK_BYTES = 2 << 20


def is_adapter(files: Collection[str]) -> bool:
    """True if these files are those of an adapter, and not of a whole model."""
    return ADAPTER_CONFIG in files and WEIGHTS not in files and INDEX not in files


def refuse_other_adapters(name: str, files: Collection[str]) -> None:
    """Raise unless an adapter's tensors are in the one format that minillm loads."""
    if ADAPTER_WEIGHTS not in files and "adapter_model.bin" in files:
        raise MinillmError(
            f"{name} holds only a pickled adapter (adapter_model.bin), which can run code when opened: "
            "save it again with PEFT, or load the PeftModel in Python"
        )
    if ADAPTER_WEIGHTS not in files:
        raise MinillmError(f"{name} is an adapter without its weights: {ADAPTER_WEIGHTS} is missing")


def refuse_other_formats(name: str, files: Collection[str]) -> None:
    """Raise if these files are of a format that minillm does not load, and say which format it is."""
    if WEIGHTS in files or INDEX in files:
        return  # The tensors then tell. A quantiser's settings may be left over beside float weights.
    if {"hf_quant_config.json", "quantize_config.json", "quant_config.json"} & set(files):
        raise MinillmError(f"{name} is quantised; use the unquantised model")
    suffixes = {Path(file).suffix for file in files}
    if ADAPTER_WEIGHTS in files:
        raise MinillmError(f"{name} is an adapter without its settings: {ADAPTER_CONFIG} is missing")
    if ".gguf" in suffixes:
        raise MinillmError(f"{name} holds only GGUF weights: use the original safetensors checkpoint")
    if suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
        raise MinillmError(
            f"{name} holds only pickled (.bin or .pt) weights, which can run code when opened: "
            "use a safetensors copy, or open it with transformers and give that model to minillm.load"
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


class Readable(Protocol):
    """A tensor that has not been read yet, wherever it lies."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype | None:
        """None for whatever is not a plain float."""

    @property
    def code(self) -> str:
        """The name of its dtype, for messages."""

    def read_into(self, target: Tensor) -> None: ...


def read_whole(tensor: Readable, dtype: torch.dtype) -> Tensor:
    """Return a copy of the tensor on the CPU."""
    values = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    tensor.read_into(values)
    return values


def are_equal(first: Readable, second: Readable) -> bool:
    """True if two tensors have the same values. Large ones are compared without a copy where that is possible."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    if isinstance(first, Stored) and isinstance(second, Stored) and first.code == second.code:
        return all(map(torch.equal, first.chunks(), second.chunks()))
    if isinstance(first, Held) and isinstance(second, Held):
        return torch.equal(first.tensor, second.tensor.to(first.tensor.device))
    return torch.equal(read_whole(first, torch.float32), read_whole(second, torch.float32))


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor in memory, which is only ever copied from."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype | None:
        return self.tensor.dtype if self.tensor.dtype in _DTYPES.values() else None

    @property
    def code(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    def read_into(self, target: Tensor) -> None:
        target.copy_(self.tensor)

    def matrix(self, index: int) -> "Held":
        """One of a stack of matrices."""
        return Held(self.tensor[index])


class Stored(NamedTuple):
    """A tensor in a file. It is read, not mapped: mapped pages would count as a second copy of the weights."""

    path: Path
    offset: int
    code: str  # safetensors' name for the dtype
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.code)

    def read_into(self, target: Tensor) -> None:
        if target.is_cpu and target.is_contiguous() and target.dtype == self.dtype:
            self._read(target, 0)
            return
        start = 0
        for rows in self.chunks():
            target[start : start + len(rows)].copy_(rows)
            start += len(rows)

    def matrix(self, index: int) -> "Stored":
        """One of a stack of matrices."""
        n_bytes = math.prod(self.shape[1:]) * _DTYPES[self.code].itemsize
        return self._replace(offset=self.offset + index * n_bytes, shape=self.shape[1:])

    def chunks(self) -> Iterator[Tensor]:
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


def place_on_disk(tensor: Readable) -> tuple[Path, int]:
    """A key that sorts tensors into the order in which a disk reads them fastest."""
    return (tensor.path, tensor.offset) if isinstance(tensor, Stored) else (Path(), 0)


def stored_tensors(folder: Path, files: Collection[str]) -> dict[str, Readable]:
    """Every tensor of a checkpoint by name, from the headers alone. A stack of experts counts as its matrices."""
    tensors: dict[str, Stored] = {}
    for shard, listed in weight_files(folder, files).items():
        found = read_header(folder / shard)
        if listed is not None and (absent := sorted(listed - set(found))):
            raise MinillmError(f"{folder / shard} is missing the tensor {absent[0]!r}, which {INDEX} places in it")
        if twice := sorted(set(found) & set(tensors)):
            raise MinillmError(f"{folder / shard} repeats the tensor {twice[0]!r} of another shard")
        tensors |= found
    return unstacked(tensors)


def read_header(path: Path) -> dict[str, Stored]:
    """Every tensor of one safetensors file by name."""
    # The library checks the header against itself and the file's length, but does not tell the offsets.
    with reading(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def unstacked(tensors: Mapping[str, Stored | Held]) -> dict[str, Readable]:
    """Return the tensors with each stack of experts as its numbered matrices."""
    matrices: dict[str, Readable] = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 3 and ".experts." in name and tensor.dtype and 0 not in tensor.shape:
            matrices |= {f"{name}.{expert}.weight": tensor.matrix(expert) for expert in range(tensor.shape[0])}
        else:
            matrices[name] = tensor
    return matrices
