"""How acfg reports bad input: its logger, its error classes, and the checks that raise them.

Bad input raises ValueError, or a subclass if the caller needs more than the message.
"""

import logging
import math
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

MAX_GRID = 10_000  # settings in one evaluation
log = logging.getLogger("acfg")
warn_once = lru_cache(log.warning)


class SettingError(ValueError):
    """One setting has a bad value, or conflicts with another setting."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class TooLongError(ValueError):
    """An input exceeds the model's context length, or one of acfg's limits."""


class MissingFieldError(ValueError):
    """A user's table lacks a required column."""


class GatedError(ValueError):
    """A data set could not be downloaded, because the user must log in and accept its terms."""


class PromptError(ValueError):
    """An error in one of several prompts or (context, answer) pairs. `index` says which."""

    def __init__(self, index: int, cause: ValueError, noun: str = "prompt") -> None:
        super().__init__(index, cause, noun)
        self.index, self.cause, self.noun = index, cause, noun

    def __str__(self) -> str:
        return f"{self.noun} {self.index + 1}: {self.cause}"


class GuidanceError(ValueError):
    """A mistake in a user's guidance. If their code raised, that error is the `__cause__`, with its traceback."""

    def __init__(self, message: str, guidance: object = None) -> None:
        super().__init__(message)
        self.guidance = guidance


class SamplerError(ValueError):
    """A mistake in a user's sampler. The message ends with the failing line, and `__cause__` is the original error."""


class NanError(ValueError):
    def __str__(self) -> str:
        return "the model returned NaN: check its weights, and avoid float16, which can overflow"


@contextmanager
def naming_prompt(index: int, noun: str = "prompt") -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise  # the error is in the settings, not in this prompt
    except ValueError as error:
        raise PromptError(index, error, noun) from None


def as_list(value: Any) -> Any:
    """Convert a tensor or an array to a list. Any other value is returned unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, Integral) and not isinstance(x, bool) for x in value)


def check_integer(name: str, value: Any, low: float = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise SettingError(f"{name} must be a whole number{_describe_bounds(low, high)}, not {value!r}", name)


def check_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high:
        raise SettingError(f"{name} must be a number{_describe_bounds(low, high)}, not {value!r}", name)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SettingError(f"{name} must be True or False, not {value!r}", name)


def check_text(name: str, value: Any) -> None:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise SettingError(f"{name} must be valid Unicode text, not {value!r:.80}", name)


def check_choice(name: str, value: Any, choices: Collection[str], hint: str | None = None) -> None:
    if not isinstance(value, str) or value not in choices:
        close = get_close_matches(str(value), choices, n=1)
        hint = f"did you mean {close[0]!r}?" if close else hint or f"choose from {', '.join(choices)}"
        raise SettingError(f"unknown {name} {value!r}: {hint}", name)


def missing_extra(feature: str, library: str, extra: str) -> ValueError:
    """The error for a missing optional dependency, with the command that installs it."""
    # Name this interpreter's pip, which uses the installed acfg instead of searching PyPI for that name.
    return ValueError(f'{feature} needs {library}: run {shlex.quote(sys.executable)} -m pip install "acfg[{extra}]"')


def _describe_bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Begin the message of a ValueError with the place where it arose."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{place}: {error}",)
        raise


def check_seed(seed: Any) -> None:
    check_integer("seed", seed, low=-math.inf)


def check_tune(share: Any) -> None:
    check_number("tune", share, low=0.01, high=0.99)


def check_grid_size(settings: int) -> None:
    if settings > MAX_GRID:
        raise ValueError(f"the lists of values make {settings:,} settings, and acfg's limit is {MAX_GRID:,}")


def check_batch(batch_size: Any, batch_tokens: Any) -> None:
    if batch_size is not None:
        check_integer("batch_size", batch_size)
    check_integer("batch_tokens", batch_tokens)
