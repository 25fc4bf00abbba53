"""Measures memory, speed and the largest batch. The speed is saved for the time estimate of `acfg eval --dry-run`."""

import json
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from acfg.evals.tasks.planning import cache_folder
from acfg.evals.tasks.task import digest
from acfg.models import Model, runner_of
from acfg.models.memory import free_bytes
from acfg.sampling.generation import stream
from acfg.sampling.scheduler import default_batch_size
from acfg.selftest.samples import Sample
from acfg.util.reading import read_json
from acfg.util.writing import write_text

PROMPT_TOKENS, ANSWER_TOKENS = 192, 64
CACHED_SEQUENCE_TOKENS = 1024
SECONDS = 4  # how long each batch size is timed, but always for at least two steps
FORMAT_VERSION = 1


def capacity(model: Model, sample: Sample) -> dict[str, Any]:
    answer = min(ANSWER_TOKENS, model.default_length, model.max_length // 2)
    prompt = list(islice(cycle(sample.ids[: sample.start].tolist()), min(PROMPT_TOKENS, model.max_length - answer)))
    batch = default_batch_size(model) if model.device.type == "cuda" else 2  # a CPU gains little from more
    single_speed, batch_speed = (_measure_steps_per_second(model, prompt, answer, size) for size in (1, batch))
    free, row_bytes = free_bytes(model.device), runner_of(model).cache_row_bytes
    largest_cached_batch = None
    if free and row_bytes:  # the scheduler gives KV caches half of the free memory, and a guided sequence has two
        largest_cached_batch = free // 2 // (2 * row_bytes * CACHED_SEQUENCE_TOKENS)
    return {
        "sequence_tokens": len(prompt) + answer,
        "tokens_a_second": single_speed,
        "batch": batch,
        "batch_tokens_a_second": batch_speed * batch,
        "network_tokens_a_second": batch_speed * batch * 2 * (len(prompt) + (model.block or answer)),
        "peak_bytes": torch.cuda.max_memory_allocated(model.device) if model.device.type == "cuda" else None,
        "free_bytes": free,
        "largest_cached_batch": largest_cached_batch,
    }


def _measure_steps_per_second(model: Model, prompt: list[int], answer: int, batch: int) -> float:
    """Time exact A-CFG at one token per denoising step. The first step is a warm-up."""
    options: dict[str, Any] = {"length": answer, "stop_at_eos": False, "batch_size": batch, "exact_cache": False}
    times = []
    # Identical sequences would share their forward passes, so sample in random order to make them differ.
    for step in stream(model, [prompt], n=batch, order="random", temperature=1, **options):
        if step.index == 0:
            times.append(time.perf_counter())
            if len(times) > 2 and times[-1] - times[0] > SECONDS:
                break
    return (len(times) - 1) / (times[-1] - times[0])


def _throughput_path(flags: dict[str, Any]) -> Path:
    return cache_folder() / "throughput" / f"{digest(flags)}.json"


def save_throughput(flags: dict[str, Any], measured: dict[str, Any]) -> None:
    """Save the measured speed under the `flags` that loaded the model."""
    with suppress(OSError, ValueError):  # if the cache folder is not writable, only the time estimate is lost
        _throughput_path(flags).parent.mkdir(parents=True, exist_ok=True)
        write_text(_throughput_path(flags), json.dumps({"format_version": FORMAT_VERSION} | measured))


def load_throughput(flags: dict[str, Any]) -> dict[str, Any] | None:
    with suppress(ValueError):
        if (saved := read_json(_throughput_path(flags), optional=True)).get("format_version") == FORMAT_VERSION:
            return saved
    return None
