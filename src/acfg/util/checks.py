"""Checks of values and files from users. An error names the setting that is wrong."""

import math
import re
import shlex
import sys
import sysconfig
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from acfg.errors import SettingError

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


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


def is_library_file(file: str) -> bool:
    """Whether the file belongs to Python itself, to an installed package or to acfg."""
    return file.startswith(LIBRARY_FOLDERS) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))
