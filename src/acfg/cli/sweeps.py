"""The sampler's flags in `acfg eval`, where each takes a list of values."""

from collections.abc import Mapping
from typing import Any, get_args

from acfg.cli import options as o
from acfg.cli.guidance import parse_numbers
from acfg.cli.terminal import note
from acfg.settings import PLAIN_KEYWORDS, Settings

SETTING_TYPES = {name: o.type_of(o.SAMPLER[name]) for name in PLAIN_KEYWORDS if name != "stop"}
# Repeating one of these flags adds to its list. For the other flags only the last use counts, as in earlier releases.
REPEATABLE = ("steps", "cache", "speed")
# A suffix is not a list, because it may contain commas.
LIST_SETTINGS = [name for name, kind in SETTING_TYPES.items() if kind is not bool and name != "suffix"]
HELP = {"length": "The answer length in tokens.  [default: set by the task; 256 for the paper's tasks]"}


def _list_flag(name: str) -> tuple[Any, Any]:
    help, _, default = HELP.get(name, get_args(PLAIN_KEYWORDS[name])[1]).partition("  [default: ")
    if not default and getattr(Settings, name) is not None:
        default = f"{getattr(Settings, name)}]"
    listed = o.LIST_HELP if name in REPEATABLE else "Comma-separated."
    return o.flag(list[str], f"{help.rstrip('.')}. {listed}" + (f"  [default: {default}" if default else ""))


SWEEPS: o.Flags = {name: _list_flag(name) for name in LIST_SETTINGS}


def keep_last_of_repeated(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the last value of each repeated flag that is not REPEATABLE, and tell the user."""
    repeated = [name for name in LIST_SETTINGS if name not in REPEATABLE and len(given.get(name, ())) > 1]
    for name in repeated:
        note(f"--{name.replace('_', '-')} is repeated, so only its last value is used. For a list, use commas")
    return dict(given) | {name: given[name][-1:] for name in repeated}


def sampler_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The sampler settings among the flags, with their lists parsed. `none` leaves a number unset."""
    settings = {name: value for name, value in flags.items() if name in PLAIN_KEYWORDS}
    for name in (name for name in LIST_SETTINGS if settings.get(name)):
        parts = o.split(name, settings[name])
        kind = SETTING_TYPES[name]
        settings[name] = parts if kind is str else parse_numbers(name, parts, kind, allow_none=True)
    return settings
