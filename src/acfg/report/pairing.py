"""Decides which settings are compared with which."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acfg.evals.labels import MethodName, arm_title, guidance_label, sampler_label
from acfg.evals.tuning import EQUAL_COST
from acfg.report.runs import Cell, cost_ratio, group_by
from acfg.util.checks import check_choice

CONTROLS = ("static", "random")  # A-CFG is compared with these, and every other method with A-CFG


class Pair(NamedTuple):
    ours: Cell
    theirs: Cell
    role: str  # of `theirs`: "baseline", "other" method, or the same method with another "setting" or in another run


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

    def first(self, guidance: str, sampler: str) -> Cell:
        return next(iter(self.cells[guidance, sampler].values()))

    def baseline(self, cell: Cell, guidance: str) -> Cell | None:
        """The nearest cell with this guidance: under the default sampler, or else under the first that ran."""
        if (guidance, "") in self.cells:
            return self.nearest(cell, guidance)
        return self.nearest(cell, guidance, next((sampler for name, sampler in self.cells if name == guidance), ""))


def _group(cell: Cell) -> tuple[str, str]:
    return cell.method.origin, cell.method.given or cell.method.settings


def pairs(cells: Sequence[Cell], baselines: Sequence[Cell], across_models: bool) -> Iterator[Pair]:
    """Pair the chosen settings of one task. Two settings are compared at most once."""
    seen, named = set(), set(baselines)
    for peers in group_by(cells, lambda cell: across_models or _model_of(cell)).values():
        partners = _Partners(peers)
        if baselines:  # on a task that the label's sampler settings do not affect, its guidance stands for it
            partners = _Partners(
                [c for c in peers if c in named] or [c for c in peers if c.guidance == baselines[0].guidance]
            )
        for cell in peers:
            wanted = _against_named(cell, partners) if baselines else _against_defaults(cell, partners)
            for other, role in wanted:
                if other and other is not cell and (both := frozenset((cell, other))) not in seen:
                    seen.add(both)
                    yield Pair(cell, other, role)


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
    if is_named:
        yield partners.first(guidance, sampler), "baseline" if cell.is_plain and cell.is_generation else "other"
    yield partners.first(guidance, sampler), "setting"


def _model_of(cell: Cell) -> str:
    """Wrapped models match by name, since a callable has no hash."""
    results = cell.run.results
    return cell.model if results.get("loading", {}).get("model", True) else results["model"]["name"]
