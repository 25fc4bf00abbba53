"""The table for a paper: methods down, benchmarks across. Several models stand one below the other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from acfg.evals.tasks.task import JUDGED
from acfg.report.labels import NAMES, guidance_label, metric_label, sampler_label, with_interval
from acfg.report.runs import Cell
from acfg.report.study import Arm, Study, common_items, cost_ratio
from acfg.report.tables import Strong, Table

MARKS = {"better": "↑", "worse": "↓"}
SUBSET, UNTESTED = "*", "†"


@dataclass
class _Benchmark:
    """One model's scores on a task, by one metric."""

    task: str
    metric: str
    direction: int
    cells: dict[Arm, Cell]
    set_aside: set[str] | None  # the tuning items. None if there is no paired test, and only the run's own scores

    @cached_property
    def items(self) -> list[str]:
        """The held-out ones that all its settings ran on."""
        if self.set_aside is None:
            return list(min(self.cells.values(), key=lambda cell: len(cell.offsets)).offsets)
        shared = common_items(list(self.cells.values()), _tested(self.metric))
        return [item for item in shared if item not in self.set_aside]

    @property
    def is_rate(self) -> bool:
        return all(self.metric in cell.rates for cell in self.cells.values())

    def of_model(self, model: str) -> "_Benchmark":
        cells = {arm: cell for arm, cell in self.cells.items() if cell.model == model}
        if len(origins := {cell.origin for cell in cells.values()}) == 1:  # it only told this model from another
            (origin,) = origins
            cells = {(group.removeprefix(origin).strip(), name): cell for (group, name), cell in cells.items()}
        return replace(self, cells=cells)

    def cell(self, arm: Arm) -> Cell | None:
        """The sampler's settings do not concern a likelihood, so its score stands in the row of each."""
        plain = self.cells.get(("", arm[1]))
        is_shared = plain and not plain.writes and arm[0] in plain.run.sampler_labels()
        return plain if is_shared else self.cells.get(arm)

    def score(self, arm: Arm) -> float | None:
        if not (cell := self.cell(arm)) or not (items := self.items):
            return None
        if self.set_aside is not None and self.metric == "gen_ppl":
            return _perplexity(cell, items)
        if self.set_aside is not None:
            return fmean(cell.scores[self.metric][item] for item in items)
        rows = [row for row in cell.rows if metric_label(row) == self.metric]  # one for each level
        if not rows or any(row["value"] is None for row in rows):
            return None
        return fmean([row["value"] for row in rows], [row["n"] for row in rows])

    def cost(self, arm: Arm, base: Arm) -> float | None:
        ours, theirs = self.cell(arm), self.cell(base) or self.cell(("", base[1]))
        return cost_ratio(ours, theirs) if ours and theirs else None


def _tested(metric: str) -> str:
    return JUDGED if metric == "gen_ppl" else metric


def _perplexity(cell: Cell, items: list[str]) -> float:
    """An item's stored score is its loss and its number of tokens, or a list of those for several samples."""
    scores = [score for item in items for record in cell.records(item) for score in record["scores"]]
    pairs = [np.reshape(score["value"], (-1, 2)) for score in scores if score["metric"] == "gen_ppl"]
    loss, tokens = np.concatenate(pairs).sum(0)
    return math.exp(loss / tokens)


