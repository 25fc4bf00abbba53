"""Warns if the score without guidance is so low or so high that a comparison cannot show much."""

from collections.abc import Sequence
from math import hypot
from statistics import fmean
from typing import Any

from acfg.report.labels import metric_label, percent_metrics, sampler_label
from acfg.report.runs import Run

MARGIN = 0.05
TOO_LOW = (
    "Comparisons mean little at that score. Check the prompt and answer format: --suffix, --shots, --chat, --length."
)
TOO_HIGH = "Comparisons mean little at that score, because guidance has no room to improve it."


def cautions(runs: Sequence[Run]) -> list[str]:
    """The warnings for these runs. Each task is judged by its highest-scoring metric, with its levels pooled."""
    tasks: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for run in runs:
        rates = percent_metrics(row for row in run.results["rows"] if row["higher_is_better"])
        for row in run.results["rows"]:
            if row["guidance"] == "none" and (row["task"], metric_label(row)) in rates and row["value"] is not None:
                name = " ".join(filter(None, [row["task"], sampler_label(row.get("sampler"))]))
                name += f" in {run.name}" if len(runs) > 1 else ""
                tasks.setdefault(name, {}).setdefault(metric_label(row), []).append(row)
    low, high = [], []
    for name, metrics in tasks.items():
        rows = max(metrics.values(), key=lambda rows: _weighted_mean(rows, "value"))
        value, chance = _weighted_mean(rows, "value"), _weighted_mean(rows, "chance")
        # The levels' errors are independent, so the half-widths of their intervals add in quadrature.
        half_widths = [row["n"] * (row["value"] - (row["low"] or 0)) for row in rows]
        lower_bound = value - hypot(*half_widths) / sum(row["n"] for row in rows)
        if 1 - MARGIN <= value <= 1:
            high.append(f"{name} ({100 * value:.1f})")
        elif chance and (value <= chance + MARGIN or lower_bound <= chance):
            low.append(f"{name} ({100 * value:.1f}; guessing scores {100 * chance:.1f})")
        elif value <= 2 * MARGIN and lower_bound <= MARGIN:
            low.append(f"{name} ({100 * value:.1f})")
    warnings = []
    if low:
        warnings.append(f"Without guidance the model is not clearly above chance on {', '.join(low)}. {TOO_LOW}")
    if high:
        warnings.append(f"Without guidance the model is at the ceiling on {', '.join(high)}. {TOO_HIGH}")
    return warnings


def _weighted_mean(rows: list[dict[str, Any]], key: str) -> float:
    return fmean([row.get(key) or 0 for row in rows], [row["n"] for row in rows])
