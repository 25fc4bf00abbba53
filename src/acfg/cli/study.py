"""From the flags of `acfg eval` and its config, to the options and the guidances of each task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import acfg
from acfg.cli import options as o
from acfg.cli.config_file import Named
from acfg.cli.guidance import numbers, option_values
from acfg.evals.lineup import Entrants, Lineup, Unscaled
from acfg.evals.tasks.options import PER_TASK, Options
from acfg.method.builtin import Static
from acfg.method.options import accepted, check_applicable, find, grid
from acfg.settings import SamplerKeywords

Flags = Mapping[str, Any]
OF_THE_RUN = ("seed", "preset", "allow_unsafe_code", "tune", "tune_first", "tune_only", "tune_random")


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
        configured: dict[str, dict[str, Any]] = {}
        for name, settings in config.get("tasks", ()):
            if settings and configured.get(name):
                raise ValueError(f"the config gives the task {name} settings twice")
            configured[name] = settings or configured.get(name, {})
        self.tasks = o.split("tasks", given["tasks"]) if "tasks" in given else list(configured)
        if not self.tasks:
            raise ValueError("give --tasks, or a --config that has them")
        self.options = self._options({})
        # `--tasks` may leave out some of the config's, or name a suite of them.
        asked = {name for names in self.options.entries().values() for name in names}
        own = {name: each for name, each in configured.items() if each and self.options.whole_name(name) in asked}
        self.options = self._options(own)

        self.shared = list(self._arms({}))
        self.per_task = {
            name: list(self._arms(each)) for name, each in own.items() if "guidance" in each or option_values(each)
        }
        self._check_arms(own)

    def _options(self, own: Mapping[str, Flags]) -> Options:
        flags = self.flags
        general = _task_settings({**self.config, **self.given})
        per_task = {
            name: {key: value for key, value in _task_settings(each).items() if key not in self.given}
            for name, each in own.items()
        }
        return Options(
            tasks=self.tasks,
            data_dir=flags["data_dir"],
            include_path=flags["include_path"],
            instructions=dict(map(_instruction, flags["instruction"] or ())),
            seeds=numbers("seeds", flags["seeds"] or [], int),
            sampler={key: value for key, value in general.items() if key not in PER_TASK},
            per_task={name: each for name, each in per_task.items() if each},
            **{key: value for key, value in general.items() if key in PER_TASK},
            **{key: flags[key] for key in OF_THE_RUN},
        )

    def _arms(self, task: Flags) -> Iterator[_Arm]:
        entries = task.get("guidance") or self.config.get("guidance") or [Named("adaptive", {})]
        if "guidance" in self.given:
            names = dict.fromkeys(o.split("guidance", self.given["guidance"]))
            entries = [each for name in names for each in [e for e in entries if e.name == name] or [Named(name, {})]]
        for name, settings in entries:
            kind = find(name)
            check_applicable([kind], list(option_values(settings)))
            layers = [self.config, task, settings] if "guidance" in task else [self.config, settings, task]
            values = {key: each for layer in (*layers, self.given) for key, each in option_values(layer).items()}
            yield _Arm(name, {key: each for key, each in values.items() if key in accepted(kind)})

    def _check_arms(self, own: Mapping[str, Flags]) -> None:
        kinds = list(dict.fromkeys(find(arm.name) for arm in self.arms))
        check_applicable(kinds, list(option_values(self.given)))
        if "guidance" not in self.given and "tasks" not in self.given:  # they may leave out what the config meant
            check_applicable(kinds, list(option_values(self.config)))
            for name, arms in self.per_task.items():
                check_applicable([find(arm.name) for arm in arms], list(option_values(own[name])))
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


def _task_settings(flags: Flags) -> dict[str, Any]:
    settings = {key: value for key, value in flags.items() if key in (*PER_TASK, *SamplerKeywords.__annotations__)}
    if "steps" in settings:
        settings["steps"] = numbers("steps", settings["steps"], int)
    if "cache" in settings:
        settings["cache"] = o.split("cache", settings["cache"])
    return settings


def _instruction(text: str) -> tuple[str, str]:
    puzzle, equals, instruction = text.partition("=")
    if not equals:
        raise ValueError(f"--instruction must be countdown=TEXT or sudoku=TEXT, not {text!r}")
    return puzzle, instruction
