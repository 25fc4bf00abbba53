"""Chooses each method's setting on the tuning items, and compares the chosen settings on the test items."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from acfg.evals import tuning
from acfg.evals.labels import MethodName, metric_label
from acfg.evals.old_folders import OLD_REPLIES, SHARED_DRAWS
from acfg.evals.tasks.task import JUDGE_METRIC
from acfg.evals.tuning import EQUAL_COST, Tuning, common_items
from acfg.report import paired
from acfg.report.pairing import pairs
from acfg.report.runs import Cell, cost_ratio, group_by

NOT_GUIDED = "no step guided"


@dataclass(eq=False)
class Contest:
    """The settings that one grader scored on one task, and those that tuning chose among them."""

    task: str
    metric: str
    direction: int  # 1 if a higher score is better, else -1
    cells: list[Cell]
    tuning_items: set[str]
    tuned: Tuning[Cell]

    @cached_property
    def chosen(self) -> dict[MethodName, Cell]:
        """Without those that ran only on the tuning items."""
        return {method: cell for method, cell in self.tuned.chosen.items() if self.test_items(cell)}

    @property
    def is_rate(self) -> bool:
        return self.metric in self.cells[0].rates

    def test_items(self, *cells: Cell) -> list[str]:
        """The items that all these cells have, except the tuning items."""
        return [item for item in common_items(cells, self.metric) if item not in self.tuning_items]


@dataclass(eq=False)
class Comparison:
    """A paired test of one setting (`ours`) against another (`theirs`)."""

    contest: Contest
    ours: Cell
    theirs: Cell
    role: str = "baseline"  # see `Pair`
    p: float = 1.0  # corrected for all the comparisons of its table
    items_needed: int | None = None

    def __post_init__(self) -> None:
        self.metric, self.is_rate = self.contest.metric, self.contest.is_rate
        self.items = self.contest.test_items(self.ours, self.theirs)

    @cached_property
    def result(self) -> paired.Paired:
        return paired.compare(*([cell.scores[self.metric][i] for i in self.items] for cell in (self.ours, self.theirs)))

    @property
    def gain(self) -> float:
        return self.result.difference * self.contest.direction

    @property
    def outdated(self) -> list[tuple[Cell, str]]:
        """The cells whose answers come from an earlier release and could show a false difference, with their flaw."""
        flaws = [SHARED_DRAWS] if self.ours.run is self.theirs.run else [SHARED_DRAWS, OLD_REPLIES]
        return [(cell, flaw) for cell in (self.ours, self.theirs) for flaw in flaws if flaw in cell.flaws]

    @property
    def verdict(self) -> str:
        if self.p <= paired.ALPHA and not self.outdated:
            return "better" if self.gain > 0 else "worse"
        never_acted = self.ours.guidance != "none" == self.theirs.guidance and self.ours.cost.get("guided") == 0
        return NOT_GUIDED if never_acted else "cannot tell"

    @property
    def is_of_guidance_alone(self) -> bool:
        """Whether `theirs` is unguided, and ran with the sampler settings of `ours`, or was tuned over them."""
        ours, offered = self.ours, self.contest.tuned.grids[self.theirs.method]
        has_same_settings = any((cell.family, cell.settings) == (ours.family, ours.settings) for cell in offered)
        return ours.guidance != "none" == self.theirs.guidance and has_same_settings

    @property
    def means(self) -> list[float]:
        return [cell.mean(self.metric, self.items) for cell in (self.ours, self.theirs)]

    @property
    def cost(self) -> float | None:
        return cost_ratio(self.ours, self.theirs)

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
        sign = self.contest.direction * (1 if won else -1)
        gains = {item: (ours[item] - theirs[item]) * sign for item in self.items}
        return sorted((item for item in gains if gains[item] > 0), key=lambda item: -gains[item])


class Study:
    def __init__(
        self, cells: Sequence[Cell], tune: float, baselines: Sequence[Cell] = (), across_models: bool = False
    ) -> None:
        """`tune` is the fraction of the items that are used for tuning. Comparisons leave them out."""
        self.cells, self.tune, self.baselines = cells, tune, baselines
        self.skipped: list[str] = []
        self.contests = [each for own in group_by(cells, lambda c: c.task).values() for each in self._contests(own)]
        self.grids = [(each, grid) for each in self.contests for grid in each.tuned.grids.values() if len(grid) > 1]
        self.comparisons = [each for contest in self.contests for each in self._compare(contest, across_models)]
        for c, p in zip(self.comparisons, paired.holm([c.result.p for c in self.comparisons]), strict=True):
            c.p = p
            if c.verdict == "cannot tell" and p > paired.ALPHA:
                test_fraction = 1 - tune if c.contest.tuning_items else 1
                c.items_needed = paired.items_needed(c.result, len(self.comparisons), test_fraction)
        self.too_costly: dict[Cell, None] = {}  # the settings whose cost no unguided one reached
        tests = [each for contest in self.contests for each in self._at_equal_cost(contest)]
        # These answer another question, so they have their own correction. It never overrules the first one.
        first = {(c.contest, frozenset((c.ours, c.theirs))): c.p for c in self.comparisons}
        for c, p in zip(tests, paired.holm([c.p for c in tests]), strict=True):
            c.p = max(p, first.get((c.contest, frozenset((c.ours, c.theirs))), 0))
        self.at_equal_cost = [c for c in tests if c.ours not in self.too_costly or c.verdict == "worse"]

    def _contests(self, cells: list[Cell]) -> Iterator[Contest]:
        """Tune the methods of one task, for each metric."""
        task, metrics = cells[0].task, dict.fromkeys(metric for cell in cells for metric in cell.graders)
        tune_random = any(cell.run.results["settings"].get("tune_random") for cell in cells)
        for metric in metrics:
            by_grader = group_by((cell for cell in cells if metric in cell.scores), lambda cell: cell.graders[metric])  # noqa: B023
            if len(by_grader) > 1:
                runs = " and ".join(scored[0].run.name for scored in by_grader.values())
                self.skipped.append(
                    f"{task}, {metric}: {runs} were graded by different code, judges or numbers of samples. "
                    "To grade a run again, use `acfg grade`"
                )
            for scored in by_grader.values():
                if contest := self._tune(metric, scored, tune_random):
                    yield contest
        for metric in metrics if len(cells) > 1 else ():
            if not any(metric in cell.scores for cell in cells):
                hint = f" (see {JUDGE_METRIC})" if metric == "gen_ppl" else ""
                self.skipped.append(f"{task}, {metric}: this metric is not a mean over items{hint}")

    def _tune(self, metric: str, cells: list[Cell], tune_random: bool) -> Contest | None:
        task, first = cells[0].task, cells[0]
        if metric.partition(" ")[0] == "pass@1" and not next(iter(first.scores)).startswith("pass@1"):
            return None  # `n` adds it, and it equals the task's own metric
        if not all(math.isfinite(value) for cell in cells for value in cell.scores[metric].values()):
            self.skipped.append(f"{task}, {metric}: some scores are not finite")
            return None
        directions = {metric_label(row): 1 if row["higher_is_better"] else -1 for row in first.rows}
        grids = [grid for grid in group_by(cells, lambda cell: cell.method).values() if len(grid) > 1]
        if stored_splits := [cell.tuning for cell in cells if cell.tuning is not None]:
            items: set[str] = set().union(*stored_splits)
        else:
            items = tuning.tuning_names((item for grid in grids for item in grid[0].scores[metric]), self.tune)
        shared = [name for name in first.scores if all(name in cell.scores for cell in cells)]
        by = tuning.tuning_metric(metric, shared, first.kind)
        tuned = Tuning(cells, by, items, directions[by], tune_random)
        if not tuned.is_possible or any(
            not stored_splits and items >= set(common_items(grid, metric)) for grid in grids
        ):
            self.skipped.append(f"{task}, {metric}: too few items to split into tuning items and test items")
            return None
        for method, named in group_by(
            (cell for cell in self.baselines if cell in tuned.score), lambda c: c.method
        ).items():
            tuned.chosen[method] = max(named, key=tuned.score.__getitem__)
        return Contest(task, metric, directions[metric], cells, items, tuned)

    def _compare(self, contest: Contest, across_models: bool) -> Iterator[Comparison]:
        task, metric = contest.task, contest.metric
        untested = [str(method) for method in contest.tuned.chosen if method not in contest.chosen]
        if untested and contest.chosen:
            self.skipped.append(f"{task}: the chosen setting of {', '.join(untested)} ran only on the tuning items")
        for ours, theirs, role in pairs(list(contest.chosen.values()), self.baselines, across_models):
            if not self.baselines and ours.is_plain and theirs.is_plain and not ours.method.given:
                role = "setting"
            if not (comparison := Comparison(contest, ours, theirs, role)).items:
                self.skipped.append(f"{task}, {metric}: {ours.title} and {theirs.title} have no items in common")
                continue
            if unpaired := (ours.scores[metric].keys() ^ theirs.scores[metric].keys()) - contest.tuning_items:
                self.skipped.append(
                    f"{task}: {len(unpaired)} items that only one of {ours.title} and {theirs.title} has"
                )
            yield comparison

    def _at_equal_cost(self, contest: Contest) -> Iterator[Comparison]:
        """Compare each method with the unguided settings of the same model and prompts, given their cost."""
        if not contest.cells[0].is_generation or tuning.is_about_variety(contest.metric, contest.cells[0].kind):
            return
        for cells in group_by(contest.cells, lambda cell: cell.rivals_family).values():
            tested = [cell for cell in cells if contest.test_items(cell)]
            if not tested or not (items := contest.test_items(*tested)):
                continue
            all_costs = tuning.costs_of(cells)  # on the tuning items if some have only those, as when the run chose
            costs = {cell: all_costs[cell] for cell in tested}
            scores = {cell: contest.direction * cell.mean(contest.metric, items) for cell in tested}
            for ours in _contenders(contest, costs):
                cheaper, matching = tuning.rivals(ours, costs, scores.__getitem__)
                if cheaper and not matching:
                    self.too_costly[ours] = None
                if cheaper:
                    yield _test_at_equal_cost(contest, ours, cheaper, matching)


def _contenders(contest: Contest, costs: dict[Cell, float]) -> Iterator[Cell]:
    """Each method's chosen setting, and its best one at each other cost that an unguided setting has."""
    for method, grid in contest.tuned.grids.items():
        if (chosen := contest.tuned.chosen[method]).is_plain or chosen not in costs:
            continue
        found = [chosen]
        for cell in sorted((each for each in grid if each in costs), key=contest.tuned.score.__getitem__, reverse=True):
            if not any(_is_equal(costs[cell], costs[other]) for other in found) and any(
                other.guidance == "none" and other.method != method and _is_equal(costs[cell], cost)
                for other, cost in costs.items()
            ):
                found.append(cell)
        yield from found


def _is_equal(cost: float, other: float) -> bool:
    return max(cost, other) <= EQUAL_COST * min(cost, other)


def _test_at_equal_cost(contest: Contest, ours: Cell, cheaper: list[Cell], matching: Cell | None) -> Comparison:
    """The comparison that decides. The rivals are the best on the test items, which can only make a win harder."""
    best = Comparison(contest, ours, cheaper[0])
    if best.gain < 0 or matching is None:  # a loss is corrected for picking the best of several (Bonferroni)
        best.p = min(1, best.result.p * len(cheaper)) if best.gain < 0 else 1
        return best
    # A win must hold against both. So a cheaper rival alone never gives one.
    both = [best, Comparison(contest, ours, matching)]
    for each in both:
        each.p = each.result.p if each.gain > 0 else 1
    return max(both, key=lambda each: each.p)
