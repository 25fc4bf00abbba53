"""From what a user passes as `sampler`, to a function with its options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from itertools import product
from math import prod
from typing import Any, Self

from acfg.errors import SettingError
from acfg.method.importing import import_function
from acfg.sampling import samplers
from acfg.settings import BUILT_IN_SAMPLERS, Settings, check_grid_size
from acfg.util.checks import check_choice


class Sampler(str):
    """A function and its options. As text it is its label, such as `remdm(eta=0.1)`, which is all that runs store."""

    function: Callable[..., Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any], options: dict[str, Any], label: str | None = None) -> Self:
        shown = ", ".join(
            f"{name}={getattr(value, '__name__', value)!s:.40}" for name, value in sorted(options.items())
        )
        self = cls(label or name_of(function) + (f"({shown})" if shown else ""))
        self.function, self.options = function, options
        return self

    @property
    def is_built_in(self) -> bool:
        return any(self.function is getattr(samplers, name) for name in BUILT_IN_SAMPLERS)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # an option may be a large model


DEFAULT = Sampler.of(samplers.default, {}, "default")


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def sampler_of(settings: Settings) -> Sampler:
    """Refuses what a built-in one cannot do."""
    sampler = choose(settings.sampler, settings.sampler_options or {})
    if sampler.is_built_in:
        samplers.check(sampler.function.__name__, sampler.options, settings)
    return sampler


def sweep(given: Any, options: Mapping[str, Any]) -> list[Sampler]:
    """The sampler at every combination of those options that it takes. A list is several values."""
    function, fixed = _function_of(given)
    values = {name: v if isinstance(v, list | tuple) else [v] for name, v in options.items() if takes(function, name)}
    check_grid_size(prod(map(len, values.values())))
    return [choose(function, fixed | dict(zip(values, each, strict=True))) for each in product(*values.values())]


def check_applicable(chosen: Sequence[Sampler], options: Iterable[str]) -> None:
    for name in options:
        if not any(takes(sampler.function, name) for sampler in chosen):
            names = ", ".join(dict.fromkeys(name_of(sampler.function) for sampler in chosen))
            raise SettingError(f"{name:.80} does not apply to sampler {names}", "sampler_options")


def takes(function: Callable[..., Any], option: str) -> bool:
    _, *parameters = signature(function).parameters.values() or [None]
    return any(each and (each.name == option or each.kind is each.VAR_KEYWORD) for each in parameters)


def choose(given: Any, options: Mapping[str, Any]) -> Sampler:
    """`given` is a built-in's name, `file.py:function`, `package.module:function`, or a function."""
    if isinstance(given, Sampler) and not options:
        return given
    function, fixed = _function_of(given)
    options = fixed | dict(options)
    if function is samplers.default and not options:
        return DEFAULT
    reward = options.get("reward")
    if reward is not None and (function is samplers.smc or (isinstance(reward, str) and ":" in reward)):
        options = {**options, "reward": _imported(reward, "reward")}
    try:
        signature(function).bind(None, **options)
    except TypeError as error:
        raise SettingError(f"sampler {name_of(function)} cannot be called: {error}", "sampler_options") from None
    return Sampler.of(function, dict(options))


def _function_of(given: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if isinstance(given, Sampler):
        return given.function, given.options
    if isinstance(given, str) and ":" not in given:
        hint = f"choose from {', '.join(BUILT_IN_SAMPLERS)}, or name a function as in mine.py:function"
        check_choice("sampler", given, BUILT_IN_SAMPLERS, hint)
        return getattr(samplers, given), {}
    function = _imported(given, "sampler")
    return (function.func, function.keywords) if isinstance(function, partial) and not function.args else (function, {})


def _imported(given: Any, setting: str) -> Callable[..., Any]:
    if isinstance(given, str) and ":" in given:
        return import_function(given, setting)
    if not callable(given):
        raise SettingError(f"{setting} must be a function, or name one as in mine.py:name, not {given!r:.80}", setting)
    return given
