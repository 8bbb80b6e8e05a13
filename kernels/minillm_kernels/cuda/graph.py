from collections.abc import Callable

import torch
from torch import Tensor

from minillm_kernels.cuda.first_use import KernelMismatchError


def capture(compute: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
    """Record a CUDA graph on the current device, and check its first replay against a plain run."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS sets up a stream at its first use, which cannot be captured
        expected = compute()
    with torch.cuda.graph(graph, stream=stream):
        result = compute()
    torch.cuda.current_stream().wait_stream(stream)
    graph.replay()
    if not torch.allclose(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True):
        raise KernelMismatchError("a CUDA graph differs from the step that it recorded; run on the CPU instead")
    return result, graph.replay
