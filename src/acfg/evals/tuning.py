"""Splits items into tuning and test items, and chooses each method's best setting. Runs and reports share it."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Generic, TypeVar

from acfg.evals.arms import Arm, MethodName, by_name
from acfg.evals.records import Record, item_name, item_unit, stored_name, stored_unit
from acfg.evals.spec import Spec
from acfg.evals.tasks.task import SECONDARY_METRICS, digest, metric_label
from acfg.settings import TUNE
from acfg.util import group_by

EQUAL_COST = 1.1  # two settings have equal cost if neither costs more than this times the other


def tuning_names(names: Iterable[str], share: float) -> set[str]:
    """Choose the tuning items by a hash of their names, so the split is repeatable and independent of the scores."""
    shuffled = sorted(set(names), key=digest)
    return set(shuffled[: math.ceil(share * len(shuffled))])


def tuning_ids(arms: Sequence[Arm], spec: Spec) -> dict[str, set[str]]:
    """The ids of the tuning items, by the name of each task that the run splits.

    A task with a single setting is split too, because an earlier run may have chosen that setting on these items.
    """
    found = {}
    for name, own in by_name(arms).items():
        if spec.tune_only or (spec.tune_first and own[0].task.is_guided):
            items = [item for task in {arm.task.entry: arm.task for arm in own}.values() for item in task.items]
            names: dict[str, str] = {}  # all repeats of a question use the name of the first
            units = [names.setdefault(item_unit(item), item_name(item)) for item in items]
            tuning = tuning_names(units, spec.tune or TUNE)
            found[name] = {item.id for item, unit in zip(items, units, strict=True) if unit in tuning}
    return found


@dataclass(eq=False)
class Scores:
    """One arm's scores and costs on each item. The repeats and seeds of a question are one item, with their mean."""

    arm: Record
    method: MethodName
    is_generation: bool = False
    names: dict[str, str] = field(default_factory=dict)  # of the items, by unit
    values: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by metric and item
    spent: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by the unit of cost and item

    def add(self, record: Record, metrics: Collection[str]) -> str:
        """Add a line of items.jsonl, and return the item's name. `metrics` are those that are means over items."""
        item, outputs = self.names.setdefault(stored_unit(record), stored_name(record)), record["outputs"]
        self.is_generation = "text" in outputs[0]
        for score in record["scores"]:
            if (metric := metric_label(score)) in metrics:
                self.values.setdefault(metric, {}).setdefault(item, []).append(float(score["value"]))
        for unit in ("network_tokens", "passes"):
            self.spent.setdefault(unit, {}).setdefault(item, []).append(sum(o.get(unit, math.nan) for o in outputs))
        return item

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        return {metric: {item: sum(v) / len(v) for item, v in items.items()} for metric, items in self.values.items()}

    @property
    def guidance(self) -> str:
        return self.arm["guidance"]

    @property
    def sampler(self) -> str:
        """The sampler that its method stands for, or "" for the default sampler and for the tuned built-in ones."""
        return self.arm["sampler_name"] if self.method.given else self.method.sampler

    @property
    def is_plain(self) -> bool:
        return self.guidance == "none" and not self.sampler

    def mean(self, metric: str, items: Iterable[str]) -> float:
        return fmean(self.scores[metric][item] for item in items)


S = TypeVar("S", bound=Scores)


def common_items(arms: Sequence[Scores], metric: str) -> list[str]:
    return [item for item in arms[0].scores[metric] if all(item in each.scores[metric] for each in arms)]


class Tuning(Generic[S]):
    """Each method's best setting for one task and metric, as the tuning items show it. In a tie, the first wins."""

    def __init__(self, arms: Sequence[S], metric: str, items: set[str], direction: int, tune_random: bool) -> None:
        """`direction` is 1 if a higher score is better, and else -1."""
        self.grids = group_by(arms, lambda each: each.method)
        self.score: dict[S, float] = {}  # signed, so that higher is better
        self.is_possible = True
        for grid in self.grids.values():
            tuned_on = [item for item in common_items(grid, metric) if item in items]
            self.is_possible &= bool(tuned_on) or len(grid) == 1
            self.score |= {each: direction * each.mean(metric, tuned_on) if tuned_on else 0 for each in grid}
        self.chosen = {method: max(grid, key=self.score.__getitem__) for method, grid in self.grids.items()}
        self.controls: list[S] = []  # random re-masking takes the setting that was chosen for `adaptive`
        for method, adaptive in self.chosen.items():
            if method.guidance == "adaptive" and not tune_random:
                grid = self.grids.get(method._replace(guidance="random"), [])
                self.controls += [each for each in grid if _is_control(each.arm, adaptive.arm)]
        self.chosen |= {each.method: each for each in self.controls}


def _is_control(arm: Record, adaptive: Record) -> bool:
    wanted = {name: value for name, value in adaptive["options"].items() if name != "measure"}
    return arm["options"] == wanted and arm["sampler"] == adaptive["sampler"]


def costs_of(arms: Sequence[S]) -> dict[S, float]:
    """Each arm's mean cost on the items that all have: in tokens through the network, or else in passes."""
    shared = set.intersection(*(set(each.spent["passes"]) for each in arms))
    for unit in ("network_tokens", "passes"):
        costs = {each: fmean(fmean(each.spent[unit][item]) for item in shared or each.spent[unit]) for each in arms}
        if all(map(math.isfinite, costs.values())):
            break
    return costs


def rivals(ours: S, costs: dict[S, float], score: Callable[[S], float]) -> tuple[list[S], S | None]:
    """The unguided settings that cost at most as much as `ours`, best first, and the one that matches its cost.

    That is the best one of equal cost, or else the cheapest that costs more.
    """
    function, cost = ours.sampler.partition("(")[0], costs[ours]
    unguided = [each for each in costs if each.guidance == "none" and each.method != ours.method]
    if ours.guidance == "none":  # a sampler's other options are no baseline for it
        unguided = [each for each in unguided if each.sampler.partition("(")[0] != function]
    cheaper = sorted((each for each in unguided if costs[each] <= EQUAL_COST * cost), key=score, reverse=True)
    equal = [each for each in cheaper if cost <= EQUAL_COST * costs[each]]
    dearer = [each for each in unguided if costs[each] > EQUAL_COST * cost]
    least = min(map(costs.__getitem__, dearer), default=0)
    matching = equal or [each for each in dearer if costs[each] <= EQUAL_COST * least]
    return cheaper, max(matching, key=score, default=None)


def is_about_variety(metric: str, kind: str) -> bool:
    """Whether this metric of an open-ended task is unfit for tuning. Random text would score best on variety."""
    return kind == "open" and metric in SECONDARY_METRICS


def tuning_metric(metric: str, metrics: Collection[str], kind: str) -> str:
    """The metric that chooses the setting at which `metric` is reported. `metrics` lists all of the task's metrics."""
    quality_metrics = [other for other in metrics if not is_about_variety(other, kind)]
    return quality_metrics[0] if quality_metrics and metric not in quality_metrics else metric
