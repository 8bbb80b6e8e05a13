"""Modules that hold weights. They start empty, for a checkpoint to fill."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import minillm_kernels as kernels
from minillm.model.config import Config


class Weight(nn.Parameter):
    """A parameter that also counts the changes made through `.data`, so that a cache can tell that it is stale.

    torch hides those changes from a tensor's version counter, yet `weight.data += delta` is how many people edit.
    """

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        plain_data: Any = Tensor.data
        plain_data.__set__(self, value)
        torch.autograd.graph.increment_version(self)


def _empty(*shape: int) -> Weight:
    return Weight(torch.empty(shape, dtype=torch.float32, device=torch.get_default_device()), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, n_in: int, n_out: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _empty(n_out, n_in)
        self.bias = _empty(n_out) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class Norm(nn.Module):
    """RMSNorm, or LayerNorm in the families that have it.

    A `rounded` result has the weights' dtype, ready for a matrix product. Otherwise it stays float32.
    """

    def __init__(self, config: Config, size: int, rounded: bool = True) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.offset = float(config.norm == "rms_plus_one")
        self.rounded = rounded
        self.weight = _empty(size)
        self.bias = _empty(size) if config.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, self.bias, self.eps, self.offset, self.rounded)

    @property
    def gain(self) -> Tensor:
        """What the normalised vector is multiplied by, in float32."""
        return self.weight.float() + self.offset


class Embedding(nn.Module):
    def __init__(self, count: int, width: int, scaled: bool = False) -> None:
        super().__init__()
        self.scaled = scaled
        self.weight = _empty(count, width)

    def forward(self, indices: Tensor) -> Tensor:
        rows = self.weight[indices].float()
        return rows * self.scale if self.scaled else rows

    @property
    def scale(self) -> float:
        """What a row of the table is multiplied by. It is not folded in, since a tied unembedding goes without it."""
        return _rounded_root(self.weight.shape[1], self.weight.dtype) if self.scaled else 1.0


@cache
def _rounded_root(width: int, dtype: torch.dtype) -> float:
    """Gemma rounds its scale to the weights' dtype: in bfloat16, a width of 1,152 gives 34 and not 33.94."""
    return float(torch.tensor(width**0.5, dtype=dtype, device="cpu"))
