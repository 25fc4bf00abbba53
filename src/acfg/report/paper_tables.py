"""The tables for a paper: the main one, and a grid of scores for each tuned method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from acfg.evals.arms import MethodName, arm_title, guidance_label
from acfg.evals.tasks.open_ended import perplexity
from acfg.evals.tasks.task import JUDGE_METRIC, metric_label
from acfg.evals.tuning import common_items
from acfg.report.runs import Cell, cost_ratio
from acfg.report.study import Comparison, Contest, Study
from acfg.report.tables import Bold, Table, format_score
from acfg.report.verdicts import holm_note
from acfg.util import group_by

MARKS = {"better": "↑", "worse": "↓"}
SUBSET, UNTESTED = "*", "†"


@dataclass
class _Benchmark:
    """One model's scores on a task, by one metric."""

    task: str
    metric: str
    direction: int
    cells: dict[MethodName, Cell]
    tuning_items: set[str] | None  # None if the metric has no paired test; the run's stored scores are used then

    @cached_property
    def items(self) -> list[str]:
        """The test items that all its settings ran on."""
        if self.tuning_items is None:
            return list(min(self.cells.values(), key=lambda cell: len(cell.offsets)).offsets)
        shared = common_items(list(self.cells.values()), _tested_metric(self.metric))
        return [item for item in shared if item not in self.tuning_items]

    @property
    def is_rate(self) -> bool:
        return all(self.metric in cell.rates for cell in self.cells.values())

    @property
    def is_subset(self) -> bool:
        return any(row["subset"] for cell in self.cells.values() for row in cell.rows)

    def of_model(self, model: str) -> "_Benchmark":
        cells = {method: cell for method, cell in self.cells.items() if cell.model == model}
        if len({method.origin for method in cells}) == 1:  # the run's name was needed only between models
            cells = {method._replace(origin=""): cell for method, cell in cells.items()}
        return replace(self, cells=cells)

    def cell(self, method: MethodName) -> Cell | None:
        """A method's cell. Sampler settings do not affect a likelihood task, so all their rows share its cell."""
        shared = self.cells.get(method._replace(sampler="", settings=""))
        return self.cells.get(method, shared if shared and not shared.is_generation else None)

    def score(self, method: MethodName) -> float | None:
        if not (cell := self.cell(method)) or not (items := self.items):
            return None
        if self.tuning_items is not None and self.metric == "gen_ppl":
            # Each item stores (loss, tokens), or a list of such pairs for several samples.
            scores = [score for item in items for record in cell.records(item) for score in record["scores"]]
            values = [score["value"] for score in scores if score["metric"] == "gen_ppl"]
            return perplexity([pair for each in values for pair in (each if isinstance(each[0], list) else [each])])
        if self.tuning_items is not None:
            return fmean(cell.scores[self.metric][item] for item in items)
        rows = [row for row in cell.rows if metric_label(row) == self.metric]  # one for each level
        if not rows or any(row["value"] is None for row in rows):
            return None
        return fmean([row["value"] for row in rows], [row["n"] for row in rows])

    def cost(self, method: MethodName, base: MethodName) -> float | None:
        ours, theirs = self.cell(method), self.cell(base) or self.cell(base._replace(sampler="", settings=""))
        return cost_ratio(ours, theirs) if ours and theirs else None


def _tested_metric(metric: str) -> str:
    """The metric that the paired test uses. Perplexity is not a mean over items, so the judge's score replaces it."""
    return JUDGE_METRIC if metric == "gen_ppl" else metric


