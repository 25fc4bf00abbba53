"""Combines the flags and the config of `acfg eval` into the options and guidances of each task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import acfg
from acfg.cli import options as o
from acfg.cli.config_file import Named
from acfg.cli.guidance import option_values, parse_assignments, parse_numbers
from acfg.cli.samplers import SAMPLER_LIST, build_samplers
from acfg.cli.sweeps import sampler_settings
from acfg.evals.task_guidances import GuidanceList, StaticWithoutScale, TaskGuidances
from acfg.evals.tasks.options import PER_TASK, TUNING_FLAGS, Options
from acfg.evals.tasks.planning import puzzle_of
from acfg.evals.tasks.presets import SUITES
from acfg.method.builtin import Static
from acfg.method.options import accepted, check_applicable, find, grid, name_of

Flags = Mapping[str, Any]
RUN_KEYS = ("seed", "preset", "allow_unsafe_code", "tune", *TUNING_FLAGS)


@dataclass
class _GuidanceGrid:
    """A guidance, with a list of values for each of its options."""

    name: str
    values: dict[str, list[Any]]

    def build_guidances(self, load: Callable[[str], "acfg.Model"]) -> GuidanceList:
        values = dict(self.values)
        if "weak_model" in values:
            values["weak_model"] = list(map(load, values["weak_model"]))
        guidances = grid([self.name], values)
        return [
            StaticWithoutScale(each) if type(each) is Static and "scale" not in values else each for each in guidances
        ]


class Study:
    """The tasks, options and guidances of one `acfg eval` command.

    Flags override the config. In the config, a task's settings override the run's, and a guidance's settings override
    those of the task or run that lists it. Everything except a weak model is checked before any model loads.
    """

    def __init__(self, defaults: Flags, config: Flags, given: Flags) -> None:
        self.config, self.given = config, given
        self.flags = {**defaults, **config, **given}
        if "tune_first" in given and "tune_only" not in given:
            self.flags["tune_only"] = False
        if "tasks" in given:
            self.tasks = o.split("tasks", given["tasks"])
        else:
            self.tasks = [name for name, _ in config.get("tasks", ())]
        if not self.tasks:
            raise ValueError("give --tasks, or a --config that has them")
        by_task = self._settings_by_task(self._build_options({}))
        self.options = self._build_options(by_task)
        self.shared = list(self._guidance_grids({}))
        self.per_task = {
            name: list(self._guidance_grids(each))
            for name, each in by_task.items()
            if "guidance" in each or option_values(each)
        }
        self._check_grids()

    def _settings_by_task(self, options: Options) -> dict[str, Flags]:
        """Each task's settings in the config. A puzzle's settings override its suite's, and a level's override both."""
        configured: dict[str, Flags] = {}
        for name, settings in self.config.get("tasks", ()):
            if settings and configured.setdefault(options.absolute_name(name), settings) is not settings:
                raise ValueError(f"the config has settings for the task {name} twice")
        by_task: dict[str, Flags] = {}
        for task, names in options.entries().items():
            names = [*([task.partition(":")[0]] if puzzle_of(task) else []), *names]
            suites = [suite for suite, members in SUITES.items() if set(members) & set(names)]
            suites.sort(key=lambda suite: -len(SUITES[suite]))
            chain = [*suites, *(name for name in names if name not in SUITES)]
            if merged := {key: value for name in chain for key, value in configured.get(name, {}).items()}:
                by_task[task] = merged
        return by_task

    def _build_options(self, by_task: Mapping[str, Flags]) -> Options:
        flags = self.flags
        general = _task_settings({**self.config, **self.given}) | self._sampler_setting({})
        per_task = {
            name: {key: value for key, value in _task_settings(each).items() if key not in self.given}
            | (self._sampler_setting(each) if each.keys() & SAMPLER_LIST.keys() else {})
            for name, each in by_task.items()
        }
        per_guidance = self._per_guidance({})
        for name, each in by_task.items():
            if (for_task := self._per_guidance(each)) != per_guidance:
                per_task[name]["per_guidance"] = for_task
        return Options(
            tasks=self.tasks,
            data_dir=flags["data_dir"],
            include_path=flags["include_path"],
            instructions=dict(map(_parse_instruction, flags["instruction"] or ())),
            seeds=parse_numbers("seeds", flags["seeds"] or [], int),
            sampler={key: value for key, value in general.items() if key not in PER_TASK},
            per_task={name: each for name, each in per_task.items() if each},
            per_guidance=per_guidance,
            **{key: value for key, value in general.items() if key in PER_TASK},
            **{key: flags[key] for key in RUN_KEYS},
        )

    def _sampler_setting(self, task: Flags) -> dict[str, Any]:
        """The `sampler` setting of a task. A sampler that --sampler names keeps its options from the config."""
        flags = {**self.config, **task}
        named = flags.get("sampler") or []
        if "sampler" in self.given:
            names = o.split("sampler", self.given["sampler"])
            configured, named = named, []
            for name in names:
                named += [entry for entry in configured if entry.name == name] or [Named(name, {})]
        if "sampler_option" in self.given:  # the flag overrides the same option in the config
            given = parse_assignments("sampler-option", self.given["sampler_option"])
            named = list(named)
            for i, (name, own) in enumerate(named):
                texts = own.get("option", ())
                kept = [text for text in texts if given.keys().isdisjoint(parse_assignments("", [text]))]
                named[i] = Named(name, {"option": kept})
        if not (samplers := build_samplers(flags | dict(self.given) | {"sampler": named})):
            return {}

        from acfg.evals.identity import with_identified_samplers

        return with_identified_samplers({"sampler": samplers})

    def _per_guidance(self, task: Flags) -> dict[str, dict[str, Any]]:
        """The sampler settings listed under each guidance, except those that a flag or the task overrides."""
        by_guidance: dict[str, dict[str, Any]] = {}
        for (name, settings), overrides_task in self._guidance_entries(task):
            overridden = {*self.given, *(() if overrides_task else task)}
            kept = {key: value for key, value in settings.items() if key not in overridden}
            sampling = sampler_settings(kept)
            if kept.keys() & SAMPLER_LIST.keys():
                sampling |= self._sampler_setting({**task, **kept})
            if by_guidance.setdefault(name_of(find(name)), sampling) != sampling:
                raise ValueError(f"{name} is listed twice with different sampler settings: use lists of values instead")
        return {name: sampling for name, sampling in by_guidance.items() if sampling}

    def _guidance_entries(self, task: Flags) -> list[tuple[Named, bool]]:
        """Each guidance of a task, and whether its settings override the task's."""
        entries = [(entry, False) for entry in self.config.get("guidance", [Named("adaptive", {})])]
        if "guidance" in task:
            entries = [each for entry in task["guidance"] for each in _resolve_entry(entry, entries)]
        if "guidance" in self.given:
            names = dict.fromkeys(o.split("guidance", self.given["guidance"]))
            entries = [each for name in names for each in _resolve_entry(Named(name, {}), entries)]
        return entries

    def _guidance_grids(self, task: Flags) -> Iterator[_GuidanceGrid]:
        for (name, settings), overrides_task in self._guidance_entries(task):
            kind = find(name)
            check_applicable([kind], list(option_values(settings)))
            layers = [self.config, task, settings] if overrides_task else [self.config, settings, task]
            values = {key: each for layer in (*layers, self.given) for key, each in option_values(layer).items()}
            yield _GuidanceGrid(name, {key: each for key, each in values.items() if key in accepted(kind)})

    def _check_grids(self) -> None:
        kinds = list(dict.fromkeys(find(each.name) for each in self.grids))
        check_applicable(kinds, list(option_values(self.given)))
        # --guidance and --tasks may leave out the guidance that an option in the config is meant for.
        if "guidance" not in self.given and "tasks" not in self.given:
            check_applicable(kinds, list(option_values(self.config)))
            for name, settings in self.config["tasks"]:
                grids = self.per_task.get(self.options.absolute_name(name), [])
                # A suite has no grids of its own, and its options may apply to only some of its tasks.
                check_applicable([find(each.name) for each in grids] or kinds, list(option_values(settings)))
        for each in self.grids:
            if "weak_model" not in each.values:
                grid([each.name], each.values)

    @property
    def grids(self) -> list[_GuidanceGrid]:
        return [each for grids in (self.shared, *self.per_task.values()) for each in grids]

    def task_guidances(self, load: Callable[[str], "acfg.Model"]) -> TaskGuidances:
        load_once = cache(load)

        def build_guidances(grids: list[_GuidanceGrid]) -> GuidanceList:
            return [each for guidance_grid in grids for each in guidance_grid.build_guidances(load_once)]

        return TaskGuidances(
            build_guidances(self.shared), {name: build_guidances(grids) for name, grids in self.per_task.items()}
        )


def _resolve_entry(entry: Named, earlier: list[tuple[Named, bool]]) -> list[tuple[Named, bool]]:
    """An entry without settings stands for the earlier entries of the same name, if there are any."""
    same_name = [each for each in earlier if each[0].name == entry.name]
    return same_name if same_name and not entry.settings else [(entry, True)]


def _task_settings(flags: Flags) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if key in PER_TASK} | sampler_settings(flags)


def _parse_instruction(text: str) -> tuple[str, str]:
    puzzle, equals, instruction = text.partition("=")
    if not equals:
        raise ValueError(f"--instruction must be countdown=TEXT or sudoku=TEXT, not {text!r}")
    return puzzle, instruction
