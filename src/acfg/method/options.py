"""Converts between a guidance and its name and options. The options are its constructor's arguments and CONTROLS."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache
from inspect import Parameter, signature
from itertools import product
from math import prod
from typing import Any, NamedTuple, get_args

from acfg.errors import GuidanceError, SettingError, check_choice, check_grid_size
from acfg.method.builtin import BUILT_IN, Adaptive
from acfg.method.guidance import ARGUMENTS, CONTROLS, Guidance, check_guidance, is_built_in
from acfg.method.importing import activate_folder_of, import_class

Kind = type[Guidance] | None
NAMES = ("none", *BUILT_IN)
PLAIN = (bool, int, float, str, type(None), list, tuple, set, dict)


@lru_cache
def parameters(kind: Kind) -> dict[str, Parameter]:
    """The parameters of the class's constructor. If that takes **keywords, those of its base classes are included."""
    found: dict[str, Parameter] = {}
    for base in kind.__mro__[:-1] if kind else ():
        if "__init__" in vars(base):
            _, *own = signature(vars(base)["__init__"]).parameters.values()
            for parameter in own:
                if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                    found.setdefault(parameter.name, parameter)
            if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in own):
                break
    return found


class Option(NamedTuple):
    """An option of a built-in guidance. Each is a flag of the command, and a field of the server's requests."""

    kind: Any
    help: str
    default: Any


def _flag_name(parameter: Parameter) -> str:
    """The name in a built-in option's annotation, as in `Annotated[type, help, name]`, or else the parameter's own."""
    is_built_in_option = any(parameter.annotation is option.annotation for option in _BUILT_IN_PARAMETERS)
    parts = get_args(parameter.annotation)
    return parts[2] if is_built_in_option and len(parts) == 3 else parameter.name


_BUILT_IN_PARAMETERS = [each for kind in (Adaptive, *BUILT_IN.values()) for each in parameters(kind).values()]
OPTIONS = {_flag_name(p): Option._make((*get_args(p.annotation)[:2], p.default)) for p in _BUILT_IN_PARAMETERS}
TEXT_OPTIONS = ("negative_prompt", "weak_model")  # a flag or a request gives these as text, which may hold commas


def accepted(kind: Kind) -> dict[str, str]:
    """The options that the class accepts: from each option's name or flag name to its name in the constructor."""
    if kind is None:
        return {}
    own = {alias: name for name, each in parameters(kind).items() for alias in (name, _flag_name(each))}
    return dict(zip(CONTROLS, CONTROLS, strict=True)) | own


def find(name: str) -> Kind:
    """The class for a built-in guidance's name, or for `file.py:Class` or `package.module:Class`."""
    if ":" in name:
        return import_class(name)
    check_choice("guidance", name, NAMES, hint=f"choose from {', '.join(NAMES)}, or name a class as in mine.py:Class")
    return BUILT_IN.get(name)


def name_of(guidance: Guidance | Kind) -> str:
    if guidance is None:
        return "none"
    kind = guidance if isinstance(guidance, type) else type(guidance)
    return next((name for name, built_in in BUILT_IN.items() if kind is built_in), kind.__name__)


def options_of(guidance: Guidance | None) -> dict[str, Any]:
    if guidance is None:
        return {}
    options = {name: getattr(guidance, name, None) for name in parameters(type(guidance))}
    if not is_built_in(guidance):
        options = _arguments_of(guidance)
    for name in options.keys() & set(CONTROLS):
        is_stored = name in vars(guidance) or options[name] == getattr(guidance, name)
        if options[name] is not None and not is_stored:
            message = f"{type(guidance).__name__} takes {name}, so it must store it as self.{name}, where acfg reads it"
            raise GuidanceError(message, guidance)
    return options | {name: getattr(guidance, name) for name in CONTROLS}


