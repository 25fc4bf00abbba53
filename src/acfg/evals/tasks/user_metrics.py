"""A `metric` that is the user's own functions, and not the name of one that a task has."""

import re
from collections.abc import Callable
from inspect import signature
from os.path import abspath, expanduser
from typing import Any

from acfg.errors import SettingError
from acfg.method.importing import import_function, reference_to
from acfg.util.checks import check_text

REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")
IN_MEMORY = "python:"  # in place of the file, for a function that cannot be imported


class _Functions(str):
    """As text, which is all that a run stores, it is their references with commas between them."""

    functions: list[Callable[..., Any]]

    def __deepcopy__(self, memo: object) -> "_Functions":
        return self


def are_functions(metric: str | None) -> bool:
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
    if not are_functions(given):
        return str(given)
    parts = [part.strip().rpartition(":") for part in given.split(",")]  # whole paths, to grade from another folder
    return ",".join(f"{abspath(expanduser(at)) if at.endswith('.py') else at}:{name}" for at, _, name in parts)


def functions_of(metric: str) -> dict[str, Callable[..., Any]]:
    """By the names of their metrics."""
    functions = metric.functions if isinstance(metric, _Functions) else list(map(_imported, metric.split(",")))
    names = [part.rpartition(":")[2] for part in metric.split(",")]
    if len(set(names)) < len(names):
        raise SettingError(f"two metrics have the same name, among {', '.join(names)}", "metric")
    for name, function in zip(names, functions, strict=True):
        try:
            signature(function).bind("prompt", "text")
        except TypeError as error:
            raise SettingError(f"the metric {name} must take a prompt and a text: {error}", "metric") from None
    return dict(zip(names, functions, strict=True))


def _name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # as in functools.partial
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


def _imported(reference: str) -> Callable[..., Any]:
    if reference.startswith(IN_MEMORY):
        raise SettingError(
            f"the metric {reference.removeprefix(IN_MEMORY)} was a function in no file of its own: "
            "call acfg.evaluate with it again, which reuses the stored answers",
            "metric",
        )
    return import_function(reference, "metric")
