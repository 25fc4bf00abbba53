"""Measures the time, floating-point operations and memory of a function call."""

import time
from collections.abc import Callable
from statistics import median
from threading import Event, Thread
from typing import Any
from unittest.mock import patch

import torch

import acfg
from acfg.models.memory import trim_heap


def interleaved(runs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Time each run in each round, in seconds. The runs alternate, so a slow period affects all of them equally."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return seconds


def matmul_peak(model: acfg.Model) -> float:
    """The FLOP/s of a large square matrix product, on the model's device and in its dtype."""
    size = 2048 if model.device.type == "cpu" else 8192
    if model.device.type == "cpu" and model.dtype != torch.float32:
        size = 256  # half precision may be emulated, which is slow
    a = torch.randn(size, size, device=model.device, dtype=model.dtype)
    return 2 * size**3 / min(interleaved({"product": lambda: a @ a}, rounds=9)["product"])


class FlopCounter:
    """Counts the floating-point operations of the matrix products and attention in the model's runner."""

    def __init__(self, model: acfg.Model) -> None:
        self.runner, self.arch, self.operations = model.runner, model.runner.network.arch, 0

    def count(self, run: Callable[[], Any]) -> Any:
        runner, arch, self.operations = self.runner, self.arch, 0
        trunk, head = runner._run, runner.head
        qkv = (arch.heads + 2 * arch.kv_heads) * arch.head_size * arch.width
        heads, feed_forward = arch.heads * arch.head_size, 3 * arch.inner * arch.width

        def counted_trunk(passes: list[Any], branches: dict[Any, list[Any]]) -> Any:
            for work in (*passes, *(branch for parent in passes for branch in branches.get(parent, ()))):
                size = len(work.computed)
                attending = work.skips.attending(work.start, len(arch.layers))
                for i in set(range(work.start, len(arch.layers))) - set(work.skips.layers):
                    radius = arch.layers[i].radius
                    keys = min(len(work.ids), 2 * radius + 1) if radius else len(work.ids)
                    queries = size if i < max(attending, default=0) else len(work.read)
                    self.operations += 2 * queries * feed_forward
                    if i in attending:
                        self.operations += 2 * size * qkv + 2 * queries * heads * (arch.width + 2 * keys)
            return trunk(passes, branches)

        def counted_head(rows: torch.Tensor) -> torch.Tensor:
            self.operations += 2 * rows.numel() * arch.vocabulary
            return head(rows)

        with patch.object(runner, "_run", counted_trunk), patch.object(runner, "head", counted_head):
            return run()


def peak_memory(run: Callable[[], Any], device: torch.device) -> int:
    """The peak extra memory during `run`, in bytes. On a CPU, resident memory is sampled every millisecond."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    import psutil  # imported here, because the GPU benchmark must run without optional packages

    trim_heap()  # otherwise `run` could reuse memory that was freed earlier, which would not be counted
    process = psutil.Process()
    before = process.memory_info().rss
    return sampled_peak(run, lambda: process.memory_info().rss, every=0.001) - before


def sampled_peak(run: Callable[[], Any], read: Callable[[], int], every: float) -> int:
    samples, done = [read()], Event()

    def sample() -> None:
        while not done.wait(every):
            samples.append(read())

    (sampler := Thread(target=sample)).start()
    try:
        run()
    finally:
        done.set()
        sampler.join()
    return max(samples)


def ratio(slow: list[float], fast: list[float]) -> str:
    """Format the ratio of the medians, and the range of the per-round ratios."""
    each = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{median(slow) / median(fast):.2f}x ({min(each):.2f} to {max(each):.2f})"
