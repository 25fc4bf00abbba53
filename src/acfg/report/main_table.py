"""The table for a paper: methods down, benchmarks across. Each model has its own."""

from dataclasses import dataclass
from statistics import fmean

from acfg.report.labels import with_interval
from acfg.report.runs import Cell
from acfg.report.study import Arm, Final, Study, common_items, cost_ratio
from acfg.report.tables import Strong, Table

NAMES = {
    "none": "No guidance",
    "static": "Static CFG",
    "adaptive": "A-CFG",
    "random": "Random re-masking",
    "shallow": "Shallow",
    "short": "Short context",
    "negative": "Negative prompt",
    "model": "Weak model",
}
MARKS = {"better": "↑", "worse": "↓"}


@dataclass
class _Benchmark:
    """One model's part of a `Final`, on the held-out items that all its settings ran on."""

    final: Final
    cells: dict[Arm, Cell]
    items: list[str]

    @classmethod
    def of(cls, final: Final, model: str) -> "_Benchmark":
        cells = {arm: cell for arm, cell in final.chosen.items() if cell.model == model}
        if len({variant for variant, _ in cells}) == 1:  # it only told this model's run from another's
            cells = {("", name): cell for (_, name), cell in cells.items()}
        shared = common_items(list(cells.values()), final.metric) if cells else []
        return cls(final, cells, [item for item in shared if item not in final.set_aside])

    def cell(self, arm: Arm) -> Cell | None:
        """The sampler's settings do not concern a likelihood, so its score stands in the row of each."""
        plain = self.cells.get(("", arm[1]))
        is_shared = plain and not plain.writes and arm[0] in plain.run.sampler_labels()
        return plain if is_shared else self.cells.get(arm)

    def score(self, arm: Arm) -> float | None:
        cell = self.cell(arm)
        return fmean(cell.scores[self.final.metric][item] for item in self.items) if cell and self.items else None

    def cost(self, arm: Arm, base: Arm) -> float | None:
        ours, theirs = self.cell(arm), self.cell(base)
        return cost_ratio(ours, theirs) if ours and theirs else None


def main_tables(study: Study) -> list[Table]:
    names = {cell.model: cell.run.results["model"]["name"] for final in study.finals for cell in final.chosen.values()}
    tables = []
    for model, name in names.items():
        benchmarks = [_Benchmark.of(final, model) for final in study.finals]
        tables.append(_table(f"Guidance on {name}", [each for each in benchmarks if each.cells], study))
    return tables


def _table(title: str, benchmarks: list[_Benchmark], study: Study) -> Table:
    arms = _arms(benchmarks)
    firsts = list({each.final.task: each for each in reversed(benchmarks)}.values())  # of each one's metrics
    marks: dict[tuple[str, Cell | None], str] = {
        (c.metric, c.ours): MARKS.get(c.verdict, "") for c in study.comparisons if study.is_main(c)
    }
    header, columns = ["Method"], [list(map(_method, arms))]
    for each in benchmarks:
        task, metric = each.final.task, each.final.metric
        header.append(task if sum(other.final.task == task for other in benchmarks) == 1 else f"{task} {metric}")
        own_marks = [marks.get((metric, each.cell(arm)), "") for arm in arms]
        columns.append(_column(each.final.is_rate, list(map(each.score, arms)), each.final.direction, own_marks))

    notes = _notes(benchmarks, study)
    if len(firsts) > 1 and all(each.final.is_rate and each.final.direction == 1 for each in firsts):
        scores = [[each.score(arm) for each in firsts] for arm in arms]
        header.append("Average")
        averages = [None if None in own else _mean(own) for own in scores]
        columns.append(_column(True, averages, 1, [""] * len(arms)))
        if len(firsts) < len(benchmarks):
            notes.append("The average is of each benchmark's first metric.")
    base = next((arm for arm in arms if arm[1] == study.reference), arms[0])
    costs = [_mean([each.cost(arm, base) for each in firsts]) for arm in arms]
    header.append("Cost")
    columns.append(["" if cost is None else f"{cost:.2f}×" for cost in costs])  # noqa: RUF001
    return Table(title, header, [list(row) for row in zip(*columns, strict=True)], [" ".join(notes)], numeric_from=1)


def _arms(benchmarks: list[_Benchmark]) -> list[Arm]:
    """Without those whose scores already stand in the rows of the sampler's settings."""
    arms = list(dict.fromkeys(arm for each in benchmarks for arm in each.cells))
    varied = [arm for arm in arms if arm[0]]
    placed = {each.cell(arm) for each in benchmarks for arm in varied}
    return [
        arm
        for arm in arms
        if arm in varied or any(arm in each.cells and each.cells[arm] not in placed for each in benchmarks)
    ]


def _method(arm: Arm) -> str:
    variant, name = arm
    return f"{NAMES.get(name, name)} ({variant})" if variant else NAMES.get(name, name)


def _column(is_rate: bool, scores: list[float | None], direction: int, marks: list[str]) -> list[str]:
    """Scores that are printed alike are all bold, or none is."""
    present = [direction * score for score in scores if score is not None]
    best = with_interval(is_rate, direction * max(present), None, None) if len(present) > 1 else None
    cells = []
    for score, mark in zip(scores, marks, strict=True):
        if score is None:
            cells.append("")
        elif (text := with_interval(is_rate, score, None, None)) == best:
            cells.append(Strong(text + mark))
        else:
            cells.append(text + mark)
    return cells


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _notes(benchmarks: list[_Benchmark], study: Study) -> list[str]:
    cells = [cell for each in benchmarks for cell in each.cells.values()]
    metrics = ", ".join(dict.fromkeys(each.final.metric for each in benchmarks))
    counts = ", ".join(dict.fromkeys(f"{each.final.task} {len(each.items):,}" for each in benchmarks))
    notes = [f"Metrics: {metrics}. Items: {counts}."]
    if any(each.final.set_aside for each in benchmarks):
        notes.append("Settings were chosen on other items.")
    if any(cell.by_seed for cell in cells):
        notes.append("Scores are means over seeds.")
    notes.append("The best is in bold.")
    if tests := [c for c in study.comparisons if study.is_main(c) and c.ours in cells]:
        notes.append(
            f"↑ and ↓: better and worse than {_method(('', study.reference))} in a paired test, at a p of at most 0.05 "
            f"after Holm's correction for the number of comparisons, {len(study.comparisons)}."
        )
        sizes = {(each.final.task, len(each.items)) for each in benchmarks}
        if any((c.ours.task, len(c.items)) not in sizes for c in tests):
            notes.append("A test takes all the items that its two methods share.")
    unit = "tokens through" if all(cell.cost.get("network_tokens") is not None for cell in cells) else "passes of"
    return [*notes, f"Cost is in {unit} the network, averaged over the method's benchmarks."]
