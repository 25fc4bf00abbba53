"""Warns if the score without guidance is so low or so high that a comparison cannot show much."""

from collections.abc import Sequence
from math import hypot
from statistics import fmean
from typing import Any

from acfg.evals.labels import arm_title, metric_label, percent_metrics
from acfg.evals.tasks.task import OF_SEVERAL_SAMPLES
from acfg.report.runs import StoredRun

MARGIN = 0.05
MAX_NAMES = 10
TOO_LOW = (
    "Comparisons mean little at that score. Check the prompt and answer format: --suffix, --shots, --chat, --length."
)
TOO_HIGH = "Comparisons mean little at that score, because guidance has no room to improve it."


def cautions(runs: Sequence[StoredRun]) -> list[str]:
    """The warnings for these runs. Each task is judged by its best metric of one sample, with its levels pooled."""
    tasks: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for run in runs:
        rates = percent_metrics(row for row in run.results["rows"] if row["higher_is_better"])
        for row in run.results["rows"]:
            is_rate = (row["task"], metric_label(row)) in rates and not OF_SEVERAL_SAMPLES.fullmatch(row["metric"])
            if row["guidance"] == "none" and is_rate and row["value"] is not None:
                title = arm_title(run.arms[row["arm"]])
                name = row["task"] + ("" if title == "none" else f" with {title}")
                name += f" in {run.name}" if len(runs) > 1 else ""
                tasks.setdefault(name, {}).setdefault(metric_label(row), []).append(row)
    low, high = [], []
    for name, metrics in tasks.items():
        metric, rows = max(metrics.items(), key=lambda each: _weighted_mean(each[1], "value"))
        value, chance = _weighted_mean(rows, "value"), _weighted_mean(rows, "chance")
        # The levels' errors are independent, so the half-widths of their intervals add in quadrature.
        half_widths = [row["n"] * (row["value"] - (row["low"] or 0)) for row in rows]
        lower_bound = value - hypot(*half_widths) / sum(row["n"] for row in rows)
        if 1 - MARGIN <= value <= 1:
            high.append(f"{name} ({metric} {100 * value:.1f})")
        elif chance and (value <= chance + MARGIN or lower_bound <= chance):
            low.append(f"{name} ({100 * value:.1f}; guessing scores {100 * chance:.1f})")
        elif value <= 2 * MARGIN and lower_bound <= MARGIN:
            low.append(f"{name} ({100 * value:.1f})")
    warnings = []
    if low:
        warnings.append(f"Without guidance the model is not clearly above chance on {_first_few(low)}. {TOO_LOW}")
    if high:
        warnings.append(f"Without guidance the model is at the ceiling on {_first_few(high)}. {TOO_HIGH}")
    return warnings


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} others" if len(names) > MAX_NAMES else "")


def _weighted_mean(rows: list[dict[str, Any]], key: str) -> float:
    return fmean([row.get(key) or 0 for row in rows], [row["n"] for row in rows])
