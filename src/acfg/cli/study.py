"""From the flags of `acfg eval` and its config, to the options and the guidances of each task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import acfg
from acfg.cli import options as o
from acfg.cli.config_file import Named
from acfg.cli.guidance import assignments, numbers, option_values
from acfg.cli.samplers import SAMPLER_LIST, samplers_of
from acfg.cli.sweeps import sampler_settings
from acfg.evals.lineup import Entrants, Lineup, Unscaled
from acfg.evals.tasks.options import PER_TASK, TUNING_FLAGS, Options
from acfg.evals.tasks.planning import puzzle_of
from acfg.evals.tasks.presets import SUITES
from acfg.method.builtin import Static
from acfg.method.options import accepted, check_applicable, find, grid, name_of

Flags = Mapping[str, Any]
OF_THE_RUN = ("seed", "preset", "allow_unsafe_code", "tune", *TUNING_FLAGS)


@dataclass
class _Arm:
    """A guidance, with the lists of values that make its grid."""

    name: str
    values: dict[str, list[Any]]

    def entrants(self, load: Callable[[str], "acfg.Model"]) -> Entrants:
        values = dict(self.values)
        if "weak_model" in values:
            values["weak_model"] = list(map(load, values["weak_model"]))
        cells = grid([self.name], values)
        return [Unscaled(each) if type(each) is Static and "scale" not in values else each for each in cells]


class Study:
    """A flag that was given lies over all that the config says, a task's settings over the run's, and a guidance's
    over those beside it. All but a weak model is checked at once, before any model loads."""

    def __init__(self, defaults: Flags, config: Flags, given: Flags) -> None:
        self.config, self.given = config, given
        self.flags = {**defaults, **config, **given}
        if "tune_first" in given and "tune_only" not in given:
            self.flags["tune_only"] = False
        self.tasks = (
            o.split("tasks", given["tasks"]) if "tasks" in given else [name for name, _ in config.get("tasks", ())]
        )
        if not self.tasks:
            raise ValueError("give --tasks, or a --config that has them")
        own = self._own_settings(self._options({}))
        self.options = self._options(own)
        self.shared = list(self._arms({}))
        self.per_task = {
            name: list(self._arms(each)) for name, each in own.items() if "guidance" in each or option_values(each)
        }
        self._check_arms()

    def _own_settings(self, options: Options) -> dict[str, Flags]:
        """For each task that runs, what the config says of its suite, then of all its levels, then of itself."""
        configured: dict[str, Flags] = {}
        for name, settings in self.config.get("tasks", ()):
            if settings and configured.setdefault(options.whole_name(name), settings) is not settings:
                raise ValueError(f"the config gives the task {name} settings twice")
        found: dict[str, Flags] = {}
        for task, names in options.entries().items():
            names = [*([task.partition(":")[0]] if puzzle_of(task) else []), *names]
            suites = [suite for suite, members in SUITES.items() if set(members) & set(names)]
            suites.sort(key=lambda suite: -len(SUITES[suite]))
            chain = [*suites, *(name for name in names if name not in SUITES)]
            if merged := {key: value for name in chain for key, value in configured.get(name, {}).items()}:
                found[task] = merged
        return found

    def _options(self, own: Mapping[str, Flags]) -> Options:
        flags = self.flags
        general = _task_settings({**self.config, **self.given}) | self._samplers({})
        per_task = {
            name: {key: value for key, value in _task_settings(each).items() if key not in self.given}
            | (self._samplers(each) if each.keys() & SAMPLER_LIST.keys() else {})
            for name, each in own.items()
        }
        per_guidance = self._per_guidance({})
        for name, each in own.items():
            if (found := self._per_guidance(each)) != per_guidance:
                per_task[name]["per_guidance"] = found
        return Options(
            tasks=self.tasks,
            data_dir=flags["data_dir"],
            include_path=flags["include_path"],
            instructions=dict(map(_instruction, flags["instruction"] or ())),
            seeds=numbers("seeds", flags["seeds"] or [], int),
            sampler={key: value for key, value in general.items() if key not in PER_TASK},
            per_task={name: each for name, each in per_task.items() if each},
            per_guidance=per_guidance,
            **{key: value for key, value in general.items() if key in PER_TASK},
            **{key: flags[key] for key in OF_THE_RUN},
        )

    def _samplers(self, task: Flags) -> dict[str, Any]:
        """As a setting. A bare name among the flags keeps the options that the config gives it."""
        flags = {**self.config, **task}
        named = flags.get("sampler") or []
        if "sampler" in self.given:
            names = o.split("sampler", self.given["sampler"])
            named = [each for name in names for each in [e for e in named if e.name == name] or [Named(name, {})]]
        if "sampler_option" in self.given:  # they override a sampler's own
            given = assignments("sampler-option", self.given["sampler_option"])
            for i, (name, own) in enumerate(named := list(named)):
                kept = [text for text in own.get("option", ()) if not assignments("", [text]).keys() & given.keys()]
                named[i] = Named(name, {"option": kept})
        if not (samplers := samplers_of(flags | dict(self.given) | {"sampler": named})):
            return {}

        from acfg.evals.identity import with_identified_samplers

        return with_identified_samplers({"sampler": samplers})

    def _per_guidance(self, task: Flags) -> dict[str, dict[str, Any]]:
        """The sampler's settings that stand under a guidance, but for those that a flag or the task overrides."""
        found: dict[str, dict[str, Any]] = {}
        for (name, settings), is_own in self._entries(task):
            overridden = {*self.given, *(() if is_own else task)}
            kept = {key: value for key, value in settings.items() if key not in overridden}
            own = sampler_settings(kept)
            if kept.keys() & SAMPLER_LIST.keys():
                own |= self._samplers({**task, **kept})
            if found.setdefault(name_of(find(name)), own) != own:
                raise ValueError(f"{name} is listed twice with other settings of the sampler: give it lists instead")
        return {name: own for name, own in found.items() if own}

    def _entries(self, task: Flags) -> list[tuple[Named, bool]]:
        """Each guidance, and whether its settings are the task's own. A bare name keeps what stands elsewhere."""
        entries = [(entry, False) for entry in self.config.get("guidance", [Named("adaptive", {})])]
        if "guidance" in task:
            entries = [each for entry in task["guidance"] for each in _named(entry, entries)]
        if "guidance" in self.given:
            names = dict.fromkeys(o.split("guidance", self.given["guidance"]))
            entries = [each for name in names for each in _named(Named(name, {}), entries)]
        return entries

    def _arms(self, task: Flags) -> Iterator[_Arm]:
        for (name, settings), is_own in self._entries(task):
            kind = find(name)
            check_applicable([kind], list(option_values(settings)))
            layers = [self.config, task, settings] if is_own else [self.config, settings, task]
            values = {key: each for layer in (*layers, self.given) for key, each in option_values(layer).items()}
            yield _Arm(name, {key: each for key, each in values.items() if key in accepted(kind)})

    def _check_arms(self) -> None:
        kinds = list(dict.fromkeys(find(arm.name) for arm in self.arms))
        check_applicable(kinds, list(option_values(self.given)))
        if "guidance" not in self.given and "tasks" not in self.given:  # they may leave out what the config meant
            check_applicable(kinds, list(option_values(self.config)))
            for name, settings in self.config["tasks"]:
                if arms := self.per_task.get(self.options.whole_name(name)):
                    check_applicable([find(arm.name) for arm in arms], list(option_values(settings)))
                else:  # a suite's option may concern only some of its tasks
                    check_applicable(kinds, list(option_values(settings)))
        for arm in self.arms:
            if "weak_model" not in arm.values:
                grid([arm.name], arm.values)

    @property
    def arms(self) -> list[_Arm]:
        return [arm for arms in (self.shared, *self.per_task.values()) for arm in arms]

    def lineup(self, load: Callable[[str], "acfg.Model"]) -> Lineup:
        load_once = cache(load)

        def entrants(arms: list[_Arm]) -> Entrants:
            return [each for arm in arms for each in arm.entrants(load_once)]

        return Lineup(entrants(self.shared), {name: entrants(arms) for name, arms in self.per_task.items()})


def _named(entry: Named, earlier: list[tuple[Named, bool]]) -> list[tuple[Named, bool]]:
    alike = [each for each in earlier if each[0].name == entry.name]
    return alike if alike and not entry.settings else [(entry, True)]


def _task_settings(flags: Flags) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if key in PER_TASK} | sampler_settings(flags)


def _instruction(text: str) -> tuple[str, str]:
    puzzle, equals, instruction = text.partition("=")
    if not equals:
        raise ValueError(f"--instruction must be countdown=TEXT or sudoku=TEXT, not {text!r}")
    return puzzle, instruction
