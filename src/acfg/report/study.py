"""Chooses each method's setting on the tuning items, and compares the chosen settings on the test items."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from acfg.errors import check_choice
from acfg.evals import stats, tuning
from acfg.evals.arms import MethodName, arm_title, guidance_label, sampler_label
from acfg.evals.old_folders import OLD_REPLIES, SHARED_DRAWS
from acfg.evals.tasks.task import JUDGE_METRIC, metric_label
from acfg.evals.tuning import EQUAL_COST, Tuning, common_items
from acfg.report.runs import Cell, cost_ratio
from acfg.util import group_by

NOT_GUIDED = "no step guided"
CONTROLS = ("static", "random")  # A-CFG is compared with these, and every other method with A-CFG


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


class Comparison:
    """A paired test of one setting (`ours`) against another (`theirs`), on the test items that both have."""

    def __init__(self, contest: Contest, ours: Cell, theirs: Cell, role: str = "baseline") -> None:
        """The `role` of `theirs` is "baseline", "other" method, or the same method in another "setting" or run."""
        self.contest, self.ours, self.theirs, self.role = contest, ours, theirs, role
        self.metric, self.is_rate, self.items = contest.metric, contest.is_rate, contest.test_items(ours, theirs)
        scores = [[cell.scores[self.metric][item] for item in self.items] for cell in (ours, theirs)]
        self.result, self.means = stats.compare(*scores), list(map(fmean, scores))
        self.gain, self.cost = self.result.difference * contest.direction, cost_ratio(ours, theirs)
        self.p = 1.0  # corrected for all the comparisons of its table
        self.items_needed: int | None = None
        # The cells whose answers come from an earlier release and could show a false difference, with their flaw.
        flaws = [SHARED_DRAWS] if ours.run is theirs.run else [SHARED_DRAWS, OLD_REPLIES]
        self.outdated = [(cell, flaw) for cell in (ours, theirs) for flaw in flaws if flaw in cell.flaws]

    @property
    def verdict(self) -> str:
        if self.p <= stats.ALPHA and not self.outdated:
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
        for c, p in zip(self.comparisons, stats.holm([c.result.p for c in self.comparisons]), strict=True):
            c.p = p
            if c.verdict == "cannot tell" and p > stats.ALPHA:
                test_fraction = 1 - tune if c.contest.tuning_items else 1
                c.items_needed = stats.items_needed(c.result, len(self.comparisons), test_fraction)
        self.too_costly: dict[Cell, None] = {}  # the settings whose cost no unguided one reached
        tests = [each for contest in self.contests for each in self._at_equal_cost(contest)]
        # These answer another question, so they have their own correction. It never overrules the first one.
        first = {(c.contest, frozenset((c.ours, c.theirs))): c.p for c in self.comparisons}
        for c, p in zip(tests, stats.holm([c.p for c in tests]), strict=True):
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
        has_no_test_items = not stored_splits and any(items >= set(common_items(grid, metric)) for grid in grids)
        if has_no_test_items or not tuned.is_possible:
            self.skipped.append(f"{task}, {metric}: too few items to split into tuning items and test items")
            return None
        for method, named in group_by((c for c in self.baselines if c in tuned.score), lambda c: c.method).items():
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
            both = f"{ours.title} and {theirs.title}"
            if not contest.test_items(ours, theirs):
                self.skipped.append(f"{task}, {metric}: {both} have no items in common")
                continue
            if unpaired := (ours.scores[metric].keys() ^ theirs.scores[metric].keys()) - contest.tuning_items:
                self.skipped.append(f"{task}: {len(unpaired)} items that only one of {both} has")
            yield Comparison(contest, ours, theirs, role)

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
        found, offered = [chosen], [cost for c, cost in costs.items() if c.guidance == "none" and c.method != method]
        for cell in sorted((each for each in grid if each in costs), key=contest.tuned.score.__getitem__, reverse=True):
            if _has_equal(costs[cell], offered) and not _has_equal(costs[cell], [costs[other] for other in found]):
                found.append(cell)
        yield from found


def _has_equal(cost: float, others: list[float]) -> bool:
    return any(max(cost, other) <= EQUAL_COST * min(cost, other) for other in others)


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


def find_baseline(label: str, cells: Sequence[Cell]) -> list[Cell]:
    """The cells that a printed label names."""
    wanted = " ".join(label.split()).removesuffix(" (as adaptive)")
    matches = [cell for cell in cells if wanted in _labels(cell) or wanted.rpartition(":")[2] == cell.guidance]
    if not matches:
        labels = [each for cell in cells for each in (cell.guidance, cell.name, cell.title)]
        check_choice("baseline", wanted, list(dict.fromkeys(labels)))
    if all(cell.has_only_tuning_items for cell in matches) and not all(cell.has_only_tuning_items for cell in cells):
        raise ValueError(f"the baseline {label} ran only on the tuning items: name a setting that tuning chose")
    return [cell for cell in matches if cell.method.given == wanted] or matches


def _labels(cell: Cell) -> set[str]:
    """All the labels under which a report may print this cell. A single run's table does not show the run's name."""
    labels = {cell.label, guidance_label(cell.arm), guidance_label(cell.arm, sampler_label(cell.arm["sampler"]))}
    for origin in ("", cell.method.origin):
        alone = MethodName.of(cell.arm, origin=origin)
        names = alone, alone._replace(settings=""), cell.method._replace(origin=origin)
        labels |= {arm_title(cell.arm, origin), *map(str, names), *(name.for_paper for name in names)}
    return {" ".join(label.split()) for label in labels}


class _Partners:
    """One model's chosen settings, by guidance and sampler, and then by their run and other settings."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells: dict[tuple[str, str], dict[tuple[str, str], Cell]] = {}
        for cell in cells:
            self.cells.setdefault((cell.guidance, cell.sampler), {}).setdefault(_group(cell), cell)

    def beside(self, cell: Cell, guidance: str, sampler: str) -> Cell | None:
        return self.cells.get((guidance, sampler), {}).get(_group(cell))

    def nearest(self, cell: Cell, guidance: str, sampler: str = "") -> Cell | None:
        """Prefer the same group, the same run, the same sampler settings, and the highest cost that is no higher."""

        def similarity(other: Cell) -> tuple[bool, bool, float, bool]:
            cost = cost_ratio(other, cell) or 0
            # On a likelihood task, a method with another sampler only repeats the plain one.
            is_plain = "sampler" not in other.run.results["settings"].get("methods", {}).get(other.method.given, {})
            return other.family == cell.family, other.settings == cell.settings, cost * (cost <= EQUAL_COST), is_plain

        candidates = self.cells.get((guidance, sampler), {}).values()
        return self.beside(cell, guidance, sampler) or max(candidates, key=similarity, default=None)

    def baseline(self, cell: Cell, guidance: str) -> Cell | None:
        """The nearest cell with this guidance: under the default sampler, or else under the first that ran."""
        if (guidance, "") in self.cells:
            return self.nearest(cell, guidance)
        return self.nearest(cell, guidance, next((sampler for name, sampler in self.cells if name == guidance), ""))


