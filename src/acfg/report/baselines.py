"""Finds the setting that `--baseline` names, from a label that a report printed."""

from collections.abc import Sequence
from typing import NamedTuple

from acfg.report.labels import NAMES, guidance_label, sampler_label
from acfg.report.runs import Cell
from acfg.util.checks import check_choice


class Baseline(NamedTuple):
    name: str  # the guidance's name
    variant: str = ""  # the run or sampler setting in the label. If empty, each setting is compared within its variant
    groups: Sequence[str] = ()  # the `Cell.group`s that match the label: one for each model


def find_baseline(label: str, cells: Sequence[Cell]) -> tuple[Baseline, list[Cell]]:
    """Return the baseline and the cells to keep. If the label names one setting of a grid, the others are dropped."""
    wanted = " ".join(label.split()).removesuffix(" (as adaptive)")
    if wanted.rpartition(":")[2] in (cell.guidance["guidance"] for cell in cells):  # also accept FILE.py:Class
        return Baseline(wanted.rpartition(":")[2]), list(cells)
    matches = {cell: each for cell in cells for each in _variants(cell) if wanted in _possible_labels(cell, each)}
    if not matches:
        labels = [each for cell in cells for each in (cell.guidance["guidance"], cell.name, cell.label)]
        check_choice("baseline", wanted, list(dict.fromkeys(labels)))
    if all(cell.has_only_tuning_items for cell in matches):
        raise ValueError(f"the baseline {label} ran only on the tuning items: name a setting that tuning chose")
    first, variant = next(iter(matches.items()))
    name, groups = first.guidance["guidance"], [cell.group for cell in matches] if variant else []
    others = [cell for cell in cells if cell.guidance["guidance"] == name and cell not in matches]
    # If the label has a variant, drop settings only from that variant. Tasks without variants keep all their settings.
    dropped = [cell for cell in others if not variant or (cell.variant and cell.group in groups)]
    return Baseline(name, variant, groups), [cell for cell in cells if cell not in dropped]


def _variants(cell: Cell) -> set[str]:
    """The variants that the cell's label may show. A single run's table does not show the run's name."""
    return {"", cell.variant, sampler_label(cell.cost.get("sampler"))}


def _possible_labels(cell: Cell, variant: str) -> list[str]:
    """All the labels under which a report may print this cell."""
    name, suffix = cell.guidance["guidance"], f" ({variant})" if variant else ""
    labels = (guidance_label(cell.guidance, variant), name + suffix, NAMES.get(name, name) + suffix)
    return [" ".join(label.split()) for label in labels]
