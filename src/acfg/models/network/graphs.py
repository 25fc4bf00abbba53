"""Replays cached steps as CUDA graphs. They have so few rows that launching their kernels would take most of the time.

A graph is bound to its inputs' shapes and addresses. So cached steps round their shapes up, each graph keeps the batch
that it was recorded on and has later ones copied into it, and a model keeps one KV cache pool for all its calls.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.models.network.transformer import Batch

MOST_GRAPHS = 512  # further shapes run without one


class Recording(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Tensor


class CudaRecorder:
    """Its graphs never run at the same time, so they share the memory of their intermediate results."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.memory = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """What replays `run`, and where its result appears. Nothing is computed yet."""
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self.memory, self.stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.device), capture:
            output = run()
        return graph.replay, output


class Graphs:
    def __init__(self, run: Callable[[Batch], Tensor], new_recorder: Callable[[], Any]) -> None:
        self.run, self.new_recorder = run, new_recorder
        self.cache_layout: Hashable = None
        self.warm: set[Hashable] = set()
        self.recordings: dict[Hashable, Recording] = {}

    def __call__(self, batch: Batch) -> Tensor:
        cache_layout = tuple((layer.data_ptr(), layer.shape) for layer in batch.cache or ())
        if cache_layout != self.cache_layout:  # the pool grew, or was freed
            self.cache_layout, self.recordings, self.record = cache_layout, {}, self.new_recorder()
        inputs, shape = _inputs_and_shape(batch)
        if shape not in self.recordings:
            # A shape's first run compiles and tunes kernels, which cannot be recorded. Many shapes never come again.
            if shape not in self.warm or len(self.recordings) == MOST_GRAPHS:
                self.warm.add(shape)
                return self.run(batch)
            self.recordings[shape] = Recording(inputs, *self.record(partial(self.run, batch)))
        recording = self.recordings[shape]
        for kept, new in zip(recording.inputs, inputs, strict=True):
            kept.copy_(new)
        recording.replay()
        return recording.output.clone()  # the next replay overwrites it


def _inputs_and_shape(batch: Batch) -> tuple[list[Tensor], Hashable]:
    """Its tensors but for the cache, and all else that a graph depends on."""
    values: list[Any] = []
    for part in (batch, *batch.branches):
        values += [part.skips, part.ids, part.positions, part.read, part.cache_rows]
        for kernel in dict.fromkeys(part.kernels.values()):
            values += [type(kernel), *vars(kernel).values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    return tensors, tuple(value.shape if isinstance(value, Tensor) else value for value in values)