def main_tables(study: Study) -> list[Table]:
    columns = list(_benchmarks(study))
    names = _model_names([cell for each in columns for cell in each.cells.values()])
    if not names:
        return []
    header = ["Model"] * (len(names) > 1) + ["Method", *(_heading(each, columns) for each in columns)]
    by_model = {model: [each.of_model(model) for each in columns] for model in names}
    firsts = [i for i, each in enumerate(columns) if all(each.task != other.task for other in columns[:i])]
    has_average = len(firsts) > 1 and all(columns[i].is_rate and columns[i].direction == 1 for i in firsts)
    rows, notes = [], [_about_columns(columns)]
    for model, benchmarks in by_model.items():
        own = _rows(benchmarks, [benchmarks[i] for i in firsts], has_average, study)
        lead = f"{names[model]}. " if len(names) > 1 else ""
        rows += [[names[model] if i == 0 else ""] * (len(names) > 1) + row for i, row in enumerate(own)]
        notes.append(lead + _about_model([each for each in benchmarks if each.cells]))
    if has_average and len(firsts) < len(columns):
        notes.append("The average is of each benchmark's first metric.")
    notes += _about_marks([each for own in by_model.values() for each in own if each.cells], study)
    header += ["Average"] * has_average + ["Cost"]
    title = f"Guidance on {', '.join(names.values())}"
    return [Table(title, header, rows, [" ".join(notes)], numeric_from=header.index("Method") + 1)]


def _benchmarks(study: Study) -> Iterator[_Benchmark]:
    finals = {(final.task, final.metric): final for final in study.finals}
    cells = [cell for cell in study.cells if not cell.has_tuning_items_alone]
    rows = {(cell.task, metric_label(row)): row for cell in cells for row in cell.rows}
    for (task, metric), row in rows.items():
        direction = 1 if row["higher_is_better"] else -1
        if final := finals.get((task, _tested(metric))):
            yield _Benchmark(task, metric, direction, final.chosen, final.set_aside)
        elif lead := next((final for final in study.finals if final.task == task), None):
            yield _Benchmark(task, metric, direction, lead.chosen, None)
        else:
            yield _Benchmark(task, metric, direction, _unchosen([cell for cell in cells if cell.task == task]), None)


def _unchosen(cells: list[Cell]) -> dict[Arm, Cell]:
    """Where nothing could choose among a grid's settings, each has a row."""
    arms = [(cell.variant, cell.guidance["guidance"]) for cell in cells]
    return {
        (f"{variant} {_options(cell)}".strip() if arms.count((variant, name)) > 1 else variant, name): cell
        for (variant, name), cell in zip(arms, cells, strict=True)
    }


def _model_names(cells: list[Cell]) -> dict[str, str]:
    """By fingerprint. Models of one name, as with and without an adapter, also get their run's."""
    runs = {cell.model: cell.run for cell in reversed(cells)}
    names = {model: runs[model].results["model"]["name"] for model in dict.fromkeys(cell.model for cell in cells)}
    repeated = [name for name in names.values() if list(names.values()).count(name) > 1]
    return {model: f"{name} ({runs[model].name})" if name in repeated else name for model, name in names.items()}


def _heading(column: _Benchmark, columns: list[_Benchmark]) -> str:
    cells = column.cells.values()
    levels = sorted({level for cell in cells for level in cell.levels if level is not None})
    heading = column.task + (f":{','.join(map(str, levels))}" if levels else "")
    if sum(other.task == column.task for other in columns) > 1:
        heading += f" {column.metric}"
    return heading + SUBSET * _is_subset(column) + UNTESTED * (column.set_aside is None)


def _is_subset(column: _Benchmark) -> bool:
    return any(row["subset"] for cell in column.cells.values() for row in cell.rows)


def _rows(benchmarks: list[_Benchmark], firsts: list[_Benchmark], has_average: bool, study: Study) -> list[list[str]]:
    arms = _arms(benchmarks)
    marks = {(c.metric, c.ours): MARKS.get(c.verdict, "") for c in study.comparisons if study.is_main(c)}
    columns = [list(map(_method, arms))]
    for each in benchmarks:
        own_marks = [marks.get((_tested(each.metric), cell), "") if cell else "" for cell in map(each.cell, arms)]
        columns.append(_column(each.is_rate, list(map(each.score, arms)), each.direction, own_marks))
    if has_average:
        scores = [[each.score(arm) for each in firsts] for arm in arms]
        columns.append(_column(True, [None if None in own else _mean(own) for own in scores], 1, [""] * len(arms)))
    base = max(arms, key=lambda arm: (arm[1] == study.reference, arm[0] == study.reference_variant))
    costs = [_mean([each.cost(arm, base) for each in firsts]) for arm in arms]
    columns.append(["" if cost is None else f"{cost:.2f}×" for cost in costs])  # noqa: RUF001
    return [list(row) for row in zip(*columns, strict=True)]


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
    group, name = arm
    return f"{NAMES.get(name, name)} ({group})" if group else NAMES.get(name, name)


