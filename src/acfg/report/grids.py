"""A tuned method's scores as a grid: a row for each scale, and a column for its other options (usually rho)."""

from statistics import fmean
from typing import NamedTuple

from acfg.evals.labels import MethodName, format_score, guidance_label
from acfg.evals.tuning import common_items
from acfg.report.runs import Cell
from acfg.report.study import Contest
from acfg.report.tables import Bold, Table


class Entry(NamedTuple):
    text: str
    shade: float  # the score's distance from the reference score, scaled to between -1 and 1
    is_chosen: bool


class Grid(NamedTuple):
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
        return Table(
            self.title,
            ["w" if any(scales) else "", *(scale or "score" for scale in scales)],
            rows,
            [note],
            numeric_from=1,
        )


def build_grid(contest: Contest, grid: list[Cell]) -> Grid:
    metric, method, is_rate = contest.metric, grid[0].method, contest.is_rate
    common = common_items(grid, metric)
    scores = {cell: cell.mean(metric, common) for cell in grid}
    unguided = [
        cell.mean(metric, common)
        for cell in contest.tuned.grids.get(method._replace(guidance="none"), ())
        if cell.scores[metric].keys() >= set(common)
    ]
    reference = max(unguided, key=lambda score: contest.direction * score) if unguided else fmean(scores.values())
    largest_distance = max(abs(score - reference) for score in scores.values()) or 1
    rows: dict[str, dict[str, Entry]] = {}
    has_several_guidances, has_several_samplers = (
        len({str(cell.arm[key]) for cell in grid}) > 1 for key in ("guidance", "sampler")
    )
    for cell in sorted(grid, key=lambda cell: (cell.arm["scale"] or 0, cell.arm["rho"] or 0)):
        ramp = "" if cell.arm["final_scale"] is None else f" ramp to {cell.arm['final_scale']:g}"
        shown = cell.arm["guidance"] if has_several_guidances else ""
        column = guidance_label(cell.arm | {"guidance": shown, "scale": None}) + ramp
        if has_several_samplers:
            column += f" {cell.arm['sampler_name']} {MethodName.of(cell.arm | {'is_named': False}).settings}"
        entry = Entry(
            format_score(is_rate, scores[cell]),
            (scores[cell] - reference) / largest_distance,
            cell is contest.tuned.chosen[method],
        )
        rows.setdefault("" if cell.arm["scale"] is None else f"{cell.arm['scale']:g}", {})[" ".join(column.split())] = (
            entry
        )
    count = len(common)
    return Grid(
        f"{contest.task}, {metric}: {method}",
        f"the {count} tuning items" if contest.tuning_items >= set(common) else f"all {count} items",
        f"{'no guidance scores' if unguided else 'the mean score is'} {format_score(is_rate, reference)}",
        list(dict.fromkeys(column for row in rows.values() for column in row)),
        rows,
    )
