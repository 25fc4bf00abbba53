"""Expands an evaluation's sampler settings into variants. Any setting may be a list, or differ by guidance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from acfg.errors import SettingError
from acfg.evals.tasks.task import Request, Task
from acfg.settings import (
    CACHES_SUPPORTING,
    PARALLEL_RULES,
    PLAIN_KEYWORDS,
    SamplerKeywords,
    Settings,
    check_grid_size,
    repeats_preset_threshold,
)
from acfg.util.checks import as_list

# The settings that may be lists, in the order that labels show them. The order of the first four must not change.
SWEEPABLE = tuple(dict.fromkeys(("steps", "cache", "speed", "sampler", *(n for n in PLAIN_KEYWORDS if n != "stop"))))


@dataclass(frozen=True)
class Variant:
    """One combination of the swept sampler settings."""

    label: dict[str, Any]  # the settings that distinguish it from other variants
    sampler: dict[str, Any]  # all its settings
    guidance: str | None  # the guidance that it is for. None means every guidance without settings of its own


def variants(shared: Mapping[str, Any], per_guidance: Mapping[str, Mapping[str, Any]]) -> Iterator[Variant]:
    for guidance, overrides in [(None, {}), *per_guidance.items()]:
        given = {**shared, **overrides}
        lists = {name: given[name] for name in SWEEPABLE if isinstance(given.get(name), list)}
        check_grid_size(prod(map(len, lists.values())))
        for values in product(*lists.values()):
            sampler = given | dict(zip(lists, values, strict=True))
            # Drop a cache's option for the swept caches that do not take it.
            for name, caches in CACHES_SUPPORTING.items():
                if "cache" in lists and sampler["cache"] not in caches and set(caches) & set(lists["cache"]):
                    sampler.pop(name, None)
            Settings.of(sampler)
            named = [name for name in (*SWEEPABLE, "stop") if name in sampler and (name in lists or name in overrides)]
            yield Variant({name: sampler[name] for name in named}, sampler, guidance)


def stored_sampler(given: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in given.items():
        if name in Settings.__dataclass_fields__ and name not in SamplerKeywords.__annotations__:
            raise SettingError(f"{name} does not apply to an evaluation: each task sets this itself", name)
        if name in SWEEPABLE and isinstance(listed := as_list(value), list | tuple | range) and listed:
            values = list(dict.fromkeys(_normalize(name, each) for each in listed))
            stored[name] = values if len(values) > 1 else values[0]
        else:
            stored[name] = _normalize(name, value)
    return stored


def _normalize(name: str, given: Any) -> Any:
    """Convert a value to its flag's type, so that `temperature=1` and `--temperature 1` give the same key."""
    required = {"cache": "near"} if name in CACHES_SUPPORTING else {}  # the real cache is checked later
    value = getattr(Settings.of({name: given} | required), name)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return list(value)
    return float(value) if name in ("temperature", "top_p", "edit_threshold", *PARALLEL_RULES) else int(value)


# Only block diffusion models use these settings. Tasks leave them out, so that other models' keys do not change.
BLOCK_SCORING = ("block", "exact_cache")
BLOCK_SAMPLING = ("steps",)  # tasks drop `steps` when it equals `length`, but a block model has another default


def for_block_model(request: Request, sampler: Mapping[str, Any], marks_threshold: bool = True) -> Request:
    names = BLOCK_SAMPLING if request.kind == "generation" else BLOCK_SCORING
    defaults = {name: getattr(Settings, name) for name in names}
    changed = {name: sampler[name] for name, default in defaults.items() if sampler.get(name, default) is not default}
    if marks_threshold and request.kind == "generation" and repeats_preset_threshold(sampler):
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
