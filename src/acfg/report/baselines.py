"""From a label that a report prints, to the setting that all others are compared with."""

from collections.abc import Sequence
from typing import NamedTuple

from acfg.report.labels import NAMES, guidance_label, sampler_label
from acfg.report.runs import Cell
from acfg.util.checks import check_choice


class Baseline(NamedTuple):
    name: str  # of a guidance
    variant: str = ""  # the run or the sampler's setting, as the label has it. Without one, each is met in its own
    groups: Sequence[str] = ()  # those that fit it: with several models, one of each


def find_baseline(label: str, cells: Sequence[Cell]) -> tuple[Baseline, list[Cell]]:
    """Also the cells to keep: a label that names one setting of a grid leaves the others out."""
    wanted = " ".join(label.split()).removesuffix(" (as adaptive)")
    if wanted.rpartition(":")[2] in (cell.guidance["guidance"] for cell in cells):  # as `--guidance` named a class
        return Baseline(wanted.rpartition(":")[2]), list(cells)
    fitting = {cell: each for cell in cells for each in _variants(cell) if wanted in _spellings(cell, each)}
    if not fitting:
        labels = [each for cell in cells for each in (cell.guidance["guidance"], cell.name, cell.label)]
        check_choice("baseline", wanted, list(dict.fromkeys(labels)))
    if all(cell.has_tuning_items_alone for cell in fitting):
        raise ValueError(f"the baseline {label} ran on the tuning items alone: name a setting that won")
    first, variant = next(iter(fitting.items()))
    name, groups = first.guidance["guidance"], [cell.group for cell in fitting] if variant else []
    others = [cell for cell in cells if cell.guidance["guidance"] == name and cell not in fitting]
    # With a variant, only its own grid is left out. A task without variants, such as one of likelihood, keeps its own.
    left_out = [cell for cell in others if not variant or (cell.variant and cell.group in groups)]
    return Baseline(name, variant, groups), [cell for cell in cells if cell not in left_out]


def _variants(cell: Cell) -> set[str]:
    """A run's own table leaves the run's name out."""
    return {"", cell.variant, sampler_label(cell.cost.get("sampler"))}


def _spellings(cell: Cell, variant: str) -> list[str]:
    name, ending = cell.guidance["guidance"], f" ({variant})" if variant else ""
    labels = (guidance_label(cell.guidance, variant), name + ending, NAMES.get(name, name) + ending)
    return [" ".join(label.split()) for label in labels]
