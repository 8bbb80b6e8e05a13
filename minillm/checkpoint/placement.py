"""Which device holds each part of a model."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch

from minillm.errors import MinillmError
from minillm_kernels import memory

T = TypeVar("T")

_COMFORTABLE_PERCENT = 85  # the rest is for the cache and the activations


def place(sizes: Sequence[int], allowed: Sequence[torch.device], what: str) -> list[torch.device]:
    """A device for each part, given their sizes in bytes. `what` names the model if it is refused."""
    free = {each: memory.available(each) for each in allowed}
    if (devices := plan(sizes, free)) is None:
        room = ", ".join(f"{each} has {size / 1e9:,.3g} GB" for each, size in free.items())
        raise MinillmError(f"{what} needs {sum(sizes) / 1e9:,.3g} GB for its weights, but {room} free")
    return devices


def candidates(device: str | torch.device) -> list[torch.device]:
    """The devices that a user's choice allows."""
    n_gpus = torch.cuda.device_count()
    if device == "auto":
        return [torch.device("cuda", index) for index in range(n_gpus)] or [torch.device("cpu")]
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise MinillmError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N") from None
    if chosen.type == "cpu":
        return [torch.device("cpu")]
    if chosen.type == "cuda" and (chosen.index or 0) < n_gpus:
        return [torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen]
    if chosen.type == "mps" and torch.backends.mps.is_available():
        return [chosen]
    raise MinillmError(f"the device {chosen} is not available; torch sees the CPU and {n_gpus} CUDA devices")


def plan(sizes: Sequence[int], free: Mapping[T, int]) -> list[T] | None:
    """Lay the parts, in order, on the fewest devices that leave room to run. None if they cannot fit at all.

    The devices fill to the same share, since each also holds the cache of its own layers.
    """
    roomiest = sorted(free, key=lambda device: -free[device])
    for count in range(1, len(roomiest) + 1):
        fullest = 100 if count == len(roomiest) else _COMFORTABLE_PERCENT
        for percent in range(1, fullest + 1):
            devices: list[T] = []
            for device in roomiest[:count]:
                room = free[device] * percent // 100
                while len(devices) < len(sizes) and (room := room - sizes[len(devices)]) >= 0:
                    devices.append(device)
            if len(devices) == len(sizes):
                return devices
    return None
