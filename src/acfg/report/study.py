"""Chooses each guidance's setting on the tuning items, and compares the chosen settings on the test items."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from acfg.evals import tuning
from acfg.evals.tasks.task import JUDGE_METRIC, SECONDARY_METRICS
from acfg.report import paired
from acfg.report.baselines import Baseline
from acfg.report.runs import Cell


class Method(NamedTuple):
    """A guidance, before tuning has chosen its setting."""

    group: str  # see `Cell.group`
    name: str  # the guidance's name


@dataclass
class TunedGrid:
    """A guidance that was run with several settings, and the setting that tuning chose."""

    metric: str
    grid: list[Cell]
    chosen: Cell  # the best on the tuning items
    is_control: bool  # whether it was not tuned, but given the setting chosen for `adaptive`
    tuning_items: list[str]
    test_items: list[str]
    common: list[str]  # the items that every setting of the grid ran on
    direction: int

    def score(self, cell: Cell) -> float:
        return fmean(cell.scores[self.metric][item] for item in self.common)

    @property
    def best(self) -> Cell:
        """The best setting on all common items. It is chosen and scored on the same items, so its score is too high."""
        return max(self.grid, key=lambda cell: self.direction * self.score(cell))


@dataclass
class ChosenSettings:
    """The chosen setting of each method, for one task and metric."""

    task: str
    metric: str
    chosen: dict[Method, Cell]
    tuning_items: set[str]
    direction: int

    @property
    def is_rate(self) -> bool:
        return all(self.metric in cell.rates for cell in self.chosen.values())

    def test_items(self, *cells: Cell) -> list[str]:
        """The items that all these cells have, except the tuning items."""
        return [item for item in common_items(cells, self.metric) if item not in self.tuning_items]

    def tuning_score(self, cell: Cell) -> float:
        """The mean score on the tuning items (or on all items if there are none), signed so that higher is better."""
        scores = cell.scores[self.metric]
        return self.direction * fmean([scores[item] for item in scores if item in self.tuning_items] or scores.values())


def cost_ratio(ours: Cell, theirs: Cell) -> float | None:
    for unit in ("network_tokens", "passes"):
        if (our_cost := ours.per_item(unit)) is not None and (their_cost := theirs.per_item(unit)):
            return our_cost / their_cost
    return None


@dataclass(eq=False)
class Comparison:
    """A paired test of one setting (`ours`) against another (`theirs`)."""

    metric: str
    ours: Cell
    theirs: Cell
    held_out: bool  # whether tuning items were left out
    items: list[str]
    result: paired.Paired
    direction: int  # 1 if a higher score is better, else -1
    p: float = 1.0  # corrected for all the study's comparisons
    items_needed: int | None = None

    @property
    def is_rate(self) -> bool:
        return self.metric in self.ours.rates

    @property
    def outdated(self) -> list[Cell]:
        """The cells whose answers come from an earlier release, and could make the test find a false difference."""
        cells, is_across_runs = (self.ours, self.theirs), self.ours.run is not self.theirs.run
        return [cell for cell in cells if cell.has_shared_draws or (cell.has_old_replies and is_across_runs)]

    @property
    def verdict(self) -> str:
        if self.p > paired.ALPHA or self.outdated:
            return "cannot tell"
        return "better" if self.result.difference * self.direction > 0 else "worse"

    @property
    def means(self) -> list[float]:
        """The mean scores of `ours` and `theirs` on the compared items."""
        return [fmean(cell.scores[self.metric][item] for item in self.items) for cell in (self.ours, self.theirs)]

    @property
    def cost(self) -> float | None:
        return cost_ratio(self.ours, self.theirs)

    @property
    def needs_more_than_benchmark(self) -> bool:
        return (self.items_needed or 0) > self.ours.total

    @property
    def by_seed(self) -> dict[int, float]:
        """The difference for each seed that both settings ran with."""
        ours, theirs = (cell.by_seed.get(self.metric, {}) for cell in (self.ours, self.theirs))
        return {
            seed: fmean(fmean(ours[seed][item]) - fmean(theirs[seed][item]) for item in self.items)
            for seed in ours
            if seed in theirs
        }

    def flipped(self, won: bool) -> list[str]:
        """The items that `ours` won (or lost), with the largest difference first."""
        ours, theirs = self.ours.scores[self.metric], self.theirs.scores[self.metric]
        gains = {item: (ours[item] - theirs[item]) * self.direction * (1 if won else -1) for item in self.items}
        return sorted((item for item in gains if gains[item] > 0), key=lambda item: -gains[item])


class Study:
    def __init__(
        self,
        cells: Sequence[Cell],
        tune: float,
        lower_is_better: Collection[tuple[str, str]] = (),
        baseline: Baseline | None = None,
        tune_random: bool = False,
        across_models: bool = False,
    ) -> None:
        """`tune` is the fraction of the items that are used for tuning. Comparisons leave them out."""
        self.cells, self.tune, self.tune_random, self.across_models = cells, tune, tune_random, across_models
        self.baseline = baseline
        self.reference, self.reference_variant, _ = baseline or Baseline("none")
        self.has_only_tuning_items = bool(cells) and all(cell.has_only_tuning_items for cell in cells)
        self.choices: list[ChosenSettings] = []
        self.tuned: list[TunedGrid] = []
        self.comparisons: list[Comparison] = []
        self.skipped: list[str] = []
        for task, metric in dict.fromkeys((cell.task, metric) for cell in cells for metric in cell.scores):
            scored = [cell for cell in cells if cell.task == task and metric in cell.scores]
            if _is_duplicate_pass_at_1(metric, scored[0]):
                continue
            if all(math.isfinite(value) for cell in scored for value in cell.scores[metric].values()):
                self._tune_and_compare(metric, scored, direction=-1 if (task, metric) in lower_is_better else 1)
            else:
                self.skipped.append(f"{task}, {metric}: some scores are not finite")
        for comparison, p in zip(self.comparisons, paired.holm([c.result.p for c in self.comparisons]), strict=True):
            comparison.p = p
            if p > paired.ALPHA:
                test_fraction = 1 - tune if comparison.held_out else 1
                comparison.items_needed = paired.items_needed(comparison.result, len(self.comparisons), test_fraction)
        self.at_equal_cost = self._at_equal_cost()

    def _at_equal_cost(self) -> list[Comparison]:
        """Compare each guidance with the best unguided setting that costs no more.

        A guidance is skipped if it was already compared with the only such setting. These comparisons answer a
        different question from the main ones, so they get their own Holm correction.
        """
        comparisons, p_values = [], []
        already_compared = {(c.metric, c.ours, c.theirs) for c in self.comparisons}
        for choice in self.choices:
            metric = choice.metric
            for ours in choice.chosen.values():
                if ours.guidance["guidance"] == "none" or tuning.is_about_variety(metric, ours.kind):
                    continue
                candidates = [cell for cell in self.cells if _is_cheaper_and_unguided(cell, ours, choice)]
                if len(candidates) < 2 and all((metric, ours, cell) in already_compared for cell in candidates):
                    continue
                best = max(candidates, key=choice.tuning_score)
                comparison = _paired_test(ours, best, choice.test_items(ours, best), choice)
                comparisons.append(comparison)
                # Without tuning items, `best` was chosen on the test items. Correct p for that choice (Bonferroni).
                p_values.append(min(1, comparison.result.p * (1 if choice.tuning_items else len(candidates))))
        for comparison, p in zip(comparisons, paired.holm(p_values), strict=True):
            comparison.p = p
        return comparisons

    def is_main(self, comparison: Comparison) -> bool:
        """Whether it compares a guidance with the baseline (by default, no guidance) on the same model."""
        ours, theirs = comparison.ours, comparison.theirs
        return theirs.guidance["guidance"] == self.reference != ours.guidance["guidance"] and ours.model == theirs.model

    def _tune_and_compare(self, metric: str, cells: list[Cell], direction: int) -> None:
        """Choose the settings for one task and metric, and compare them."""
        task, methods = cells[0].task, _group_by_method(cells)
        if stored_splits := [cell.tuning for cell in cells if cell.tuning is not None]:
            tuning_items: set[str] = set().union(*stored_splits)
        else:
            names = (item for grid in methods.values() if len(grid) > 1 for item in grid[0].scores[metric])
            tuning_items = tuning.tuning_names(names, self.tune)
        tuning_metric = tuning.tuning_metric(metric, cells[0].scores, cells[0].kind)
        earlier = [each for each in self.choices if (each.task, each.metric) == (task, tuning_metric)]
        if tuning_metric != metric and earlier:
            chosen: dict[Method, Cell] | None = earlier[0].chosen
        else:
            chosen = self._choose(metric, methods, tuning_items, direction, is_split_stored=bool(stored_splits))
        if chosen is None:
            self.skipped.append(f"{task}, {metric}: too few items to split into tuning items and test items")
            return
        chosen = {method: cell for method, cell in chosen.items() if cell.scores[metric].keys() - tuning_items}
        if 0 < len(chosen) < len(methods):
            untested = dict.fromkeys(grid[0].name for method, grid in methods.items() if method not in chosen)
            self.skipped.append(f"{task}: the chosen setting of {', '.join(untested)} ran only on the tuning items")
        if chosen:
            choice = ChosenSettings(task, metric, chosen, tuning_items, direction)
            self.choices.append(choice)
            for ours, theirs in _pairings(chosen, self.baseline, self.across_models):
                self._compare(chosen[ours], chosen[theirs], choice)

    def _choose(
        self,
        metric: str,
        methods: dict[Method, list[Cell]],
        tuning_items: set[str],
        direction: int,
        is_split_stored: bool,
    ) -> dict[Method, Cell] | None:
        """Choose each method's best setting on the tuning items. Return None if there are too few items."""
        scores: dict[Cell, float] = {grid[0]: 0 for grid in methods.values()}
        grids = {method: (grid, common_items(grid, metric)) for method, grid in methods.items() if len(grid) > 1}
        for grid, common in grids.values():
            tuned_on = [item for item in common if item in tuning_items]
            if not tuned_on or (tuned_on == common and not is_split_stored):  # no tuning items, or no test items
                return None
            scores |= {cell: direction * fmean(cell.scores[metric][item] for item in tuned_on) for cell in grid}

        chosen: dict[Method, Cell] = {}
        for group in dict.fromkeys(method.group for method in methods):
            cells = [cell for method, grid in methods.items() if method.group == group for cell in grid]
            best = tuning.choose(list(map(_tuning_record, cells)), [scores[cell] for cell in cells], self.tune_random)
            chosen |= {Method(group, name): cells[index] for name, index in best.items()}
        for method, (grid, common) in grids.items():
            adaptive, cell = chosen.get(Method(method.group, "adaptive")), chosen[method]
            is_control = bool(
                adaptive and not self.tune_random and tuning.is_control(_tuning_record(cell), _tuning_record(adaptive))
            )
            tuned_on = [item for item in common if item in tuning_items]
            test_items = [item for item in cell.scores[metric] if item not in tuning_items]
            self.tuned.append(TunedGrid(metric, grid, cell, is_control, tuned_on, test_items, common, direction))
        return {method: chosen[method] for method in methods}

    def _compare(self, ours: Cell, theirs: Cell, choice: ChosenSettings) -> None:
        metric = choice.metric
        shared = choice.test_items(ours, theirs)
        if not _have_same_judge(metric, ours, theirs):
            self.skipped.append(f"{ours.task}, {metric}: {ours.name} and {theirs.name} have different judges")
            return
        if not shared:
            self.skipped.append(f"{ours.task}, {metric}: {ours.label} and {theirs.label} have no items in common")
            return
        if unpaired := (ours.scores[metric].keys() ^ theirs.scores[metric].keys()) - choice.tuning_items:
            self.skipped.append(
                f"{ours.task}: {len(unpaired)} items that only one of {ours.label} and {theirs.label} has"
            )
        self.comparisons.append(_paired_test(ours, theirs, shared, choice))


