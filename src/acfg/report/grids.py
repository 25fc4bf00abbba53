"""A tuned guidance's scores, with its scales down and the rest of each setting across: its rho, as a rule."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from acfg.report.labels import guidance_label, with_interval
from acfg.report.runs import Cell
from acfg.report.study import Tuned
from acfg.report.tables import Strong, Table


class Entry(NamedTuple):
    text: str
    shade: float  # from -1 to 1: how far it lies from the centre
    is_chosen: bool


class Grid(NamedTuple):
    title: str
    items: str  # that the scores are on
    centre: str
    columns: list[str]
    rows: dict[float, dict[str, Entry]]

    def table(self) -> Table:
        """For print, where a grid lies better with its scales across."""
        scales, rows = list(self.rows), []
        for column in self.columns:
            entries = [self.rows[scale].get(column) for scale in scales]
            cells = ["" if each is None else Strong(each.text) if each.is_chosen else each.text for each in entries]
            rows.append([column or "score", *cells])
        note = f"On {self.items}; {self.centre}. In bold, the setting that was chosen."
        return Table(self.title, ["w", *(f"{scale:g}" for scale in scales)], rows, [note], numeric_from=1)


def grid_of(tuned: Tuned, cells: Sequence[Cell]) -> Grid:
    metric, first = tuned.metric, tuned.grid[0]
    is_rate = metric in first.rates
    scores = {cell: tuned.score(cell) for cell in tuned.grid}
    unguided = [
        tuned.score(cell)
        for cell in cells
        if (cell.task, cell.group, cell.guidance["guidance"]) == (first.task, first.group, "none")
        and cell.scores.get(metric, {}).keys() >= set(tuned.common)
    ]
    centre = max(unguided, key=lambda score: tuned.direction * score) if unguided else fmean(scores.values())
    reach = max(abs(score - centre) for score in scores.values()) or 1
    rows: dict[float, dict[str, Entry]] = {}
    for cell in sorted(tuned.grid, key=lambda cell: (cell.guidance["scale"] or 0, cell.guidance["rho"] or 0)):
        ramp = "" if cell.guidance["final_scale"] is None else f" ramp to {cell.guidance['final_scale']:g}"
        column = guidance_label(cell.guidance | {"guidance": "", "scale": None}) + ramp
        column += f" {cell.variant.removeprefix(cell.group).strip()}"  # the sampler's settings, if they are tuned
        entry = Entry(
            with_interval(is_rate, scores[cell], None, None), (scores[cell] - centre) / reach, cell is tuned.chosen
        )
        rows.setdefault(cell.guidance["scale"] or 0, {})[column.strip()] = entry
    count = len(tuned.common)
    return Grid(
        f"{first.task}, {metric}: {first.guidance['guidance']}" + (f" ({first.group})" if first.group else ""),
        f"the {count} tuning items" if count == len(tuned.tuning) else f"all {count} items",
        f"{'no guidance scores' if unguided else 'their mean is'} {with_interval(is_rate, centre, None, None)}",
        list(dict.fromkeys(column for row in rows.values() for column in row)),
        rows,
    )
