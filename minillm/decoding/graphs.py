"""Decode steps as CUDA graphs: launching a step's kernels one by one takes longer than running them.

A graph replays kernels and no Python. So hooks, ours or torch's, keep a step out of graphs.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from minillm.model import Batch, Transformer
from minillm.model.batch import Inputs

GRAPH_DEVICES = {"cuda"}
RUNS_BEFORE_CAPTURE = 2  # a capture costs a few steps, which a shape that comes only once would never repay
SEGMENTS_PER_ROW = 8


class Stepper:
    """Runs the decode passes of one call. Its graphs serve every prompt of that call."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.uses_graphs = model.device.type in GRAPH_DEVICES and _is_capturable(model)
        self.n_slots = 0
        self.steps: dict[tuple[int, int, int], FixedStep] = {}

    def logits(self, batch: Batch) -> Tensor:
        if not self.uses_graphs or batch.has_hooks:
            return self.model.logits(self.model.run(batch))
        if self.n_slots != len(batch.pool.users):  # the pool has grown, and so moved
            self.n_slots, self.steps = len(batch.pool.users), {}
        n_rows = _power_of_two(len(batch.ids))
        n_segments = max(SEGMENTS_PER_ROW * n_rows, _power_of_two(len(batch.layout.segments)))
        if (shape := (n_rows, n_segments, batch.recorder.top_k)) not in self.steps:
            self.steps[shape] = FixedStep(self.model, batch, n_rows, n_segments)
        return self.steps[shape].run(batch)[: len(batch.ids)]


class FixedStep:
    """A step on buffers that never move. Rows past a batch's own see no key and store nothing."""

    def __init__(self, model: Transformer, batch: Batch, n_rows: int, n_segments: int) -> None:
        from minillm_kernels.cuda import FixedLayout  # only machines with a GPU have Triton

        self.model, self.layout = model, FixedLayout(n_rows, n_segments)
        self.inputs = Inputs(*(given.new_zeros(n_rows, *given.shape[1:]) for given in batch.inputs[model.device]))
        self.n_runs = 0
        self.replay: Callable[[], list[Tensor]] | None = None

    def run(self, batch: Batch) -> Tensor:
        self.layout.update(batch.layout)
        self.inputs.slots.fill_(-1)
        for fixed, given in zip(self.inputs, batch.inputs[self.model.device], strict=True):
            fixed[: len(given)] = given
        padded, recorder = copy.copy(batch), batch.recorder
        padded.layout, padded.inputs = self.layout, {self.model.device: self.inputs}

        def compute() -> list[Tensor]:
            recorder.top_index, recorder.top_weight = [], []
            return [self.model.logits(self.model.run(padded)), *recorder.top_index, *recorder.top_weight]

        self.n_runs += 1
        # Spans and whole rows change shape with each step. They still use these buffers, to leave the logits alike.
        if recorder.n_spans or recorder.row_heads or self.n_runs <= RUNS_BEFORE_CAPTURE:
            return compute()[0]
        self.replay = self.replay or capture(compute, self.model.device)
        logits, *top = self.replay()
        recorder.top_index, recorder.top_weight = top[: len(top) // 2], top[len(top) // 2 :]
        return logits


def capture(compute: Callable[[], list[Tensor]], device: torch.device) -> Callable[[], list[Tensor]]:
    """Record `compute`, which must be safe to repeat, and check the first replay against it."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuBLAS sets up a stream at first use, which cannot be captured
            expected = compute()[0]
        with torch.cuda.graph(graph, stream=stream):
            outputs = compute()
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    torch.testing.assert_close(replay()[0], expected, equal_nan=True, msg="a CUDA graph differs from its own step")
    return replay


def _is_capturable(model: Transformer) -> bool:
    torch_hooks: list[Any] = [_global_forward_hooks, _global_forward_pre_hooks]
    torch_hooks += [module._forward_hooks or module._forward_pre_hooks for module in model.modules()]
    one_device = len({parameter.device for parameter in model.parameters()}) == 1
    return one_device and not any(torch_hooks) and not model.config.n_experts  # experts are chosen in Python


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
