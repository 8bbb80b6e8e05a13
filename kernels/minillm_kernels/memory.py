"""Memory for the tensors that kernels stream through: weights and caches."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch
from torch import Tensor

LARGE = 1 << 18


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """As `torch.empty`, but on huge pages where Linux offers them: they fill and stream faster."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or n_bytes < LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape).detach()


def available(device: torch.device | str) -> int:
    """How many more bytes the device can hold."""
    if torch.device(device).type != "cuda":
        return psutil.virtual_memory().available
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_torch
