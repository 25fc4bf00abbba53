"""The names of methods, settings, metrics and scores, which are the same in every table."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from acfg.evals.spec import without
from acfg.evals.tasks.task import RATE_NAMES, digest, metric_label
from acfg.method.guidance import CONTROLS
from acfg.method.options import OPTIONS
from acfg.settings import BUILT_IN_SAMPLERS

NAMES = {  # the guidances' names in the paper-style table
    "none": "No guidance",
    "static": "Static CFG",
    "adaptive": "A-CFG",
    "random": "Random re-masking",
    "shallow": "Shallow",
    "short": "Short context",
    "negative": "Negative prompt",
    "context": "Context",
    "model": "Weak model",
}
MAX_VALUE_LENGTH = 40  # characters
# Default choices, such as scope=all, which labels leave out.
DEFAULT_CHOICES = [(name, option.default) for name, option in OPTIONS.items() if isinstance(option.default, str)]


class MethodName(NamedTuple):
    """What the arms of one method share. Tuning chooses among them."""

    given: str = ""  # the user's name for it, in place of the next three
    guidance: str = ""
    sampler: str = ""  # empty for the default sampler
    settings: str = ""
    origin: str = ""  # the run, if a report has runs that differ in more than their settings

    @classmethod
    def of(cls, arm: Mapping[str, Any], tune_sampler: bool = False, origin: str = "") -> "MethodName":
        """Without a name from the user, a method is a guidance under one combination of sampler settings.

        With `tune_sampler` it is a guidance under all of them, except that each of the user's samplers stays a method.
        """
        if arm["is_named"]:
            return cls(arm["method"], origin=origin)
        if not tune_sampler:
            return cls("", arm["guidance"], arm["sampler_name"], _settings_label(arm), origin)
        function = re.split(r"[(@]", arm["sampler_name"])[0]
        return cls("", arm["guidance"], "" if function in BUILT_IN_SAMPLERS else function, "", origin)

    def __str__(self) -> str:
        parts = [part for part in (self.guidance, self.sampler) if part not in ("", "none")]
        return _with_details(self.given or " + ".join(parts) or self.guidance, self.origin, self.settings)

    @property
    def for_paper(self) -> str:
        is_shown = self.guidance != "none" or not self.sampler
        return str(self._replace(guidance=NAMES.get(self.guidance, self.guidance) if is_shown else ""))


def arm_title(arm: Mapping[str, Any], origin: str = "") -> str:
    """The arm's method with all its settings. It is unique among a run's arms of one task."""
    if not arm["is_named"]:
        return str(MethodName.of(arm, origin=origin)._replace(guidance=guidance_label(arm)))
    guidance = "" if arm["guidance"] == "none" else guidance_label(arm)
    return _with_details(arm["method"], origin, guidance, arm["sampler_name"], _settings_label(arm))


def _with_details(name: str, *details: str) -> str:
    return f"{name} ({' '.join(filter(None, details))})" if any(details) else name


def _settings_label(arm: Mapping[str, Any]) -> str:
    return sampler_label(without(arm["sampler"] or {}, ["sampler"]))


def guidance_label(row: Mapping[str, Any], variant: str = "") -> str:
    words = [row["guidance"]]
    if row["scale"] is not None:
        ramp = "" if row.get("final_scale") is None else f" to {_format_option(row['final_scale'])}"
        words.append(f"w={_format_option(row['scale'])}{ramp}")
    options = row["options"]
    for name in sorted(options, key=lambda name: name in CONTROLS):
        is_default = options[name] is None or (name, options[name]) in DEFAULT_CHOICES
        if not is_default and name not in ("scale", "final_scale"):
            words.append(f"{name}={_format_option(options[name])}")
    return _with_details(" ".join(words), variant)


def _format_option(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        text = ",".join(map(_format_option, value))
    elif isinstance(value, str) and re.fullmatch(r"[\w./-]+", value):
        text = value
    else:
        text = json.dumps(value, ensure_ascii=False)
    # Labels must be unique, so a shortened value ends with a digest of the full value.
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 10]}...{digest(text)[:7]}"


def sampler_label(sampler: Mapping[str, Any] | None) -> str:
    words = []
    for name, value in (sampler or {}).items():
        words.append(f"{name}={'none' if value is None else value if name == 'sampler' else _format_option(value)}")
    return " ".join(words)


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def percent_metrics(rows: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    """The (task, metric) pairs to show in percent. A metric counts only if it is a rate in all of its rows."""
    is_rate_by_key: dict[tuple[str, str], bool] = {}
    for row in rows:
        is_rate = (row.get("is_binary") or RATE_NAMES.search(row["metric"])) and 0 <= (row["value"] or 0) <= 1 + 1e-9
        key = row["task"], metric_label(row)
        is_rate_by_key[key] = is_rate_by_key.get(key, True) and bool(is_rate)
    return {key for key, is_rate in is_rate_by_key.items() if is_rate}


def format_score(
    is_rate: bool, value: float | None, low: float | None = None, high: float | None = None, sign: str = ""
) -> str:
    """Format a value as `71.4 [35.9, 91.8]`, in percent if it is a rate. The interval is optional."""
    if value is None:
        return "not finite"
    numbers = [f"{100 * x:{sign}.1f}" if is_rate else f"{x:{sign}.4g}" for x in (value, low, high) if x is not None]
    return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else numbers[0]
