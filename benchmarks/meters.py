"""Time, arithmetic and memory of a piece of work."""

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
    """Seconds for each run in each round. Taking turns spreads a machine's slow spells over all of them."""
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
    """Operations a second in a large square product, on the model's device and in its type."""
    size = 2048 if model.device.type == "cpu" else 8192
    if model.device.type == "cpu" and model.dtype != torch.float32:
        size = 256  # it may be emulated
    a = torch.randn(size, size, device=model.device, dtype=model.dtype)
    return 2 * size**3 / min(interleaved({"product": lambda: a @ a}, rounds=9)["product"])


class Arithmetic:
    """Counts the operations of the matrix products and attention that the model's runner is asked for."""

    def __init__(self, model: acfg.Model) -> None:
        self.runner, self.arch, self.operations = model._runner, model._runner.network.arch, 0

    def of(self, run: Callable[[], Any]) -> Any:
        runner, arch, self.operations = self.runner, self.arch, 0
        trunk, head = runner._run, runner.head
        qkv = (arch.heads + 2 * arch.kv_heads) * arch.head_size * arch.width
        heads, feed_forward = arch.heads * arch.head_size, 3 * arch.inner * arch.width

        def counted_trunk(rows: list[Any]) -> Any:
            for part in (*rows, *(branch for parent in rows for branch in parent.branches)):
                work, size = part.work, len(part.positions)
                attending = work.skips.attending(work.start, len(arch.layers))
                for i in set(range(work.start, len(arch.layers))) - set(work.skips.layers):
                    radius = arch.layers[i].radius
                    keys = min(len(work.ids), 2 * radius + 1) if radius else len(work.ids)
                    queries = size if i < max(attending, default=0) else len(part.read)
                    self.operations += 2 * queries * feed_forward
                    if i in attending:
                        self.operations += 2 * size * qkv + 2 * queries * heads * (arch.width + 2 * keys)
            return trunk(rows)

        def counted_head(rows: torch.Tensor) -> torch.Tensor:
            self.operations += 2 * rows.numel() * arch.vocabulary
            return head(rows)

        with patch.object(runner, "_run", counted_trunk), patch.object(runner, "head", counted_head):
            return run()


def peak_memory(run: Callable[[], Any], device: torch.device) -> int:
    """The most bytes in use during `run`, above those before it. On a CPU, resident memory sampled each millisecond."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    import psutil  # a GPU's benchmark runs on the core's dependencies alone

    trim_heap()  # or memory freed earlier would be reused unseen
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
    """The ratio of the medians, and the range of the rounds' own ratios."""
    each = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{median(slow) / median(fast):.2f}x ({min(each):.2f} to {max(each):.2f})"
