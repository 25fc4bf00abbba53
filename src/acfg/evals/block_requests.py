"""Settings that only block diffusion models use. Tasks leave them out, so that other models' keys do not change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from acfg.evals.tasks.task import Request, Task
from acfg.evals.tasks.variants import SWEEPABLE
from acfg.settings import Settings, has_given_threshold

BLOCK_SCORING = ("block", "exact_cache")
BLOCK_SAMPLING = ("steps",)  # tasks drop `steps` when it equals `length`, but a block model has another default


def for_block_model(request: Request, sampler: Mapping[str, Any], marks_threshold: bool = True) -> Request:
    names = BLOCK_SAMPLING if request.kind == "generation" else BLOCK_SCORING
    defaults = {name: getattr(Settings, name) for name in names}
    changed = {name: sampler[name] for name, default in defaults.items() if sampler.get(name, default) is not default}
    if marks_threshold and request.kind == "generation" and has_given_threshold(sampler):
        changed["threshold_given"] = True
    return replace(request, settings=request.settings | changed)


def with_block_settings(task: Task, sampler: Mapping[str, Any], marks_threshold: bool = True) -> Task:
    # Likelihood tasks do not sweep these settings, and use the first value of a list.
    first_values = {name: value[0] for name, value in sampler.items() if name in SWEEPABLE and isinstance(value, list)}
    sampler = {**sampler, **first_values, **task.variant}
    return task.with_items(
        replace(item, requests=[for_block_model(request, sampler, marks_threshold) for request in item.requests])
        for item in task.items
    )
