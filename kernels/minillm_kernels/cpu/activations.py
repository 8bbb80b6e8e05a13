import math

from minillm_kernels.cpu import simd
from minillm_kernels.cpu.compiler import routine
from minillm_kernels.cpu.primitives import Vector

NONE, SILU, GELU_TANH, GELU, RELU = range(5)
CODES = {"silu": SILU, "gelu_tanh": GELU_TANH, "gelu": GELU, "relu": RELU}
LOG2_E = math.log2(math.e)


@routine
def activate(code: int, x: Vector) -> Vector:
    """Apply the activation that has this code to each lane."""
    if code == SILU:
        return x * _sigmoid(x)
    if code == GELU_TANH:
        return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    if code == GELU:
        return x * _normal_cdf(x)
    return simd.maximum(0.0, x)


@routine
def _sigmoid(x: Vector) -> Vector:
    return 1.0 / (simd.exp2(simd.maximum(-80.0, x) * -LOG2_E) + 1.0)


@routine
def _normal_cdf(x: Vector) -> Vector:
    """Abramowitz and Stegun 26.2.17, within 7.5e-8."""
    t = 1.0 / (simd.maximum(x, 0.0 - x) * 0.2316419 + 1.0)
    series = t * (t * (t * (t * (t * 1.330274429 - 1.821255978) + 1.781477937) - 0.356563782) + 0.319381530)
    tail = simd.exp2(x * x * (-LOG2_E / 2)) * series / math.sqrt(2 * math.pi)
    return simd.where(x > 0.0, 1.0 - tail, tail)


@routine
def soft_cap(x: Vector, cap: float) -> Vector:
    """Return cap · tanh(x / cap)."""
    y = x * (1 / cap)
    square = y * y
    # Near 0 the sigmoid's form loses its digits to the subtraction, and a short Taylor series is exact in float32.
    series = square * (square * (square * (square * (62 / 2835) - 17 / 315) + 2 / 15) - 1 / 3) + 1.0
    return simd.where(square > 0.09, (_sigmoid(y * 2.0) * 2.0 - 1.0) * cap, x * series)
