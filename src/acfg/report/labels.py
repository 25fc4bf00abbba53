"""How settings, metrics and scores are written, the same in every table."""

from collections.abc import Mapping
from typing import Any

GUIDANCE_KEYS = ("guidance", "scale", "rho", "scope", "measure", "interval", "final_scale")
RATES = ("acc", "exact_match", "solved", "contains")  # metrics whose names begin so are shown in percent


def guidance_label(row: Mapping[str, Any], variant: str = "") -> str:
    words = [row["guidance"]]
    if row["scale"] is not None:
        ramp = "" if row.get("final_scale") is None else f" to {row['final_scale']:.12g}"
        words.append(f"w={row['scale']:.12g}{ramp}")
    if row["rho"] is not None:
        words.append(f"rho={row['rho']:.12g}")
    words += [f"{key}={row[key]}" for key in ("scope", "measure") if row[key] not in (None, "all", "max")]
    if row.get("interval"):
        words.append("interval={:.12g},{:.12g}".format(*row["interval"]))
    return " ".join(words + [f"({variant})"] * bool(variant))


def metric_label(row: Mapping[str, Any]) -> str:
    return row["metric"] if row["filter"] is None else f"{row['metric']} ({row['filter']})"


def task_label(row: Mapping[str, Any]) -> str:
    return row["task"] if row["level"] is None else f"{row['task']}:{row['level']}"


def with_interval(metric: str, value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
    if value is None:
        return "not finite"
    is_rate = metric.startswith(RATES) and abs(value) <= 1
    numbers = [f"{100 * x:{sign}.1f}" if is_rate else f"{x:{sign}.4g}" for x in (value, low, high) if x is not None]
    return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else numbers[0]
