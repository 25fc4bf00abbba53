"""Where the score without guidance leaves no room for a comparison to tell anything."""

from collections.abc import Sequence
from math import hypot
from statistics import fmean
from typing import Any

from acfg.report.labels import metric_label, rates_in, sampler_label
from acfg.report.runs import Run

MARGIN = 0.05
TOO_LOW = "A comparison there says little. Check the framing: --suffix, --shots, --chat, --length."
TOO_HIGH = "A comparison there says little, as there is no room for a gain."


def cautions(runs: Sequence[Run]) -> list[str]:
    """A task's levels are pooled, as in its comparisons. Its metric with the highest score speaks for it."""
    tasks: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for run in runs:
        rates = rates_in(row for row in run.results["rows"] if row["higher_is_better"])
        for row in run.results["rows"]:
            if row["guidance"] == "none" and (row["task"], metric_label(row)) in rates and row["value"] is not None:
                name = " ".join(filter(None, [row["task"], sampler_label(row.get("sampler"))]))
                name += f" in {run.name}" if len(runs) > 1 else ""
                tasks.setdefault(name, {}).setdefault(metric_label(row), []).append(row)
    low, high = [], []
    for name, metrics in tasks.items():
        rows = max(metrics.values(), key=lambda rows: _pooled(rows, "value"))
        value, chance = _pooled(rows, "value"), _pooled(rows, "chance")
        # The levels' errors are independent, so their intervals' reaches add in quadrature.
        reaches = [row["n"] * (row["value"] - (row["low"] or 0)) for row in rows]
        lowest = value - hypot(*reaches) / sum(row["n"] for row in rows)
        if 1 - MARGIN <= value <= 1:
            high.append(f"{name} ({100 * value:.1f})")
        elif chance and (value <= chance + MARGIN or lowest <= chance):
            low.append(f"{name} ({100 * value:.1f}, and {100 * chance:.1f} for a guess)")
        elif value <= 2 * MARGIN and lowest <= MARGIN:
            low.append(f"{name} ({100 * value:.1f})")
    found = []
    if low:
        found.append(f"Without guidance the model is not clearly above chance on {', '.join(low)}. {TOO_LOW}")
    if high:
        found.append(f"Without guidance the model is at the ceiling on {', '.join(high)}. {TOO_HIGH}")
    return found


def _pooled(rows: list[dict[str, Any]], key: str) -> float:
    return fmean([row.get(key) or 0 for row in rows], [row["n"] for row in rows])
