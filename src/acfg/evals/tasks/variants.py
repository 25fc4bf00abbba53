"""The sampler's settings in an evaluation. Each may be a list, and a guidance may have settings of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from acfg.errors import SettingError
from acfg.settings import CACHES_TAKING, PARALLEL_RULES, PLAIN_KEYWORDS, SamplerKeywords, Settings, check_grid_size
from acfg.util.checks import as_list

# Those that may be lists. Labels show them in this order, which for the first four is released.
SWEPT = tuple(dict.fromkeys(("steps", "cache", "speed", "sampler", *(n for n in PLAIN_KEYWORDS if n != "stop"))))


@dataclass(frozen=True)
class Variant:
    """One combination of the lists' values."""

    label: dict[str, Any]  # what tells it from the others
    sampler: dict[str, Any]  # all its settings
    guidance: str | None  # the one that it is for. None is all that have no settings of their own


def variants(shared: Mapping[str, Any], per_guidance: Mapping[str, Mapping[str, Any]]) -> Iterator[Variant]:
    for guidance, own in [(None, {}), *per_guidance.items()]:
        given = {**shared, **own}
        lists = {name: given[name] for name in SWEPT if isinstance(given.get(name), list)}
        check_grid_size(prod(map(len, lists.values())))
        for values in product(*lists.values()):
            sampler = given | dict(zip(lists, values, strict=True))
            for name, caches in CACHES_TAKING.items():  # a cache's option is for those of the caches that take it
                if "cache" in lists and sampler["cache"] not in caches and set(caches) & set(lists["cache"]):
                    sampler.pop(name, None)
            Settings.of(sampler)
            named = [name for name in (*SWEPT, "stop") if name in sampler and (name in lists or name in own)]
            yield Variant({name: sampler[name] for name in named}, sampler, guidance)


def stored_sampler(given: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in given.items():
        if name in Settings.__dataclass_fields__ and name not in SamplerKeywords.__annotations__:
            raise SettingError(f"{name} does not apply to an evaluation: the tasks decide what the requests are", name)
        if name in SWEPT and isinstance(listed := as_list(value), list | tuple | range) and listed:
            values = list(dict.fromkeys(_as_stored(name, each) for each in listed))
            stored[name] = values if len(values) > 1 else values[0]
        else:
            stored[name] = _as_stored(name, value)
    return stored


def _as_stored(name: str, given: Any) -> Any:
    """As the command's flag would give it, so that `temperature=1` and `--temperature 1` have one key."""
    companions = {"cache": "near"} if name in CACHES_TAKING else {}  # whether it goes with the cache is checked later
    value = getattr(Settings.of({name: given} | companions), name)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return list(value)
    return float(value) if name in ("temperature", "top_p", "edit_threshold", *PARALLEL_RULES) else int(value)
