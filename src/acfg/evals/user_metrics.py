"""Handles a `metric` that is the user's functions, and not the name of a task's metric."""

import re
from collections.abc import Callable
from inspect import signature
from os.path import abspath, expanduser
from secrets import token_hex
from typing import Any

from acfg.errors import SettingError
from acfg.method.importing import import_function, reference_to
from acfg.util.checks import check_text

REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")
IN_MEMORY = "python:"  # in place of the file, for a function that cannot be imported


class _Functions(str):
    """Functions, as a string of their comma-separated references. A run stores only the string."""

    functions: list[Callable[..., Any]]

    def __deepcopy__(self, memo: object) -> "_Functions":
        return self


def is_user_metric(metric: str | None) -> bool:
    return metric is not None and all(REFERENCE.fullmatch(part.strip()) for part in metric.split(","))


def stored_metric(given: Any) -> str | None:
    if given is None or isinstance(given, _Functions):
        return given
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if listed and all(map(callable, listed)):
        stored = _Functions(",".join(reference_to(each) or IN_MEMORY + _name_of(each) for each in listed))
        stored.functions = listed
        return stored
    check_text("metric", given)
    if not is_user_metric(given):
        return str(given)
    # Absolute paths, so that grading works from any working directory.
    parts = [part.strip().rpartition(":") for part in given.split(",")]
    return ",".join(
        f"{abspath(expanduser(source)) if source.endswith('.py') else source}:{name}" for source, _, name in parts
    )


def load_metric_functions(metric: str) -> dict[str, Callable[..., Any]]:
    """The metric's functions, by name."""
    functions = metric.functions if isinstance(metric, _Functions) else list(map(_import_metric, metric.split(",")))
    names = [part.rpartition(":")[2] for part in metric.split(",")]
    if len(set(names)) < len(names):
        raise SettingError(f"two metrics have the same name, among {', '.join(names)}", "metric")
    for name, function in zip(names, functions, strict=True):
        try:
            signature(function).bind("prompt", "text")
        except TypeError as error:
            raise SettingError(f"the metric {name} must take a prompt and a text: {error}", "metric") from None
    return dict(zip(names, functions, strict=True))


def code_digest(code: Any) -> str:
    """A digest of a grader's code and data. If they cannot be hashed, it equals no other."""
    from acfg.util.fingerprint import fingerprint

    return fingerprint(code) or token_hex(16)


def _name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # as in functools.partial
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


def _import_metric(reference: str) -> Callable[..., Any]:
    if reference.startswith(IN_MEMORY):
        raise SettingError(
            f"the metric {reference.removeprefix(IN_MEMORY)} was a Python function that cannot be imported: "
            "call acfg.evaluate with it again, which reuses the stored answers",
            "metric",
        )
    return import_function(reference, "metric")
