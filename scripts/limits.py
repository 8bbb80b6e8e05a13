"""What this CPU can do at best: the bytes it streams, and the multiplications that its vector units do."""

from collections.abc import Callable
from functools import cache

import torch
from numba import prange

from minillm.model import Transformer
from minillm_kernels import memory
from minillm_kernels.cpu import simd
from minillm_kernels.cpu.compiler import kernel, operand_format, signed, thread_count
from minillm_kernels.cpu.primitives import LANES
from minillm_kernels.cpu.tile import TILE_LANES, TILE_ROWS, TILE_VECTORS, multiply_tile
from scripts.measure import seconds

STREAMS, STEPS, REPEATS = 4, 128, 20_000


@kernel
def _read() -> Callable[..., None]:
    def read(start: int, n_floats: int, n_threads: int) -> None:
        length = n_floats // n_threads // STREAMS // LANES * LANES
        for thread in prange(n_threads):
            own, sums = simd.pointer(start, "float32") + signed(thread) * STREAMS * length, simd.full(0.0)
            for i in range(0, length, LANES):
                for stream in range(STREAMS):
                    sums = simd.maximum(sums, simd.load(own + (stream * length + i)))
            simd.store(own, sums)

    return read


@kernel
def _multiply(operands: str) -> Callable[..., None]:
    def multiply(start: int, n_threads: int) -> None:
        for thread in prange(n_threads):
            rows = simd.pointer(start, operands) + signed(thread) * 2**14
            lanes, sums = rows + TILE_ROWS * STEPS, rows + (TILE_ROWS + TILE_LANES) * STEPS
            for _ in range(REPEATS):
                multiply_tile(rows, STEPS, 1, TILE_ROWS, lanes, TILE_VECTORS, STEPS, sums, False, rows)

    return multiply


@cache
def bytes_per_second(n_bytes: int) -> float:
    """Reading a block of this size again and again, as decoding does with the weights."""
    block = memory.empty((n_bytes // 4,), torch.float32, "cpu").zero_()
    return n_bytes / min(seconds(lambda: _read()(block.data_ptr(), len(block), thread_count())) for _ in range(20))


@cache
def flops_per_second(dtype: torch.dtype) -> float:
    """The better of torch's large product, and of multiply-adds on data that never leaves the first cache."""
    square, block = torch.randn(2048, 2048).to(dtype), torch.zeros(thread_count(), 2**14)
    pairs = operand_format(dtype, 2)[0] == "pairs"
    tiles = _multiply("pairs" if pairs else "float32")
    in_tiles = thread_count() * REPEATS * STEPS * TILE_ROWS * TILE_LANES * 2 * (1 + pairs)
    return max(
        2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(5)),
        in_tiles / min(seconds(lambda: tiles(block.data_ptr(), thread_count())) for _ in range(10)),
    )


def prefill_seconds(model: Transformer, length: int) -> float:
    config = model.config
    weights = sum(parameter.numel() for parameter in model.layers.parameters())
    # Twice the mean number of keys that a query sees, as each takes two products.
    keys = sum(seen * (2 - seen / length) for seen in _keys_seen(model, length))
    attention = config.n_heads * config.head_size * keys
    return 2 * length * (weights + attention) / flops_per_second(model.dtype)


def step_seconds(model: Transformer, depth: int) -> float:
    read = [*model.layers.parameters(), model.unembedding]
    cached = sum(_keys_seen(model, depth)) * model.new_pool().slot_bytes // model.config.n_layers
    n_bytes = sum(parameter.nbytes for parameter in read) + cached
    return n_bytes / bytes_per_second(n_bytes)


def _keys_seen(model: Transformer, length: int) -> list[int]:
    """How many keys the last of these tokens sees in each layer."""
    return [min(window or length, length) for window in model.config.windows]
