"""Which items choose among a grid's settings, and which settings they choose. Runs and reports both go by this."""

import math
from collections.abc import Collection, Iterable, Sequence

from acfg.evals.records import Record, item_name, item_unit
from acfg.evals.tasks.task import BESIDE_JUDGED, Task, digest
from acfg.settings import TUNE

SAME_COST = 1.05  # answers end at different steps, so measured costs are never quite equal


def tuning_names(names: Iterable[str], share: float) -> set[str]:
    """By a hash of each item's name alone, so the split follows no score and is the same in every report of a run."""
    shuffled = sorted(set(names), key=digest)
    return set(shuffled[: math.ceil(share * len(shuffled))])


def tuning_part(task: Task, tasks: Sequence[Task], settings: Record) -> Task | None:
    """The task on its tuning items, if the run keeps them apart. Tasks of one name, as its levels, are split as one.

    That needs no grid: a lone setting may have been chosen on these items in an earlier run.
    """
    if not (settings.get("tune_only") or (settings.get("tune_first") and task.is_guided)):
        return None
    names: dict[str, str] = {}  # repeats of a question go by the first one's name
    for item in (item for other in tasks if other.name == task.name for item in other.items):
        names.setdefault(item_unit(item), item_name(item))
    tuning = tuning_names(names.values(), settings.get("tune", TUNE))
    return task.with_items([item for item in task.items if names[item_unit(item)] in tuning])


def held_out_part(task: Task, tuning: Task) -> Task:
    ids = {item.id for item in tuning.items}
    return task.with_items(item for item in task.items if item.id not in ids)


def choose(guidances: Sequence[Record], scores: Sequence[float], tune_random: bool) -> dict[str, int]:
    """For each guidance's name, the index of its setting with the highest score. Of equals, the first."""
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
    """Random re-masking at the scale, rho and sampler that `adaptive` has differs from it in confidence alone."""
    wanted = {name: value for name, value in adaptive["options"].items() if name != "measure"}
    is_alike = guidance["options"] == wanted and guidance.get("sampler") == adaptive.get("sampler")
    return guidance["guidance"] == "random" and is_alike


def costs_no_more(cost: float | None, limit: float | None) -> bool:
    return cost is not None and limit is not None and cost <= SAME_COST * limit


def is_about_variety(metric: str, kind: str) -> bool:
    """Such a metric of an open-ended task is no aim in itself: noise would score best."""
    return kind == "open" and metric in BESIDE_JUDGED


def tuned_by(metric: str, metrics: Collection[str], kind: str) -> str:
    """Of a task with these metrics, the one that chooses the setting for `metric`."""
    aims = [other for other in metrics if not is_about_variety(other, kind)]
    return aims[0] if aims and metric not in aims else metric