def _column(is_rate: bool, scores: list[float | None], direction: int, marks: list[str]) -> list[str]:
    """Scores that are printed alike are all bold, or none is. Where all are alike, none is best."""
    texts = ["" if score is None else with_interval(is_rate, score, None, None) for score in scores]
    best = None
    if len(set(texts) - {""}) > 1:
        best = max((direction * score, text) for score, text in zip(scores, texts, strict=True) if score is not None)[1]
    return [Strong(text + mark) if text == best else text + mark for text, mark in zip(texts, marks, strict=True)]


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _options(cell: Cell) -> str:
    return guidance_label(cell.guidance | {"guidance": ""}).strip()


def _about_columns(columns: list[_Benchmark]) -> str:
    notes = [f"Metrics: {', '.join(dict.fromkeys(each.metric for each in columns))}."]
    if any(map(_is_subset, columns)):
        notes.append(f"{SUBSET} A subset of the benchmark.")
    if any(each.set_aside is None for each in columns):
        notes.append(f"{UNTESTED} Over all items, tuning items included, and with no test of its own.")
    return " ".join(notes)


def _about_model(benchmarks: list[_Benchmark]) -> str:
    tested = [each for each in benchmarks if each.set_aside is not None]
    counts = {each.task: len(each.items) for each in (*benchmarks, *reversed(tested))}
    notes = [f"Items: {', '.join(f'{task} {count:,}' for task, count in counts.items())}."]
    settings: dict[Arm, dict[str, list[str]]] = {}  # for each method and setting, where it was used
    for each in benchmarks:
        has_several = sum(other.task == each.task for other in benchmarks) > 1
        for arm, cell in each.cells.items():
            sampler = sampler_label(cell.cost.get("sampler"))
            if setting := " ".join(part for part in (_options(cell), sampler) if part not in arm[0]):
                where = f"{each.task} {each.metric}" if has_several else each.task
                settings.setdefault(arm, {}).setdefault(setting, []).append(where)
    for arm, own in settings.items():
        places = [setting if len(own) == 1 else f"{setting} on {', '.join(where)}" for setting, where in own.items()]
        notes.append(f"{_method(arm)}: {'; '.join(places)}.")
    return " ".join(notes)


def _about_marks(benchmarks: list[_Benchmark], study: Study) -> list[str]:
    cells, notes = [cell for each in benchmarks for cell in each.cells.values()], []
    if any(each.set_aside for each in benchmarks):
        notes.append("Settings were chosen on other items.")
    if any(cell.by_seed for cell in cells):
        notes.append("Scores are means over seeds.")
    notes.append("The best is in bold.")
    if tests := [c for c in study.comparisons if study.is_main(c)]:
        against = _method((study.reference_variant, study.reference))
        notes.append(
            f"↑ and ↓: better and worse than {against} in a paired test, at a p of at most 0.05 "
            f"after Holm's correction for the number of comparisons, {len(study.comparisons)}."
        )
        sizes = {(each.task, len(each.items)) for each in benchmarks}
        if any((c.ours.task, len(c.items)) not in sizes for c in tests):
            notes.append("A test takes all the items that its two methods share.")
    unit = "tokens through" if all(cell.cost.get("network_tokens") is not None for cell in cells) else "passes of"
    return [*notes, f"Cost is in {unit} the network, averaged over the method's benchmarks."]