def main_tables(study: Study) -> list[Table]:
    """A row for each method and a column for each benchmark, with the models one below another."""
    columns = list(_benchmarks(study))
    names = _model_names([cell for each in columns for cell in each.cells.values()])
    if not names:
        return []
    has_several_models = len(names) > 1
    header = ["Model", "Method"] if has_several_models else ["Method"]
    header += [_heading(each, columns) for each in columns]
    by_model = {model: [each.of_model(model) for each in columns] for model in names}
    first_metrics = [i for i, each in enumerate(columns) if all(each.task != other.task for other in columns[:i])]
    are_rates = all(columns[i].is_rate and columns[i].direction == 1 for i in first_metrics)
    has_average = len(first_metrics) > 1 and are_rates
    rows, notes = [], [_column_notes(columns)]
    for model, benchmarks in by_model.items():
        model_rows = _rows(benchmarks, first_metrics, has_average, study)
        note = _model_notes([each for each in benchmarks if each.cells])
        if has_several_models:
            model_rows = [[names[model] if i == 0 else "", *row] for i, row in enumerate(model_rows)]
            note = f"{names[model]}. {note}"
        rows += model_rows
        notes.append(note)
    if has_average and len(first_metrics) < len(columns):
        notes.append("The average uses each benchmark's first metric.")
    notes += _mark_notes([each for model_rows in by_model.values() for each in model_rows if each.cells], study)
    header += ["Average", "Cost"] if has_average else ["Cost"]
    title = f"Guidance on {', '.join(names.values())}"
    return [Table(title, header, rows, [" ".join(notes)], numeric_from=header.index("Method") + 1)]


def _benchmarks(study: Study) -> Iterator[_Benchmark]:
    contests = group_by((each for each in study.contests if each.chosen), lambda each: each.task)
    cells = [cell for cell in study.cells if not cell.has_only_tuning_items]
    rows = {(cell.task, metric_label(row)): row for cell in cells for row in cell.rows}
    for (task, metric), row in rows.items():
        direction = 1 if row["higher_is_better"] else -1
        if tested := [each for each in contests.get(task, []) if each.metric == _tested_metric(metric)]:
            yield from (_Benchmark(task, metric, direction, each.chosen, each.tuning_items) for each in tested)
        elif task in contests:
            yield _Benchmark(task, metric, direction, contests[task][0].chosen, None)
        else:  # tuning could not choose, so each setting of a grid has its own row
            grids = group_by((cell for cell in cells if cell.task == task), lambda cell: cell.method)
            every = {MethodName(c.title) if len(grid) > 1 else c.method: c for grid in grids.values() for c in grid}
            yield _Benchmark(task, metric, direction, every, None)


def _model_names(cells: list[Cell]) -> dict[str, str]:
    """Each model's name, by fingerprint. If two models have the same name, the run's name is added."""
    runs = {cell.model: cell.run for cell in reversed(cells)}
    names = {model: runs[model].results["model"]["name"] for model in dict.fromkeys(cell.model for cell in cells)}
    repeated = [name for name in names.values() if list(names.values()).count(name) > 1]
    return {model: f"{name} ({runs[model].name})" if name in repeated else name for model, name in names.items()}


def _heading(column: _Benchmark, columns: list[_Benchmark]) -> str:
    cells = column.cells.values()
    levels = sorted({level for cell in cells for level in cell.levels})
    heading = column.task + (f":{','.join(map(str, levels))}" if levels else "")
    if sum(other.task == column.task for other in columns) > 1:
        heading += f" {column.metric}"
    if sum((other.task, other.metric) == (column.task, column.metric) for other in columns) > 1:
        heading += f" as graded in {next(iter(cells)).run.name}"
    return heading + (SUBSET if column.is_subset else "") + (UNTESTED if column.tuning_items is None else "")


def _rows(benchmarks: list[_Benchmark], firsts: list[int], has_average: bool, study: Study) -> list[list[str]]:
    """One model's rows. `firsts` are the columns that hold a task's first metric."""
    methods, tests, first_metrics = _row_methods(benchmarks), _marked(study), [benchmarks[i] for i in firsts]
    marks = {(c.metric, c.ours): MARKS.get(c.verdict, "") for c in tests}
    columns = [[method.for_paper for method in methods]]
    for each in benchmarks:
        metric = _tested_metric(each.metric)
        own_marks = [marks.get((metric, cell), "") if cell else "" for cell in map(each.cell, methods)]
        columns.append(_format_column(each.is_rate, list(map(each.score, methods)), each.direction, own_marks))
    if has_average:
        scores = [[each.score(method) for each in first_metrics] for method in methods]
        averages = [None if None in row else _mean(row) for row in scores]
        columns.append(_format_column(True, averages, 1, [""] * len(methods)))
    against = {c.theirs for c in tests}
    base = max(methods, key=lambda method: sum(each.cell(method) in against for each in benchmarks))
    costs = [_mean([each.cost(method, base) for each in first_metrics]) for method in methods]
    columns.append(["" if cost is None else f"{cost:.2f}×" for cost in costs])  # noqa: RUF001
    return [list(row) for row in zip(*columns, strict=True)]


