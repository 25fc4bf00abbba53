"""Which settings are compared, on which items, and with what verdict."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from acfg.evals import tuning
from acfg.evals.tasks.task import BESIDE_JUDGED, JUDGED
from acfg.report import paired
from acfg.report.baselines import Baseline
from acfg.report.runs import Cell

Arm = tuple[str, str]  # a `Cell.group`, and a guidance's name


@dataclass
class Tuned:
    """A guidance that was run at several settings."""

    metric: str
    grid: list[Cell]
    chosen: Cell  # on the tuning items
    is_control: bool  # it was given the setting chosen for `adaptive` instead
    tuning: list[str]
    held_out: list[str]
    common: list[str]  # the items that the whole grid ran on
    direction: int

    def score(self, cell: Cell) -> float:
        return fmean(cell.scores[self.metric][item] for item in self.common)

    @property
    def best(self) -> Cell:
        """On all the common items, so its score there is too high."""
        return max(self.grid, key=lambda cell: self.direction * self.score(cell))


@dataclass
class Final:
    """Each guidance's one setting for a task and metric."""

    task: str
    metric: str
    chosen: dict[Arm, Cell]
    set_aside: set[str]  # the tuning items
    direction: int

    @property
    def is_rate(self) -> bool:
        return all(self.metric in cell.rates for cell in self.chosen.values())

    def merit(self, cell: Cell) -> float:
        """Higher is better. It is on the tuning items, if there are any."""
        scores = cell.scores[self.metric]
        return self.direction * fmean([scores[item] for item in scores if item in self.set_aside] or scores.values())


def cost_ratio(ours: Cell, theirs: Cell) -> float | None:
    for unit in ("network_tokens", "passes"):
        if (own := ours.per_item(unit)) is not None and (other := theirs.per_item(unit)):
            return own / other
    return None


