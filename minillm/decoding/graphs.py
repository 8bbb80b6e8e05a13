"""Decode steps as graphs, recorded once and replayed: the Python between a step's kernels is a large part of its time.

A graph replays no Python. So hooks, ours or torch's, and patched modules keep a step out of graphs.
"""

import copy
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.model import Transformer
from minillm.model.batch import Batch
from minillm.model.finite import is_finite
from minillm.model.forward_pass import ForwardPass
from minillm.model.recorder import Keep, Recorder
from minillm.model.state import ModelState, StateCheck
from minillm_kernels.devices import GPU

# The rows that a step of n rows takes in a graph, or 0 for no graph. Spare rows are free on a GPU, and make shapes
# recur. On a CPU they are not, and beside very many rows the Python no longer counts.
GRAPH_ROWS: dict[str, Callable[[int], int]] = {GPU: lambda n: _power_of_two(n), "cpu": lambda n: n if n <= 64 else 0}
RUNS_BEFORE_CAPTURE = 2  # a capture costs a few steps, which a shape that comes only once would never repay
SEGMENTS_PER_ROW = 8


class Shape(NamedTuple):
    """Steps of one shape can share a graph."""

    n_rows: int
    n_segments: int
    top_k: int
    wants_contributions: bool


class Graphs:
    """The graphs of one call, which serve all its prompts."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.check_state = StateCheck(model)
        self._n_runs: Counter[Shape] = Counter()
        self._by_shape: dict[Shape, Graph] = {}
        self._recorded_on: tuple[object, object, int] = None, None, 0
        self._is_possible = False

    def logits(self, forward_pass: ForwardPass, state: ModelState) -> Tensor:
        """Run a decode step, as a graph if one exists or is worth recording."""
        self._forget_if_moved(forward_pass.batch, state)
        n_rows = GRAPH_ROWS.get(self.model.device.type, lambda n: 0)(len(forward_pass.batch))
        n_segments = max(SEGMENTS_PER_ROW * n_rows, _power_of_two(len(forward_pass.batch.layout.segments)))
        shape = Shape(n_rows, n_segments, forward_pass.recorder.top_k, forward_pass.recorder.wants_contributions)
        self._n_runs[shape] += 1
        runs_python = forward_pass.has_hooks or state.custom_code
        if n_rows and self._is_possible and not runs_python and self._n_runs[shape] > RUNS_BEFORE_CAPTURE:
            if shape not in self._by_shape:
                self._by_shape[shape] = Graph(self.model, forward_pass, shape)
            if (logits := self._by_shape[shape].run(forward_pass)) is not None:
                return logits
        return self.model.logits(self.model.run(forward_pass))

    def _forget_if_moved(self, batch: Batch, state: ModelState) -> None:
        """A graph holds the addresses of the weights and of the pool, and the threads of its process."""
        weights, pool_memory, process = self._recorded_on
        if weights is not state.weights_version or pool_memory is not batch.pool.layers or process != os.getpid():
            self._recorded_on = state.weights_version, batch.pool.layers, os.getpid()
            self._by_shape = {}
            on_one_device = len({weight.device for weight in self.model.parameters()}) == 1
            self._is_possible = on_one_device and not self.model.config.n_experts  # Python picks the experts.


class Graph:
    """A step on buffers that never move. Rows past a batch's own see no key and store nothing."""

    def __init__(self, model: Transformer, forward_pass: ForwardPass, shape: Shape) -> None:
        self.device = model.device
        self.layout = kernels.FixedLayout(shape.n_rows, shape.n_segments)
        given = forward_pass.batch.inputs[self.device]
        self.inputs = given.map(lambda x: x.new_zeros(shape.n_rows, *x.shape[1:]))
        self._load(forward_pass.batch)

        # This recorder only holds on to the graph's tensors. Each step's own recorder reads them after the replay.
        padded = copy.copy(forward_pass)
        padded.batch = replace(
            forward_pass.batch, feeds=[], rows=[], inputs={self.device: self.inputs}, layout=self.layout
        )
        self.held = padded.recorder = Recorder(padded.batch, Keep(forward_pass.recorder.sites, True, shape.top_k))
        layers = range(model.config.n_layers)
        self.captured = kernels.capture(
            lambda: model.logits_unchecked(model.run_unchecked(padded, None, layers)), self.device
        )
        self._has_just_run = True

    def run(self, forward_pass: ForwardPass) -> Tensor | None:
        """Return None if the step must run plainly: the device has no graphs, or an error has to find its layer."""
        if not self.captured:
            return None
        if not self._has_just_run:
            with torch.inference_mode():  # The buffers may have been made in that mode.
                self._load(forward_pass.batch)
                self.captured.replay()
        self._has_just_run = False

        own_rows = slice(len(forward_pass.batch))
        if not is_finite(logits := self.captured.result[own_rows]):
            return None
        recorder = forward_pass.recorder
        recorder.activations = {place: x[own_rows] for place, x in self.held.activations.items()}
        for layer, attention in self.held.attention.items() if recorder.reads_attention else ():
            recorder.see_attention(layer, attention.first_rows(forward_pass.batch.layout))
        return logits

    def _load(self, batch: Batch) -> None:
        self.layout.update(batch.layout)
        self.inputs.slots.fill_(-1)
        for fixed, given in zip(self.inputs.tensors, batch.inputs[self.device].tensors, strict=True):
            fixed[: len(given)] = given


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