def _row_methods(benchmarks: list[_Benchmark]) -> list[MethodName]:
    """The table's rows. A method is left out if all its scores already appear in the rows of sampler settings."""
    methods = list(dict.fromkeys(method for each in benchmarks for method in each.cells))
    with_sampler = {method for method in methods if method.sampler or method.settings}
    already_shown = {each.cell(method) for each in benchmarks for method in with_sampler}
    not_shown = {method for each in benchmarks for method, cell in each.cells.items() if cell not in already_shown}
    return [method for method in methods if method in with_sampler or method in not_shown]


def _format_column(is_rate: bool, scores: list[float | None], direction: int, marks: list[str]) -> list[str]:
    """Format a column. All scores that print the same as the best one are bold, unless that would be every score."""
    texts = ["" if score is None else format_score(is_rate, score) for score in scores]
    best = None
    if len(set(texts) - {""}) > 1:
        best = max((direction * score, text) for score, text in zip(scores, texts, strict=True) if score is not None)[1]
    return [Bold(text + mark) if text == best else text + mark for text, mark in zip(texts, marks, strict=True)]


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _marked(study: Study) -> list[Comparison]:
    return [c for c in study.comparisons if c.role == "baseline" and c.ours.model == c.theirs.model]


def _chosen_setting(method: MethodName, cell: Cell) -> str:
    """What the method's name does not say about the cell."""
    if method.given:
        return arm_title(cell.arm | {"method": ""}).removeprefix(" (").removesuffix(")")
    alone = MethodName.of(cell.arm)
    rest = [own for own, shown in ((alone.sampler, method.sampler), (alone.settings, method.settings)) if own != shown]
    return " ".join(filter(None, [guidance_label(cell.arm | {"guidance": ""}).strip(), *rest]))


def _column_notes(columns: list[_Benchmark]) -> str:
    notes = [f"Metrics: {', '.join(dict.fromkeys(each.metric for each in columns))}."]
    if any(each.is_subset for each in columns):
        notes.append(f"{SUBSET} A subset of the benchmark.")
    if any(each.tuning_items is None for each in columns):
        notes.append(f"{UNTESTED} On all items, including the tuning items, and without a significance test.")
    return " ".join(notes)


def _model_notes(benchmarks: list[_Benchmark]) -> str:
    tested = [each for each in benchmarks if each.tuning_items is not None]
    counts = {each.task: len(each.items) for each in (*benchmarks, *reversed(tested))}
    notes = [f"Items: {', '.join(f'{task} {count:,}' for task, count in counts.items())}."]
    settings: dict[MethodName, dict[str, list[str]]] = {}  # for each method and setting, where it was used
    for each in benchmarks:
        has_several = sum(other.task == each.task for other in benchmarks) > 1
        for method, cell in each.cells.items():
            if setting := _chosen_setting(method, cell):
                where = f"{each.task} {each.metric}" if has_several else each.task
                settings.setdefault(method, {}).setdefault(setting, []).append(where)
    for method, used in settings.items():
        places = [setting if len(used) == 1 else f"{setting} on {', '.join(where)}" for setting, where in used.items()]
        notes.append(f"{method.for_paper}: {'; '.join(places)}.")
    return " ".join(notes)