@dataclass(eq=False)
class Comparison:
    metric: str
    ours: Cell
    theirs: Cell
    held_out: bool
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
        """Those of the two whose answers, from an earlier release, could make the test find a false difference."""
        cells, is_across_runs = (self.ours, self.theirs), self.ours.run is not self.theirs.run
        return [cell for cell in cells if cell.has_shared_draws or (cell.has_old_replies and is_across_runs)]

    @property
    def verdict(self) -> str:
        if self.p > paired.ALPHA or self.outdated:
            return "cannot tell"
        return "better" if self.result.difference * self.direction > 0 else "worse"

    @property
    def means(self) -> list[float]:
        """Our score and theirs, on the items compared."""
        return [fmean(cell.scores[self.metric][item] for item in self.items) for cell in (self.ours, self.theirs)]

    @property
    def cost(self) -> float | None:
        return cost_ratio(self.ours, self.theirs)

    @property
    def is_beyond_benchmark(self) -> bool:
        return (self.items_needed or 0) > self.ours.total

    @property
    def by_seed(self) -> dict[int, float]:
        """The difference under each seed that both ran."""
        ours, theirs = (cell.by_seed.get(self.metric, {}) for cell in (self.ours, self.theirs))
        return {
            seed: fmean(fmean(ours[seed][item]) - fmean(theirs[seed][item]) for item in self.items)
            for seed in ours
            if seed in theirs
        }

    def flipped(self, won: bool) -> list[str]:
        """The items that ours won, or lost, by the widest margin first."""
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
        """`tune` is the share of the items that choose among a grid's settings. They are then left out."""
        self.cells, self.tune, self.tune_random, self.across_models = cells, tune, tune_random, across_models
        self.baseline = baseline
        self.reference, self.reference_variant, _ = baseline or Baseline("none")
        self.has_tuning_items_alone = bool(cells) and all(cell.has_tuning_items_alone for cell in cells)
        self.finals: list[Final] = []
        self.tuned: list[Tuned] = []
        self.comparisons: list[Comparison] = []
        self.skipped: list[str] = []
        for task, metric in dict.fromkeys((cell.task, metric) for cell in cells for metric in cell.scores):
            scored = [cell for cell in cells if cell.task == task and metric in cell.scores]
            if _is_mean_of_samples(metric, scored[0]):
                continue
            if all(math.isfinite(value) for cell in scored for value in cell.scores[metric].values()):
                self._add(metric, scored, direction=-1 if (task, metric) in lower_is_better else 1)
            else:
                self.skipped.append(f"{task}, {metric}: some scores are not finite")
        for comparison, p in zip(self.comparisons, paired.holm([c.result.p for c in self.comparisons]), strict=True):
            comparison.p = p
            if p > paired.ALPHA:
                scored_share = 1 - tune if comparison.held_out else 1
                comparison.items_needed = paired.items_needed(comparison.result, len(self.comparisons), scored_share)
        self.at_equal_cost = self._at_equal_cost()

    def _at_equal_cost(self) -> list[Comparison]:
        """Each guidance against the best unguided setting that costs no more, where that may be another than its twin.

        These answer another question than the other comparisons, so they are corrected among themselves.
        """
        found, p_values = [], []
        twins = {(c.metric, c.ours, c.theirs) for c in self.comparisons}
        for final in self.finals:
            metric = final.metric
            for ours in final.chosen.values():
                if ours.guidance["guidance"] == "none" or tuning.is_about_variety(metric, ours.kind):
                    continue
                rivals = [cell for cell in self.cells if _is_cheaper_and_unguided(cell, ours, final)]
                if all((metric, ours, rival) in twins for rival in rivals) and len(rivals) < 2:
                    continue
                found.append(_compared(metric, ours, max(rivals, key=final.merit), final.set_aside, final.direction))
                # Without tuning items the rival was picked on the items that are tested, which is one more choice.
                p_values.append(min(1, found[-1].result.p * (1 if final.set_aside else len(rivals))))
        for comparison, p in zip(found, paired.holm(p_values), strict=True):
            comparison.p = p
        return found

    def is_main(self, comparison: Comparison) -> bool:
        """Whether it sets another guidance against the baseline, which by default is no guidance, on one model."""
        ours, theirs = comparison.ours, comparison.theirs
        return theirs.guidance["guidance"] == self.reference != ours.guidance["guidance"] and ours.model == theirs.model

    def _add(self, metric: str, cells: list[Cell], direction: int) -> None:
        task, arms = cells[0].task, _arms(cells)
        if stored := [cell.tuning for cell in cells if cell.tuning is not None]:
            set_aside: set[str] = set().union(*stored)
        else:
            names = (item for grid in arms.values() if len(grid) > 1 for item in grid[0].scores[metric])
            set_aside = tuning.tuning_names(names, self.tune)
        leader = tuning.tuned_by(metric, cells[0].scores, cells[0].kind)
        if leader != metric and (led := [f for f in self.finals if (f.task, f.metric) == (task, leader)]):
            chosen: dict[Arm, Cell] | None = led[0].chosen
        else:
            chosen = self._choose(metric, arms, set_aside, direction, may_lack_rest=bool(stored))
        if chosen is None:
            self.skipped.append(f"{task}, {metric}: too few items to tune on some and score the rest")
            return
        chosen = {arm: cell for arm, cell in chosen.items() if cell.scores[metric].keys() - set_aside}
        if 0 < len(chosen) < len(arms):
            waiting = dict.fromkeys(grid[0].name for arm, grid in arms.items() if arm not in chosen)
            self.skipped.append(f"{task}: the chosen setting of {', '.join(waiting)} ran on the tuning items alone")
        if chosen:
            self.finals.append(Final(task, metric, chosen, set_aside, direction))
            for ours, theirs in _pairings(chosen, self.baseline, self.across_models):
                self._compare(metric, chosen[ours], chosen[theirs], set_aside, direction)

    def _choose(
        self, metric: str, arms: dict[Arm, list[Cell]], set_aside: set[str], direction: int, may_lack_rest: bool
    ) -> dict[Arm, Cell] | None:
        merits: dict[Cell, float] = {grid[0]: 0 for grid in arms.values()}
        grids = {arm: (grid, common_items(grid, metric)) for arm, grid in arms.items() if len(grid) > 1}
        for grid, common in grids.values():
            own = [item for item in common if item in set_aside]
            if not own or (own == common and not may_lack_rest):
                return None
            merits |= {cell: direction * fmean(cell.scores[metric][item] for item in own) for cell in grid}

        chosen: dict[Arm, Cell] = {}
        for variant in dict.fromkeys(variant for variant, _ in arms):
            cells = [cell for arm, grid in arms.items() if arm[0] == variant for cell in grid]
            found = tuning.choose(list(map(_entrant, cells)), [merits[cell] for cell in cells], self.tune_random)
            chosen |= {(variant, name): cells[index] for name, index in found.items()}
        for arm, (grid, common) in grids.items():
            adaptive, cell = chosen.get((arm[0], "adaptive")), chosen[arm]
            is_control = bool(
                adaptive and not self.tune_random and tuning.is_control(_entrant(cell), _entrant(adaptive))
            )
            own = [item for item in common if item in set_aside]
            rest = [item for item in cell.scores[metric] if item not in set_aside]
            self.tuned.append(Tuned(metric, grid, cell, is_control, own, rest, common, direction))
        return {arm: chosen[arm] for arm in arms}

    def _compare(self, metric: str, ours: Cell, theirs: Cell, set_aside: set[str], direction: int) -> None:
        shared = [item for item in common_items([ours, theirs], metric) if item not in set_aside]
        if not _have_one_judge(metric, ours, theirs):
            self.skipped.append(f"{ours.task}, {metric}: {ours.name} and {theirs.name} have different judges")
            return
        if not shared:
            self.skipped.append(f"{ours.task}, {metric}: {ours.label} and {theirs.label} have no items in common")
            return
        if unpaired := (ours.scores[metric].keys() ^ theirs.scores[metric].keys()) - set_aside:
            self.skipped.append(
                f"{ours.task}: {len(unpaired)} items that only one of {ours.label} and {theirs.label} has"
            )
        self.comparisons.append(_compared(metric, ours, theirs, set_aside, direction))