def _paired_test(ours: Cell, theirs: Cell, items: list[str], choice: ChosenSettings) -> Comparison:
    result = paired.compare(*([cell.scores[choice.metric][item] for item in items] for cell in (ours, theirs)))
    return Comparison(choice.metric, ours, theirs, bool(choice.tuning_items), items, result, choice.direction)


def _is_cheaper_and_unguided(cell: Cell, guided: Cell, choice: ChosenSettings) -> bool:
    return (
        (cell.task, cell.model) == (guided.task, guided.model)
        and cell.guidance["guidance"] == "none"
        and cell.is_generation
        and choice.metric in cell.scores
        and bool(choice.test_items(cell, guided))
        and _have_same_judge(choice.metric, cell, guided)
        and tuning.costs_no_more(cost_ratio(cell, guided), 1)
    )


def _have_same_judge(metric: str, ours: Cell, theirs: Cell) -> bool:
    return metric not in (JUDGE_METRIC, *SECONDARY_METRICS) or ours.grading.get("judge") == theirs.grading.get("judge")


def _is_duplicate_pass_at_1(metric: str, cell: Cell) -> bool:
    """Whether this is the pass@1 that `--n` adds. It equals the task's own metric, so it must not be tested too."""
    return metric.partition(" ")[0] == "pass@1" and not next(iter(cell.scores)).startswith("pass@1")


