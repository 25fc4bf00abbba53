"""Splits items into tuning and test items, and chooses each guidance's best setting. Runs and reports share it."""

import math
from collections.abc import Collection, Iterable, Sequence

from acfg.evals.records import Record, item_name, item_unit
from acfg.evals.tasks.task import SECONDARY_METRICS, Task, digest
from acfg.settings import TUNE

SAME_COST = 1.05  # answers end at different steps, so measured costs are never quite equal


def tuning_names(names: Iterable[str], share: float) -> set[str]:
    """Choose the tuning items by a hash of their names, so the split is repeatable and independent of the scores."""
    shuffled = sorted(set(names), key=digest)
    return set(shuffled[: math.ceil(share * len(shuffled))])


def tuning_part(task: Task, tasks: Sequence[Task], settings: Record) -> Task | None:
    """The task with only its tuning items, or None if the run does not separate them.

    Tasks with the same name, such as a puzzle's levels, are split together. A run with a single setting is split too,
    because an earlier run may have chosen that setting on these items.
    """
    if not (settings.get("tune_only") or (settings.get("tune_first") and task.is_guided)):
        return None
    names: dict[str, str] = {}  # all repeats of a question use the name of the first
    for item in (item for other in tasks if other.name == task.name for item in other.items):
        names.setdefault(item_unit(item), item_name(item))
    tuning = tuning_names(names.values(), settings.get("tune", TUNE))
    return task.with_items([item for item in task.items if names[item_unit(item)] in tuning])


def select_test_items(task: Task, tuning: Task) -> Task:
    ids = {item.id for item in tuning.items}
    return task.with_items(item for item in task.items if item.id not in ids)


def choose(guidances: Sequence[Record], scores: Sequence[float], tune_random: bool) -> dict[str, int]:
    """For each guidance's name, the index of its best setting. In a tie, the first one wins.

    Unless `tune_random` is set, random re-masking uses the setting that was chosen for `adaptive`.
    """
    chosen: dict[str, int] = {}
    for i, guidance in enumerate(guidances):
        if scores[i] > scores[chosen.setdefault(guidance["guidance"], i)]:
            chosen[guidance["guidance"]] = i
    if "adaptive" in chosen and not tune_random:
        for i, guidance in enumerate(guidances):
            if is_control(guidance, guidances[chosen["adaptive"]]):
                chosen["random"] = i
    return chosen


def is_control(guidance: Record, adaptive: Record) -> bool:
    """Whether `guidance` is random re-masking with the same scale, rho and sampler as `adaptive`."""
    wanted = {name: value for name, value in adaptive["options"].items() if name != "measure"}
    is_same = guidance["options"] == wanted and guidance.get("sampler") == adaptive.get("sampler")
    return guidance["guidance"] == "random" and is_same


def costs_no_more(cost: float | None, limit: float | None) -> bool:
    return cost is not None and limit is not None and cost <= SAME_COST * limit


def is_about_variety(metric: str, kind: str) -> bool:
    """Whether this metric of an open-ended task is unfit for tuning. Random text would score best on variety."""
    return kind == "open" and metric in SECONDARY_METRICS


def tuning_metric(metric: str, metrics: Collection[str], kind: str) -> str:
    """The metric that chooses the setting at which `metric` is reported. `metrics` lists all of the task's metrics."""
    quality_metrics = [other for other in metrics if not is_about_variety(other, kind)]
    return quality_metrics[0] if quality_metrics and metric not in quality_metrics else metric