def _arguments_of(guidance: Guidance) -> dict[str, Any]:
    """The arguments that the guidance was constructed with, updated by any attribute that was changed later."""
    kind: Any = type(guidance)
    arguments, keywords = vars(guidance)[ARGUMENTS]
    found = {name: each.default for name, each in parameters(kind).items() if each.default is not each.empty}
    found |= dict(zip(parameters(kind), arguments, strict=False)) | keywords
    if is_dataclass(kind):
        found |= {each.name: getattr(guidance, each.name) for each in fields(kind) if each.name in found}
    for name in found.keys() & vars(guidance).keys() - set(CONTROLS):
        current, argument = vars(guidance)[name], found[name]
        differs = isinstance(current, PLAIN) and isinstance(argument, PLAIN) and repr(current) != repr(argument)
        # If a new instance has the same value, the constructor derived it from the argument, and nobody changed it.
        if differs and repr(current) != repr(getattr(kind(*arguments, **keywords), name, None)):
            found[name] = current
    return {name: found[name] for name in (*parameters(kind), *found) if name in found}


def build(kind: Kind, given: dict[str, Any]) -> Guidance | None:
    check_applicable([kind], list(given))
    if kind is None:
        return None
    names = accepted(kind)
    options = {names[option]: value for option, value in given.items()}
    if len(options) < len(given):
        listed = ", ".join(given)
        raise SettingError(f"an option of {name_of(kind)!r} is given under two names, among {listed}", "options")
    for name, parameter in parameters(kind).items():
        if parameter.default is parameter.empty and name not in options:
            raise SettingError(f"guidance {name_of(kind)!r} needs {_flag_name(parameter)}", "guidance")
    activate_folder_of(kind)
    try:
        guidance = kind(**{name: value for name, value in options.items() if name in parameters(kind)})
    except Exception as error:
        if kind in BUILT_IN.values() or isinstance(error, SettingError):
            raise
        raise GuidanceError(f"{kind.__name__} could not be constructed: {type(error).__name__}: {error}") from error
    for name in options.keys() & set(CONTROLS):
        if name not in parameters(kind) or name not in vars(guidance):  # the constructor did not store it
            object.__setattr__(guidance, name, options[name])
    check_guidance(guidance)
    return guidance


def check_applicable(kinds: Sequence[Kind], options: Sequence[str]) -> None:
    for option in options:
        if not any(option in accepted(kind) for kind in kinds):
            names = ", ".join(repr(name_of(kind)) for kind in kinds)
            raise SettingError(f"{option} does not apply to guidance {names}", option)


def grid(names: Sequence[str], values: dict[str, list[Any]]) -> list[Guidance | None]:
    """Each guidance at every combination of the values that apply to it."""
    kinds = [find(name) for name in dict.fromkeys(names)]
    check_applicable(kinds, list(values))
    guidances: list[Guidance | None] = []
    for kind in kinds:
        options = [option for option in accepted(kind) if option in values]
        check_grid_size(len(guidances) + prod(len(values[option]) for option in options))
        for combination in product(*(values[option] for option in options)):
            guidances.append(build(kind, dict(zip(options, combination, strict=True))))
    return guidances


@dataclass
class Menu:
    """The guidances that a server request or a chat user may choose. Choosing one never imports or loads anything."""

    named: list[Kind] = field(default_factory=lambda: [None])  # named at startup; the first is the default
    values: dict[str, list[Any]] = field(default_factory=dict)  # option values from startup; the first is the default

    def __post_init__(self) -> None:
        self.kinds: dict[str, Kind] = {"none": None, **BUILT_IN}
        for kind in self.named:
            if self.kinds.setdefault(name_of(kind), kind) is not kind:
                raise SettingError(f"two guidances are named {name_of(kind)}: rename one", "guidance")
            self.build(name_of(kind), {})

    def build(self, name: str | None, chosen: dict[str, Any]) -> Guidance | None:
        name = name_of(self.named[0]) if name is None else name
        check_choice("guidance", name, list(self.kinds))
        kind = self.kinds[name]
        defaults = {option: values[0] for option, values in self.values.items() if option in accepted(kind)}
        return build(kind, defaults | chosen)