def _mark_notes(benchmarks: list[_Benchmark], study: Study) -> list[str]:
    cells, notes = [cell for each in benchmarks for cell in each.cells.values()], []
    if any(each.tuning_items for each in benchmarks):
        notes.append("Settings were chosen on separate tuning items.")
    if any(cell.by_seed for cell in cells):
        notes.append("Scores are means over seeds.")
    notes.append("The best score is in bold.")
    if tests := _marked(study):
        names = dict.fromkeys(c.theirs.method._replace(origin="") for c in tests)
        against = next(iter(names)).for_paper
        if len(names) > 1:
            kinds = dict.fromkeys(name._replace(settings="").for_paper for name in names)
            against = f"{' or '.join(kinds)} at the same or the nearest settings"
        test = f"a paired test (p at most 0.05 after {holm_note(study.comparisons)})"
        notes.append(f"↑ and ↓: better and worse than {against} in {test}.")
        sizes = {(each.task, len(each.items)) for each in benchmarks}
        if any((c.ours.task, len(c.items)) not in sizes for c in tests):
            notes.append("Each test uses all the items that its two methods share.")
    has_tokens = all(cell.cost.get("network_tokens") is not None for cell in cells)
    unit = "tokens through the network" if has_tokens else "function evaluations"
    return [*notes, f"Cost is the ratio of {unit}, averaged over the method's benchmarks."]


class Entry(NamedTuple):
    text: str
    shade: float  # the score's distance from the reference score, scaled to between -1 and 1
    is_chosen: bool


class Grid(NamedTuple):
    """A tuned method's scores: a row for each scale, and a column for its other options (usually rho)."""

    title: str
    items: str  # says which items were scored
    reference: str  # says what the reference score is
    columns: list[str]
    rows: dict[str, dict[str, Entry]]

    def table(self) -> Table:
        """The grid as a table, transposed so that each scale is a column, which fits a printed page better."""
        scales, rows = list(self.rows), []
        for column in self.columns:
            entries = [self.rows[scale].get(column) for scale in scales]
            cells = ["" if each is None else Bold(each.text) if each.is_chosen else each.text for each in entries]
            rows.append([column or "score", *cells])
        note = f"On {self.items}; {self.reference}. The chosen setting is in bold."
        header = ["w" if any(scales) else "", *(scale or "score" for scale in scales)]
        return Table(self.title, header, rows, [note], numeric_from=1)


def build_grid(contest: Contest, grid: list[Cell]) -> Grid:
    metric, method, is_rate = contest.metric, grid[0].method, contest.is_rate
    common = common_items(grid, metric)
    scores = {cell: cell.mean(metric, common) for cell in grid}
    plain = contest.tuned.grids.get(method._replace(guidance="none"), [])
    unguided = [cell.mean(metric, common) for cell in plain if cell.scores[metric].keys() >= set(common)]
    reference = max(unguided, key=lambda score: contest.direction * score) if unguided else fmean(scores.values())
    largest_distance = max(abs(score - reference) for score in scores.values()) or 1
    rows: dict[str, dict[str, Entry]] = {}
    varies = {key: len({str(cell.arm[key]) for cell in grid}) > 1 for key in ("guidance", "sampler")}
    for cell in sorted(grid, key=lambda cell: (cell.arm["scale"] or 0, cell.arm["rho"] or 0)):
        ramp = "" if cell.arm["final_scale"] is None else f" ramp to {cell.arm['final_scale']:g}"
        shown = cell.arm["guidance"] if varies["guidance"] else ""
        column = guidance_label(cell.arm | {"guidance": shown, "scale": None}) + ramp
        if varies["sampler"]:
            column += f" {cell.arm['sampler_name']} {MethodName.of(cell.arm | {'is_named': False}).settings}"
        row = rows.setdefault("" if cell.arm["scale"] is None else f"{cell.arm['scale']:g}", {})
        shade, is_chosen = (scores[cell] - reference) / largest_distance, cell is contest.tuned.chosen[method]
        row[" ".join(column.split())] = Entry(format_score(is_rate, scores[cell]), shade, is_chosen)
    count = len(common)
    return Grid(
        f"{contest.task}, {metric}: {method}",
        f"the {count} tuning items" if contest.tuning_items >= set(common) else f"all {count} items",
        f"{'no guidance scores' if unguided else 'the mean score is'} {format_score(is_rate, reference)}",
        list(dict.fromkeys(column for row in rows.values() for column in row)),
        rows,
    )