def _group(cell: Cell) -> tuple[str, str]:
    return cell.method.origin, cell.method.given or cell.method.settings


def pairs(cells: Sequence[Cell], baselines: Sequence[Cell], across_models: bool) -> Iterator[tuple[Cell, Cell, str]]:
    """Pairs of one task's chosen settings, each with the role of the second. No two are compared twice."""
    seen, named = set(), set(baselines)
    for peers in group_by(cells, lambda cell: across_models or _model_of(cell)).values():
        offered = peers
        if baselines:  # on a task that the label's sampler settings do not affect, its guidance stands for it
            offered = [c for c in peers if c in named] or [c for c in peers if c.guidance == baselines[0].guidance]
        partners = _Partners(offered)
        for cell in peers:
            wanted = _against_named(cell, partners) if baselines else _against_defaults(cell, partners)
            for other, role in wanted:
                if other and other is not cell and (both := frozenset((cell, other))) not in seen:
                    seen.add(both)
                    yield cell, other, role


def _against_named(cell: Cell, partners: _Partners) -> Iterator[tuple[Cell | None, str]]:
    for guidance in dict.fromkeys(guidance for guidance, _ in partners.cells):
        other = partners.beside(cell, guidance, cell.sampler)
        yield other if other and other is not cell else partners.baseline(cell, guidance), "baseline"


def _against_defaults(cell: Cell, partners: _Partners) -> Iterator[tuple[Cell | None, str]]:
    """No guidance and A-CFG, and the same method in its first setting."""
    guidance, sampler, is_named = cell.guidance, cell.sampler, bool(cell.method.given)
    yield (baseline := partners.baseline(cell, "none")), "baseline"
    if guidance != "none":
        yield partners.nearest(cell, "none", sampler), "other"  # what the guidance adds to its sampler
    for control in CONTROLS if guidance == "adaptive" and not is_named else ():
        yield partners.beside(cell, control, sampler), "other"
    if baseline is not cell and (is_named or guidance not in CONTROLS):
        is_own = guidance not in ("none", "adaptive")
        yield (is_own and partners.nearest(cell, "adaptive", sampler)) or partners.nearest(cell, "adaptive"), "other"
    first = next(iter(partners.cells[guidance, sampler].values()))
    if is_named:
        yield first, "baseline" if cell.is_plain and cell.is_generation else "other"
    yield first, "setting"


def _model_of(cell: Cell) -> str:
    """Wrapped models match by name, since a callable has no hash."""
    results = cell.run.results
    return cell.model if results.get("loading", {}).get("model", True) else results["model"]["name"]
