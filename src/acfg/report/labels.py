"""How settings, metrics and scores are written, the same in every table."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from acfg.evals.tasks import task
from acfg.evals.tasks.task import RATE_NAMES, digest
from acfg.method.guidance import CONTROLS
from acfg.method.options import OPTIONS

NAMES = {  # in the table for a paper
    "none": "No guidance",
    "static": "Static CFG",
    "adaptive": "A-CFG",
    "random": "Random re-masking",
    "shallow": "Shallow",
    "short": "Short context",
    "negative": "Negative prompt",
    "model": "Weak model",
}
MAX_SHOWN = 40  # characters of an option's value
# Choices that go without saying, such as scope=all.
USUAL = [(name, option.default) for name, option in OPTIONS.items() if isinstance(option.default, str)]


def guidance_label(row: Mapping[str, Any], variant: str = "") -> str:
    words = [row["guidance"]]
    if row["scale"] is not None:
        ramp = "" if row.get("final_scale") is None else f" to {_spelled(row['final_scale'])}"
        words.append(f"w={_spelled(row['scale'])}{ramp}")
    options = row["options"]
    for name in sorted(options, key=lambda name: name in CONTROLS):
        is_usual = options[name] is None or (name, options[name]) in USUAL
        if not is_usual and name not in ("scale", "final_scale"):
            words.append(f"{name}={_spelled(options[name])}")
    if variant:
        words.append(f"({variant})")
    return " ".join(words)


def _spelled(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        text = ",".join(map(_spelled, value))
    elif isinstance(value, str) and re.fullmatch(r"[\w./-]+", value):
        text = value
    else:
        text = json.dumps(value, ensure_ascii=False)
    # Labels tell settings apart, so one that is cut short ends in a digest of the whole.
    return text if len(text) <= MAX_SHOWN else f"{text[: MAX_SHOWN - 10]}...{digest(text)[:7]}"


def sampler_label(sampler: Mapping[str, Any] | None) -> str:
    return " ".join(f"{name}={_of_sampler(name, value)}" for name, value in (sampler or {}).items())


def _of_sampler(name: str, value: Any) -> str:
    return "none" if value is None else str(value) if name == "sampler" else _spelled(value)


def setting_label(row: Mapping[str, Any]) -> str:
    """What tells a run's rows of one task and metric apart."""
    return guidance_label(row, sampler_label(row.get("sampler")))


def metric_label(row: Mapping[str, Any]) -> str:
    return task.metric_label(row["metric"], row["filter"])


def task_label(row: Mapping[str, Any]) -> str:
    return row["task"] if row["level"] is None else f"{row['task']}:{row['level']}"


def rates_in(rows: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    """The tasks' metrics that are shown in percent. All rows of one must agree, so that they share a scale."""
    found: dict[tuple[str, str], bool] = {}
    for row in rows:
        is_rate = (row.get("is_binary") or RATE_NAMES.search(row["metric"])) and 0 <= (row["value"] or 0) <= 1 + 1e-9
        key = row["task"], metric_label(row)
        found[key] = found.get(key, True) and bool(is_rate)
    return {key for key, is_rate in found.items() if is_rate}


def with_interval(is_rate: bool, value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
    if value is None:
        return "not finite"
    numbers = [f"{100 * x:{sign}.1f}" if is_rate else f"{x:{sign}.4g}" for x in (value, low, high) if x is not None]
    return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else numbers[0]