def _tuning_record(cell: Cell) -> dict[str, Any]:
    return cell.guidance | {"sampler": cell.variant}


def common_items(cells: Sequence[Cell], metric: str) -> list[str]:
    return [item for item in cells[0].scores[metric] if all(item in cell.scores[metric] for cell in cells)]


def _group_by_method(cells: list[Cell]) -> dict[Method, list[Cell]]:
    methods: dict[Method, list[Cell]] = {}
    for cell in cells:
        methods.setdefault(Method(cell.group, cell.guidance["guidance"]), []).append(cell)
    return methods


def _have_same_model(ours: Cell, theirs: Cell) -> bool:
    """Whether two cells used the same model. Wrapped models also match by name: a callable has no hash."""
    if ours.model == theirs.model:
        return True
    one, other = ours.run.results, theirs.run.results
    is_wrapped = not any(each.get("loading", {}).get("model", True) for each in (one, other))
    return is_wrapped and one["model"]["name"] == other["model"]["name"]


def _similarity(other: Cell, cell: Cell) -> tuple[bool, float]:
    """Rank `other` as a partner for `cell`: first by equal sampler settings, then by cost (0 if it costs more)."""
    cost = cost_ratio(other, cell) or 0
    return other.settings() == cell.settings(), cost if tuning.costs_no_more(cost, 1) else 0


