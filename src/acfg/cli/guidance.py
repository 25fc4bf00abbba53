"""The flags that choose guidances, and the code that builds guidances from them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, get_args

import acfg
from acfg.cli import options as o
from acfg.method.guidance import Guidance
from acfg.method.options import NAMES, OPTIONS, Menu, accepted, check_applicable, find, grid
from acfg.settings import weak_model_arguments

CHOICES = f"{' | '.join(NAMES)} | FILE.py:Class | package.module:Class"
TEXT_OPTIONS = ("negative_prompt", "weak_model")  # these may contain commas, so each value needs its own flag
NUMBER_OPTIONS: dict[str, type] = {
    name: kind
    for name, option in OPTIONS.items()
    for kind in (int, float)
    if get_args(option.annotation)[0] in (kind, kind | None)
}
WORD_OPTIONS = ("scope", "measure")
NULLABLE = [name for name, option in OPTIONS.items() if option.default is None]  # `none` turns these off
CONSTANTS = {"True": True, "False": False, "None": None}


def _option_flag(name: str, is_list: bool = False) -> tuple[Any, Any]:
    help = get_args(OPTIONS[name].annotation)[1]
    return o.setting_flag(name, NUMBER_OPTIONS.get(name, str), help, OPTIONS[name].default, is_list)


ONE_GUIDANCE: o.Flags = {
    "guidance": o.flag(str, CHOICES, "adaptive"),
    **{name: _option_flag(name) for name in OPTIONS},
    "option": o.flag(list[str], "An argument of your own guidance class. May be repeated."),
}
_REPEATED = {
    name: o.flag(list[str], f"{get_args(OPTIONS[name].annotation)[1]} May be repeated.")
    for name in (*TEXT_OPTIONS, "interval")
}
GUIDANCE_MENU: o.Flags = ONE_GUIDANCE | {
    "guidance": o.flag(list[str], f"{CHOICES}. {o.LIST_HELP} The first is the default.  [default: adaptive]"),
    "weak_model": _REPEATED["weak_model"],
}
GUIDANCE_GRID: o.Flags = ONE_GUIDANCE | {
    "guidance": o.flag(list[str], f"{CHOICES}. {o.LIST_HELP}  [default: adaptive]"),
    **{name: _option_flag(name, is_list=True) for name in (*NUMBER_OPTIONS, *WORD_OPTIONS)},
    **_REPEATED,
    "option": o.flag(
        list[str], "An argument of your own guidance class, with one value or a list: stride=2,3. May be repeated."
    ),
}


class GuidanceFlags:
    """The guidances that the flags ask for, in every command except `eval`.

    The options are checked here, before any model loads. Only a weak model is checked later.
    """

    def __init__(self, flags: Mapping[str, Any], offers_all: bool = False) -> None:
        self.flags, self.values = flags, option_values(flags)
        self.names = o.split("guidance", flags["guidance"] or ["adaptive"])
        self.kinds = [find(name) for name in self.names]
        # A server's requests may choose any built-in guidance, so allow options that the named ones do not take.
        exempt = [name for name in self.values if offers_all and name in (*TEXT_OPTIONS, "keep", "depth")]
        check_applicable(self.kinds, [name for name in self.values if name not in exempt])
        for name, kind in zip(self.names, self.kinds, strict=True):
            own = {option: each for option, each in self.values.items() if option in accepted(kind)}
            if "weak_model" not in own:
                grid([name], own)

    def one(self) -> Guidance | None:
        if len(self.names) > 1 or any(len(values) > 1 for values in self.values.values()):
            raise ValueError("this command takes one guidance, and one value for each option: `acfg eval` takes lists")
        return grid(self.names, self._values_with_weak_models())[0]

    def menu(self) -> Menu:
        return Menu(self.kinds, self._values_with_weak_models())

    def _values_with_weak_models(self) -> dict[str, list[Any]]:
        if "weak_model" not in self.values:
            return self.values
        return self.values | {"weak_model": [load_weak_model(self.flags, name) for name in self.values["weak_model"]]}


def load_weak_model(flags: Mapping[str, Any], name: str) -> "acfg.Model":
    return acfg.load(name, **weak_model_arguments(name, flags["model"], flags))


def option_values(flags: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The list of values of each guidance option that the flags set."""
    values: dict[str, list[Any]] = {}
    for name in (name for name in OPTIONS if flags.get(name) not in (None, [])):
        given = flags[name] if isinstance(flags[name], list) else [flags[name]]
        if name == "interval":
            values[name] = _parse_intervals(given)
        elif name in NUMBER_OPTIONS and isinstance(given[0], str):
            values[name] = parse_numbers(name, given, NUMBER_OPTIONS[name], allow_none=name in NULLABLE)
        elif name in WORD_OPTIONS:
            values[name] = o.split(name, given)
        else:
            values[name] = list(given)
    for name, listed in parse_assignments("option", flags.get("option") or ()).items():
        values.setdefault(name, []).extend(listed)
    return values


def parse_assignments(flag: str, texts: Sequence[str]) -> dict[str, list[Any]]:
    """Parse texts such as `stride=2,3` into a list of values for each name."""
    values: dict[str, list[Any]] = {}
    for text in texts:
        name, equals, listed = text.partition("=")
        if not equals:
            raise ValueError(f"--{flag} must be NAME=VALUE, not {text!r}")
        values.setdefault(name.strip().replace("-", "_"), []).extend(_parse_values(listed))
    return values


def _parse_intervals(texts: Sequence[str]) -> list[list[float] | None]:
    """Each two numbers are the start and end of one interval, and each `none` is a setting without an interval."""
    intervals: list[list[float] | None] = []
    for is_none, group in groupby(parse_numbers("interval", texts, float, allow_none=True), lambda end: end is None):
        ends = list(group)
        if is_none:
            intervals += ends
        elif len(ends) % 2:
            intervals.append(ends)  # the guidance refuses it, and says why
        else:
            intervals += [ends[i : i + 2] for i in range(0, len(ends), 2)]
    return intervals


def parse_numbers(name: str, texts: Sequence[str], kind: type, allow_none: bool = False) -> list[Any]:
    """Parse comma-separated numbers. With `allow_none`, the word `none` becomes None."""
    parts = [part.strip().lower() for text in texts for part in text.split(",")]
    try:
        return [None if allow_none and part == "none" else kind(part) for part in parts]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise ValueError(
            f"--{name.replace('_', '-')} must be {wanted} with commas between them, not {','.join(texts)!r}"
        ) from None


def _parse_values(listed: str) -> list[Any]:
    """Parse values such as `2,0.5,word,"a,b",[1,2]`. A comma inside quotes or brackets separates nothing."""
    parts, depth = [""], 0
    for piece in re.findall(r'"(?:[^"\\]|\\.)*"|\\.|.', listed, re.DOTALL):
        depth = max(depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")), 0)
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    if len(parts) > 1 and not all(map(str.strip, parts)):
        raise ValueError(
            f"the values {listed!r:.80} have an empty entry: put a text that holds a comma in double quotes"
        )
    return [parse_word(part.strip()) for part in parts]


def parse_word(text: str) -> Any:
    """The JSON value or number that the text spells, or else the text. `007` is text."""
    for read in (json.loads, float) if not re.match(r"[-+]?0\d|nan\Z", text) else ():
        with suppress(ValueError):
            return read(text)
    return CONSTANTS.get(text, text)