def _compared(metric: str, ours: Cell, theirs: Cell, set_aside: set[str], direction: int) -> Comparison:
    shared = [item for item in common_items([ours, theirs], metric) if item not in set_aside]
    result = paired.compare(*([cell.scores[metric][item] for item in shared] for cell in (ours, theirs)))
    return Comparison(metric, ours, theirs, bool(set_aside), shared, result, direction)


def _is_cheaper_and_unguided(cell: Cell, guided: Cell, final: Final) -> bool:
    if (cell.task, cell.model, cell.guidance["guidance"]) != (guided.task, guided.model, "none") or not cell.writes:
        return False
    has_items = final.metric in cell.scores and set(common_items([cell, guided], final.metric)) - final.set_aside
    return (
        bool(has_items)
        and _have_one_judge(final.metric, cell, guided)
        and tuning.costs_no_more(cost_ratio(cell, guided), 1)
    )


def _have_one_judge(metric: str, ours: Cell, theirs: Cell) -> bool:
    return metric not in (JUDGED, *BESIDE_JUDGED) or ours.grading.get("judge") == theirs.grading.get("judge")


def _is_mean_of_samples(metric: str, cell: Cell) -> bool:
    """`--n` gives a pass@1 that equals the task's own metric, and would count twice in the correction."""
    return metric.partition(" ")[0] == "pass@1" and not next(iter(cell.scores)).startswith("pass@1")


def _entrant(cell: Cell) -> dict[str, Any]:
    return cell.guidance | {"sampler": cell.variant}


def common_items(cells: list[Cell], metric: str) -> list[str]:
    return [item for item in cells[0].scores[metric] if all(item in cell.scores[metric] for cell in cells)]


def _arms(cells: list[Cell]) -> dict[Arm, list[Cell]]:
    arms: dict[Arm, list[Cell]] = {}
    for cell in cells:
        arms.setdefault((cell.group, cell.guidance["guidance"]), []).append(cell)
    return arms


def _share_a_model(ours: Cell, theirs: Cell) -> bool:
    """A wrapped callable cannot be hashed, and has a new fingerprint in each run. So wrapped models go by name."""
    if ours.model == theirs.model:
        return True
    one, other = ours.run.results, theirs.run.results
    is_wrapped = not any(each.get("loading", {}).get("model", True) for each in (one, other))
    return is_wrapped and one["model"]["name"] == other["model"]["name"]


def _likeness(other: Cell, cell: Cell) -> tuple[bool, float]:
    """Whether it has the same settings, and its share of the cost, which counts as 0 if it costs more."""
    cost = cost_ratio(other, cell) or 0
    return other.settings() == cell.settings(), cost if tuning.costs_no_more(cost, 1) else 0


def _pairings(arms: dict[Arm, Cell], baseline: Baseline | None, across_models: bool) -> Iterator[tuple[Arm, Arm]]:
    for arm, cell in arms.items():
        group, name = arm
        peers = [other for other, own in arms.items() if across_models or _share_a_model(own, cell)]
        # By guidance: the one in the first group, or else, where each has settings of its own, the run's first.
        same_run = [other for other in peers if arms[other].run is cell.run]
        firsts = {other[1]: other for other in reversed(same_run)}
        firsts |= {other[1]: other for other in peers if other[0] == peers[0][0]}
        # Its twin has the same settings, whatever its label. Failing that, it is the run's dearest that costs no more.
        ranks = {other: _likeness(arms[other], cell) for other in same_run if other[0] != group}
        alike = sorted((other for other in ranks if any(ranks[other])), key=ranks.__getitem__)
        nearest = firsts | {other[1]: other for other in alike}
        nearest |= {other[1]: other for other in peers if other[0] == group}

        if baseline and (
            named := [other for other in peers if other[1] == baseline.name and other[0] in baseline.groups]
        ):
            others = named[:1]
        elif baseline:
            others = [nearest.get(baseline.name, arm)]
        elif name == "adaptive":
            others = [nearest.get("none", arm), (group, "static"), (group, "random"), firsts[name]]
        elif name in ("none", "static", "random"):
            others = [nearest.get("none", arm), firsts[name]]
        else:
            others = [nearest.get("none", arm), nearest.get("adaptive", arm), firsts[name]]
        for other in dict.fromkeys(others):
            if other != arm and other in arms:
                yield arm, other