def _pairings(
    methods: dict[Method, Cell], baseline: Baseline | None, across_models: bool
) -> Iterator[tuple[Method, Method]]:
    """Yield the pairs of methods to compare.

    Without a baseline, each method is compared with no guidance and with the same guidance in the first group. A-CFG is
    also compared with static and random, and all other guidances with A-CFG.
    """
    for method, cell in methods.items():
        group, name = method
        peers = [other for other, other_cell in methods.items() if across_models or _have_same_model(other_cell, cell)]
        # For each guidance's name, its method in the first group, or else its first method in this run.
        same_run = [other for other in peers if methods[other].run is cell.run]
        firsts = {other.name: other for other in reversed(same_run)}
        firsts |= {other.name: other for other in peers if other.group == peers[0].group}
        # For each guidance's name, the closest method. Prefer the same group, then the same sampler settings, then the
        # most expensive method of this run that costs no more. Later entries override earlier ones.
        ranks = {other: _similarity(methods[other], cell) for other in same_run if other.group != group}
        similar = sorted((other for other in ranks if any(ranks[other])), key=ranks.__getitem__)
        nearest = firsts | {other.name: other for other in similar}
        nearest |= {other.name: other for other in peers if other.group == group}

        if baseline:
            named = [other for other in peers if other.name == baseline.name and other.group in baseline.groups]
            others = named[:1] or [nearest.get(baseline.name, method)]
        elif name == "adaptive":
            others = [nearest.get("none", method), Method(group, "static"), Method(group, "random"), firsts[name]]
        elif name in ("none", "static", "random"):
            others = [nearest.get("none", method), firsts[name]]
        else:
            others = [nearest.get("none", method), nearest.get("adaptive", method), firsts[name]]
        for other in dict.fromkeys(others):
            if other != method and other in methods:
                yield method, other
