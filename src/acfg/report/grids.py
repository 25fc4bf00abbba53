"""A tuned guidance's scores as a grid: a row for each scale, and a column for its other options (usually rho)."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from acfg.report.labels import format_score, guidance_label
from acfg.report.runs import Cell
from acfg.report.study import TunedGrid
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
    rows: dict[float, dict[str, Entry]]

    def table(self) -> Table:
        """The grid as a table, transposed so that each scale is a column, which fits a printed page better."""
        scales, rows = list(self.rows), []
        for column in self.columns:
            entries = [self.rows[scale].get(column) for scale in scales]
            cells = ["" if each is None else Bold(each.text) if each.is_chosen else each.text for each in entries]
            rows.append([column or "score", *cells])
        note = f"On {self.items}; {self.reference}. The chosen setting is in bold."
        return Table(self.title, ["w", *(f"{scale:g}" for scale in scales)], rows, [note], numeric_from=1)


def build_grid(tuned: TunedGrid, cells: Sequence[Cell]) -> Grid:
    metric, first = tuned.metric, tuned.grid[0]
    is_rate = metric in first.rates
    scores = {cell: tuned.score(cell) for cell in tuned.grid}
    unguided = [
        tuned.score(cell)
        for cell in cells
        if (cell.task, cell.group, cell.guidance["guidance"]) == (first.task, first.group, "none")
        and cell.scores.get(metric, {}).keys() >= set(tuned.common)
    ]
    reference = max(unguided, key=lambda score: tuned.direction * score) if unguided else fmean(scores.values())
    largest_distance = max(abs(score - reference) for score in scores.values()) or 1
    rows: dict[float, dict[str, Entry]] = {}
    for cell in sorted(tuned.grid, key=lambda cell: (cell.guidance["scale"] or 0, cell.guidance["rho"] or 0)):
        ramp = "" if cell.guidance["final_scale"] is None else f" ramp to {cell.guidance['final_scale']:g}"
        column = guidance_label(cell.guidance | {"guidance": "", "scale": None}) + ramp
        column += f" {cell.variant.removeprefix(cell.group).strip()}"  # the sampler's settings, if they are tuned
        entry = Entry(
            format_score(is_rate, scores[cell], None, None),
            (scores[cell] - reference) / largest_distance,
            cell is tuned.chosen,
        )
        rows.setdefault(cell.guidance["scale"] or 0, {})[column.strip()] = entry
    count = len(tuned.common)
    return Grid(
        f"{first.task}, {metric}: {first.guidance['guidance']}" + (f" ({first.group})" if first.group else ""),
        f"the {count} tuning items" if count == len(tuned.tuning_items) else f"all {count} items",
        f"{'no guidance scores' if unguided else 'the mean score is'} {format_score(is_rate, reference, None, None)}",
        list(dict.fromkeys(column for row in rows.values() for column in row)),
        rows,
    )
