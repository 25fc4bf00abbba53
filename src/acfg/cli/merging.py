"""Merges the flags and the config of `acfg eval` into the arguments of `acfg.evaluate`, and so into a spec.

Flags override the config. In the config, a task's settings override the run's, and a guidance's or a method's settings
override those of the task or run that lists it.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from typing import Any

import acfg
from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.building import option_values
from acfg.cli.config_file import Named
from acfg.evals.keywords import Method, guidance_grid, spec_of
from acfg.evals.records import guidance_record
from acfg.evals.spec import PER_TASK, SUITES, TUNING_FLAGS, Layer, Listed, Spec, without
from acfg.evals.tasks.planning import puzzle_of
from acfg.method.options import Kind, accepted, check_applicable, find, name_of
from acfg.settings import DECLARED

Flags = Mapping[str, Any]
Load = Callable[[str], "acfg.Model"]
RUN_KEYS = ("data_dir", "include_path", "seed", "preset", "allow_unsafe_code", "tune")


class Merged:
    def __init__(self, defaults: Flags, config: Flags, given: Flags) -> None:
        self.config, self.given = config, given
        self.flags = {**defaults, **config, **given}
        if "tune_first" in given and "tune_only" not in given:
            self.flags["tune_only"] = False
        self.tasks = o.split("tasks", given["tasks"]) if "tasks" in given else [n for n, _ in config.get("tasks", ())]
        if not self.tasks:
            raise ValueError("give --tasks, or a --config that has them")

    def spec(self, load: Load | None = None) -> Spec:
        """`load` loads a weak model. Without it, the spec is good for checking and for building the tasks."""
        flags, kinds = self.flags, list[Kind]()
        guidances, per_guidance = self._guidances({}, load, kinds)
        per_task = {}
        for name, task in self._settings_by_task().items():
            layer = {key: task[key] for key in task if key in PER_TASK and key not in self.given}
            layer |= self._sampler_settings(without(task, self.given), task, bool(task.keys() & o.SAMPLER_LIST))
            own, own_per_guidance = self._guidances(task, load, kinds)
            if task.keys() & {"guidance", "methods"} or option_values(task):
                layer["guidances"] = own
            per_task[name] = layer | ({} if own_per_guidance == per_guidance else {"per_guidance": own_per_guidance})
        # --guidance and --tasks may leave out the guidance that an option in the config is meant for.
        is_whole = "guidance" not in self.given and "tasks" not in self.given
        for given in (self.given, *([self.config, *(task for _, task in self.config["tasks"])] if is_whole else [])):
            check_applicable(list(dict.fromkeys(kinds)), list(option_values(given)))
        general = {**self.config, **self.given}
        return spec_of(
            list(map(PurePath, self.tasks)),  # a path may hold commas
            guidances,
            self._sampler_settings(general, {}, names_sampler=True),
            per_task,
            per_guidance,
            instructions=dict(map(_parse_instruction, flags["instruction"] or ())),
            seeds=flags["seeds"] or [],
            **{key: general[key] for key in PER_TASK if key in general},
            **{key: flags[key] for key in RUN_KEYS},
            **{key: bool(flags[key]) for key in TUNING_FLAGS},
        )

    def _settings_by_task(self) -> dict[str, Flags]:
        """Each task's settings in the config. A puzzle's settings override its suite's, and a level's override both."""
        spec, configured = Spec(self.tasks, preset=self.flags["preset"]), dict[str, Flags]()
        by_task: dict[str, Flags] = {}
        for name, settings in self.config.get("tasks", ()):
            if settings and configured.setdefault(spec.absolute_name(name), settings) is not settings:
                raise ValueError(f"the config has settings for the task {name} twice")
        for task, names in spec.entries().items():
            names = [*([task.partition(":")[0]] if puzzle_of(task) else []), *names]
            suites = [suite for suite, members in SUITES.items() if set(members) & set(names)]
            suites.sort(key=lambda suite: -len(SUITES[suite]))
            chain = [*suites, *(name for name in names if name not in SUITES)]
            if merged := {key: value for name in chain for key, value in configured.get(name, {}).items()}:
                by_task[task] = merged
        return by_task

    def _sampler_settings(self, flags: Flags, context: Flags, names_sampler: bool) -> Layer:
        """The sampler's settings among `flags`. The sampler itself and its options may come from `context`."""
        settings = {name: value for name, value in flags.items() if name in DECLARED}
        samplers = self._samplers({**self.config, **context}) if names_sampler else []
        return settings | ({"sampler": samplers} if samplers else {})

    def _samplers(self, flags: Flags) -> list[Any]:
        """A sampler that --sampler names keeps its options from the config, unless --sampler-option gives them."""
        named = flags.get("sampler") or []
        if "sampler" in self.given:
            names = o.split("sampler", self.given["sampler"])
            named = [each for name in names for each in _find_again(Named(name, {}), named)]
        named = [_overridden(entry, self.given.get("sampler_option", ())) for entry in named]
        return building.samplers({**flags, **self.given}, named)

    def _entries(self, key: str, task: Flags, default: list[Named]) -> list[Named]:
        """The guidances or methods of a task. The task's settings override those that the run gives to a guidance."""
        entries = self.config.get(key, default)
        if key == "guidance":
            entries = [_overridden(entry, {*task, *option_values(task)}) for entry in entries]
        if key in task:
            entries = [each for entry in task[key] or () for each in _find_again(entry, entries)]
        if key in self.given:
            names = dict.fromkeys(o.split(key, self.given[key]))
            entries = [each for name in names for each in _find_again(Named(name, {}), entries)]
        return entries

    def _guidances(self, task: Flags, load: Load | None, kinds: list[Kind]) -> tuple[list[Any], dict[str, Layer]]:
        """A task's guidances and methods, and the guidances' sampler settings. Their classes are added to `kinds`."""

        def sampling(settings: Flags) -> Layer:
            kept = without(settings, self.given)
            return self._sampler_settings(kept, {**task, **kept}, bool(kept.keys() & o.SAMPLER_LIST.keys()))

        def grid(entry: Named, method: Flags) -> list[Listed]:
            kinds.append(kind := find(entry.name))
            check_applicable([kind], list(option_values(entry.settings)))
            layers = self.config, task, method, entry.settings, self.given
            values = {key: each for layer in layers for key, each in option_values(layer).items()}
            values = {key: values[key] for key in accepted(kind) if key in values}
            if "weak_model" in values:
                if load is None:
                    return [Listed(None, guidance_record(None) | {"guidance": name_of(kind)})]
                values["weak_model"] = list(map(load, values["weak_model"]))
            return guidance_grid(entry.name, values)

        listed: list[Any] = []
        per_guidance: dict[str, Layer] = {}
        methods = self._entries("methods", task, [])
        for entry in self._entries("guidance", task, [] if methods else [Named("adaptive", {})]):
            listed += grid(entry, {})
            if per_guidance.setdefault(name_of(kinds[-1]), own := sampling(entry.settings)) != own:
                raise ValueError(f"{entry.name} is listed twice with different sampler settings: make each a method")
        for name, settings in methods:
            entries = settings.get("guidance") or [Named("none", {})]
            check_applicable([find(entry.name) for entry in entries], list(option_values(settings)))
            if any(sampling(entry.settings) for entry in entries):
                raise ValueError(f"give the sampler's settings to the method {name}, and not to its guidance")
            guidances = [each for entry in entries for each in grid(entry, settings)]
            listed.append(Method(name, guidances, **sampling(settings)))
        return listed, {name: own for name, own in per_guidance.items() if own}


def _overridden(entry: Named, names: Collection[str]) -> Named:
    """The entry without the settings and options that have these names."""
    options = without(entry.settings.get("option") or {}, names)
    return Named(entry.name, without(entry.settings, [*names, "option"]) | ({"option": options} if options else {}))


def _find_again(entry: Named, earlier: list[Named]) -> list[Named]:
    """An entry without settings stands for the earlier entries of the same name, if there are any."""
    same_name = [each for each in earlier if each.name == entry.name]
    return same_name if same_name and not entry.settings else [entry]


def _parse_instruction(text: str) -> tuple[str, str]:
    puzzle, equals, instruction = text.partition("=")
    if not equals:
        raise ValueError(f"--instruction must be countdown=TEXT or sudoku=TEXT, not {text!r}")
    return puzzle, instruction
