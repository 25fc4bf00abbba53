"""From a label that a report prints, to the setting that all others are compared with."""

from collections.abc import Sequence
from typing import NamedTuple

from acfg.report.labels import NAMES, guidance_label, sampler_label
from acfg.report.runs import Cell
from acfg.util.checks import check_choice


class Baseline(NamedTuple):
    name: str  # of a guidance
    group: str | None = None  # which run or sampler's setting. None is each one's own


def find_baseline(label: str, cells: Sequence[Cell]) -> tuple[Baseline, list[Cell]]:
    """Also the cells to keep: a label that names one setting of a grid leaves the others out."""
    wanted = " ".join(label.split()).removesuffix(" (as adaptive)")
    if wanted.rpartition(":")[2] in (cell.guidance["guidance"] for cell in cells):  # as `--guidance` named a class
        return Baseline(wanted.rpartition(":")[2]), list(cells)
    named = [cell for cell in cells if wanted in _spellings(cell, "")]
    group = None
    if not named:
        named = [cell for cell in cells if any(wanted in _spellings(cell, each) for each in _variants(cell))]
        group = named[0].group if named else None
    if not named:
        labels = [each for cell in cells for each in (cell.guidance["guidance"], cell.name, cell.label)]
        check_choice("baseline", wanted, list(dict.fromkeys(labels)))
    if all(cell.has_tuning_items_alone for cell in named):
        raise ValueError(f"the baseline {label} ran on the tuning items alone: name a setting that won")
    name = named[0].guidance["guidance"]
    others = [cell for cell in cells if cell.guidance["guidance"] == name and group in (None, cell.group)]
    # A task without that variant, such as one of likelihood, keeps its settings.
    left_out = [cell for cell in others if cell not in named and (group is None or cell.variant)]
    return Baseline(name, group), [cell for cell in cells if cell not in left_out]


def _variants(cell: Cell) -> set[str]:
    """A run's own table leaves the run's name out."""
    return {cell.variant, sampler_label(cell.cost.get("sampler"))} - {""}


def _spellings(cell: Cell, variant: str) -> list[str]:
    name, ending = cell.guidance["guidance"], f" ({variant})" if variant else ""
    labels = (guidance_label(cell.guidance, variant), name + ending, NAMES.get(name, name) + ending)
    return [" ".join(label.split()) for label in labels]
