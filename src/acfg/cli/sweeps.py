"""The sampler's flags in `acfg eval`, where each takes a list."""

from collections.abc import Mapping
from typing import Any, get_args

from acfg.cli import options as o
from acfg.cli.guidance import numbers
from acfg.cli.terminal import note
from acfg.settings import PLAIN_KEYWORDS, Settings

KINDS = {name: o.kind_of(o.SAMPLER[name]) for name in PLAIN_KEYWORDS if name != "stop"}
# A repeated flag adds to these lists. Any other flag once took a single value, of which the last counted.
REPEATABLE = ("steps", "cache", "speed")
LISTS = [name for name, kind in KINDS.items() if kind is not bool and name != "suffix"]  # a suffix may hold commas
HELP = {"length": "Answer tokens.  [default: the task's, 256 for the paper's]"}


def _flag(name: str) -> tuple[Any, Any]:
    help, _, default = HELP.get(name, get_args(PLAIN_KEYWORDS[name])[1]).partition("  [default: ")
    if not default and getattr(Settings, name) is not None:
        default = f"{getattr(Settings, name)}]"
    listed = o.LISTED if name in REPEATABLE else "Comma-separated."
    return o.flag(list[str], f"{help.rstrip('.')}. {listed}" + (f"  [default: {default}" if default else ""))


SWEEPS: o.Flags = {name: _flag(name) for name in LISTS}


def last_of_repeated(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of the command line."""
    repeated = [name for name in LISTS if name not in REPEATABLE and len(given.get(name, ())) > 1]
    for name in repeated:
        note(f"--{name.replace('_', '-')} is repeated, and the last counts. For a list, put commas between the values")
    return dict(given) | {name: given[name][-1:] for name in repeated}


def sampler_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those among the flags, with their lists as values of the right type. `none` leaves a number unset."""
    settings = {name: value for name, value in flags.items() if name in PLAIN_KEYWORDS}
    for name in (name for name in LISTS if settings.get(name)):
        parts = o.split(name, settings[name])
        settings[name] = parts if KINDS[name] is str else numbers(name, parts, KINDS[name], allow_none=True)
    return settings
