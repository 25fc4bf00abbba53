"""Replays cached steps as CUDA graphs. These steps have so few rows that kernel launches would take most of the time.

A graph needs fixed input shapes and addresses. So cached steps round their shapes up, new inputs are copied into the
tensors that the graph was recorded with, and a model uses one KV cache pool for all its calls.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.models.network.transformer import Batch

MAX_GRAPHS = 512  # any further shapes run without a graph


class Recording(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Tensor


class CudaRecorder:
    """Records CUDA graphs. They never run at the same time, so they share the memory for intermediate results."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.memory = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record `run` without running it. Return a function that replays it, and the tensor that gets the result."""
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self.memory, self.stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.device), capture:
            output = run()
        return graph.replay, output


class Graphs:
    def __init__(self, run: Callable[[Batch], Tensor], new_recorder: Callable[[], Any]) -> None:
        self.run, self.new_recorder = run, new_recorder
        self.cache_layout: Hashable = None
        self.seen_shapes: set[Hashable] = set()
        self.recordings: dict[Hashable, Recording] = {}

    def __call__(self, batch: Batch) -> Tensor:
        cache_layout = tuple((layer.data_ptr(), layer.shape) for layer in batch.cache or ())
        if cache_layout != self.cache_layout:  # the pool grew, or was freed
            self.cache_layout, self.recordings, self.record = cache_layout, {}, self.new_recorder()
        inputs, shape = _inputs_and_shape(batch)
        if shape not in self.recordings:
            # A shape's first run compiles and tunes kernels, which cannot be recorded. Also, many shapes never repeat.
            if shape not in self.seen_shapes or len(self.recordings) == MAX_GRAPHS:
                self.seen_shapes.add(shape)
                return self.run(batch)
            self.recordings[shape] = Recording(inputs, *self.record(partial(self.run, batch)))
        recording = self.recordings[shape]
        for recorded, new in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(new)
        recording.replay()
        return recording.output.clone()  # the next replay overwrites it


def _inputs_and_shape(batch: Batch) -> tuple[list[Tensor], Hashable]:
    """Return the batch's tensors (except the KV cache), and a key for everything else that a graph depends on."""
    values: list[Any] = []
    for part in (batch, *batch.branches):
        values += [part.skips, part.ids, part.positions, part.read, part.cache_rows]
        for kernel in dict.fromkeys(part.kernels.values()):
            values += [type(kernel), *vars(kernel).values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    return tensors, tuple(value.shape if isinstance(value, Tensor) else value for value in values)
