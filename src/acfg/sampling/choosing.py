"""Resolves the `sampler` setting to a function with its options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from itertools import product
from math import prod
from typing import Any, Self

from acfg.errors import SettingError, check_choice, check_grid_size, check_integer, check_number
from acfg.method.importing import code_name, import_function
from acfg.sampling import samplers
from acfg.sampling.samplers.remdm import ETA_TIMES_STEPS
from acfg.settings import BUILT_IN_SAMPLERS, EDITING, PARALLEL_RULES, Settings

MAX_FORKS = 256


class Sampler(str):
    """A sampler function with its options. Runs store only its string value, a label such as `remdm(eta=0.1)`."""

    function: Callable[..., Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any], options: dict[str, Any], label: str | None = None) -> Self:
        shown = ", ".join(f"{key}={getattr(value, '__name__', value)!s:.40}" for key, value in sorted(options.items()))
        self = cls(label or code_name(function) + (f"({shown})" if shown else ""))
        self.function, self.options = function, options
        return self

    @property
    def is_built_in(self) -> bool:
        return any(self.function is getattr(samplers, name) for name in BUILT_IN_SAMPLERS)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # an option may be a large model


DEFAULT = Sampler.of(samplers.default, {}, "default")


def sampler_of(settings: Settings) -> Sampler:
    """The sampler that the settings name. Raises if a built-in sampler does not support the settings."""
    sampler = choose(settings.sampler, settings.sampler_options or {})
    if sampler.is_built_in:
        _check_built_in(sampler.function.__name__, sampler.options, settings)
    return sampler


def sweep(given: Any, options: Mapping[str, Any]) -> list[Sampler]:
    """One sampler for each combination of the options that it accepts. An option may be a list of values."""
    function, fixed = _function_and_options(given)
    values = {name: v if isinstance(v, list | tuple) else [v] for name, v in options.items() if _takes(function, name)}
    check_grid_size(prod(map(len, values.values())))
    return [choose(function, fixed | dict(zip(values, each, strict=True))) for each in product(*values.values())]


def check_applicable(chosen: Sequence[Sampler], options: Iterable[str]) -> None:
    for name in options:
        if not any(_takes(sampler.function, name) for sampler in chosen):
            names = ", ".join(dict.fromkeys(code_name(sampler.function) for sampler in chosen))
            raise SettingError(f"{name:.80} does not apply to sampler {names}", "sampler_options")


def _takes(function: Callable[..., Any], option: str) -> bool:
    parameters = list(signature(function).parameters.values())[1:]  # the first is the canvas
    return any(each.name == option or each.kind is each.VAR_KEYWORD for each in parameters)


def choose(given: Any, options: Mapping[str, Any]) -> Sampler:
    """Make a `Sampler` from a built-in's name, `file.py:function`, `package.module:function`, or a function."""
    if isinstance(given, Sampler) and not options:
        return given
    function, fixed = _function_and_options(given)
    options = fixed | dict(options)
    if function is samplers.default and not options:
        return DEFAULT
    reward = options.get("reward")
    if reward is not None and (function is samplers.smc or (isinstance(reward, str) and ":" in reward)):
        options = {**options, "reward": _resolve_function(reward, "reward")}
    try:
        signature(function).bind(None, **options)
    except TypeError as error:
        raise SettingError(f"sampler {code_name(function)} cannot be called: {error}", "sampler_options") from None
    return Sampler.of(function, dict(options))


def _function_and_options(given: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if isinstance(given, Sampler):
        return given.function, given.options
    if isinstance(given, str) and ":" not in given:
        hint = f"choose from {', '.join(BUILT_IN_SAMPLERS)}, or name a function as in mine.py:function"
        check_choice("sampler", given, BUILT_IN_SAMPLERS, hint)
        return getattr(samplers, given), {}
    function = _resolve_function(given, "sampler")
    if isinstance(function, partial) and not function.args:
        return function.func, function.keywords
    return function, {}


def _resolve_function(given: Any, setting: str) -> Callable[..., Any]:
    if isinstance(given, str) and ":" in given:
        return import_function(given, setting)
    if not callable(given):
        raise SettingError(f"{setting} must be a function, or name one as in mine.py:name, not {given!r:.80}", setting)
    return given


def _check_built_in(name: str, options: dict[str, Any], settings: Settings) -> None:
    """Check a built-in sampler's options, and reject the settings that it does not support."""
    unsupported: tuple[str, ...] = ()
    if name == "remdm":
        unsupported = (*PARALLEL_RULES, *EDITING, "steps_per_block")
        check_choice("variant", options.get("variant", "cap"), ETA_TIMES_STEPS)
        check_number("eta", options.get("eta") or 0, high=1)
    if name == "smc":
        unsupported = EDITING
        check_integer("particles", options.get("particles", 1), high=MAX_FORKS)
        check_integer("every", options.get("every", 0), low=0)
        check_number("strength", options.get("strength") or 0)
        if not settings.is_random:
            raise SettingError("sampler smc needs a temperature above 0: greedy particles are all the same", "sampler")
    if name == "speculative":
        check_integer("depth", options.get("depth", 1), high=MAX_FORKS)
        if settings.is_random:
            raise SettingError("sampler speculative is greedy: it takes no temperature and no random order", "sampler")
    refused = [setting for setting in unsupported if getattr(settings, setting) is not None]
    if name in ("smc", "speculative") and settings.reuse_setting:
        refused.append(settings.reuse_setting)
    if refused:
        raise SettingError(f"{refused[0]} does not work with sampler {name}", refused[0])
