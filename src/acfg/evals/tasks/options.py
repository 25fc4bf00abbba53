"""What a user asked of an evaluation, and what that comes to for each task."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os.path import abspath, expanduser, isdir
from pathlib import Path
from typing import Any

from acfg.errors import SettingError
from acfg.evals.tasks.presets import PRESETS, SUITES, Preset, Recipe
from acfg.evals.tasks.user_metrics import are_functions, stored_metric
from acfg.evals.tasks.variants import Variant, stored_sampler, variants
from acfg.settings import (
    FIRST_SPEEDS,
    MAX_SAMPLES,
    SAMPLES,
    SPEEDS,
    SamplerKeywords,
    Settings,
    check_samples,
    check_seed,
    check_tune,
    with_speed,
)
from acfg.util.checks import check_choice, check_flag, check_integer, check_text
from acfg.util.reading import TABLE_ENDINGS

PER_TASK = ("limit", "shots", "samples", "chat", "system", "metric", "n", "judge")  # and the sampler's settings
TUNING_FLAGS = ("tune_first", "tune_only", "tune_random", "tune_sampler")


def is_file_task(name: str) -> bool:
    return Path(name).suffix.lower() in (*TABLE_ENDINGS, ".txt")


@dataclass(frozen=True)
class Options:
    """None, and a setting missing from `sampler`, leave the choice to the preset or the task."""

    tasks: Sequence[str] = ()
    data_dir: str | None = None
    include_path: str | None = None
    limit: int | None = None
    shots: int | None = None
    samples: int | None = None
    seed: int = 0
    chat: bool | None = None
    preset: str = "paper"
    instructions: dict[str, str] = field(default_factory=dict)
    sampler: dict[str, Any] = field(default_factory=dict)
    allow_unsafe_code: bool = False
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of the tasks that were given in memory
    system: str | None = None
    metric: str | None = None
    seeds: Sequence[int] = ()  # each takes the place of `seed` in all but the choice of items
    per_task: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a task's or a suite's name
    tune: float | None = None
    tune_first: bool = False
    tune_only: bool = False
    tune_random: bool = False
    tune_sampler: bool = False
    per_guidance: dict[str, dict[str, Any]] = field(default_factory=dict)  # by its name, its own sampler's settings
    n: int | None = None
    judge: str | None = None
    item_seed: int | None = None  # set while `seed` is one of `seeds`
    held_out_puzzles: bool = False  # the generated tasks draw only puzzles that our training leaves out
    has_recipes: bool = True  # False for a folder from when a preset concerned the planning tasks alone
    has_first_speeds: bool = False  # True for a folder from before the named speeds were retuned

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        if self.chat is None:
            self._set("chat", PRESETS[self.preset].chat)
        self._check()
        # Whole paths, so that a run can be graded again from another folder.
        self._set("tasks", list(dict.fromkeys(map(self.whole_name, self.tasks))))
        for name in ("data_dir", "include_path"):
            if folder := getattr(self, name):
                self._set(name, str(Path(folder).expanduser().resolve()))
        self._set("seeds", [int(seed) for seed in dict.fromkeys(self.seeds)])
        for name in ("metric", "judge", "per_guidance"):
            self._set(name, _stored(name, getattr(self, name)))
        self._set("sampler", stored_sampler(self.sampler))
        list(self.variants())
        self._set("per_task", {self.whole_name(name): self._stored_own(name) for name in self.per_task})
        for task in self.entries() if self.per_task else ():
            with _naming(task):
                self.for_task(task)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check(self) -> None:
        if not isinstance(self.seeds, list | tuple | range):
            raise SettingError(f"seeds must be a list of whole numbers, not {self.seeds!r:.80}", "seeds")
        for seed in (self.seed, *self.seeds):
            check_seed(seed)
        if self.limit is not None:
            check_integer("limit", self.limit)
        if self.shots is not None:
            check_integer("shots", self.shots, low=0)
        if self.samples is not None:
            check_samples(self.samples)
        if self.tune is not None:
            check_tune(self.tune)
        if self.n is not None:
            check_integer("n", self.n, high=MAX_SAMPLES)
        if self.system is not None:
            check_text("system", self.system)
        for name in ("chat", *TUNING_FLAGS):
            check_flag(name, getattr(self, name))

    def _stored_own(self, name: str) -> dict[str, Any]:
        own = self.per_task[name]
        with _naming(name):
            for key in own:
                check_choice("setting of one task", key, [*PER_TASK, "per_guidance", *SamplerKeywords.__annotations__])
            return {key: _stored(key, value) for key, value in own.items()} | stored_sampler(_of_sampler(own))

    def _with(self, own: Mapping[str, Any]) -> "Options":
        """A task's settings also override those that the run gives a guidance."""
        inherited = {
            name: {key: value for key, value in settings.items() if key not in own}
            for name, settings in self.per_guidance.items()
        }
        general = {key: own[key] for key in own if key not in _of_sampler(own)}
        general.setdefault("per_guidance", inherited)
        return replace(self, **general, sampler=self.sampler | _of_sampler(own), per_task={})

    def whole_name(self, name: str) -> str:
        return abspath(expanduser(name)) if is_file_task(name) and name not in self.rows else name

    @property
    def protocol(self) -> Preset:
        return PRESETS[self.preset] if self.has_recipes else Preset()

    def entries(self) -> dict[str, list[str]]:
        """Each task to run, with the names that it was asked for by: its suites', then its own."""
        found: dict[str, list[str]] = {}
        for name in self.tasks:
            if name in self.rows:
                found[name] = [name]
                continue
            for member in SUITES.get(name, [name]):
                found.setdefault(self.protocol.runs_instead.get(member, member), []).extend([name, member])
        return {
            task: sorted({*names, task}, key=lambda n: (n not in SUITES, n == task, n)) for task, names in found.items()
        }

    def recipe(self, task: str) -> Recipe:
        return Recipe() if task in self.rows else self.protocol.recipes.get(task, Recipe())

    def for_task(self, task: str) -> "Options":
        """The task's own settings lie over the run's, and those over the preset's."""
        recipe = self.recipe(task)
        own: dict[str, Any] = {}
        for name in self.entries()[task]:
            own |= self.per_task.get(name, {})
        asked = self._with(own)
        shots = recipe.shots if asked.shots is None else asked.shots
        sampler = {**recipe.sampler, **asked.sampler}
        return replace(asked, shots=shots, samples=asked.samples or recipe.samples, sampler=sampler)

    def variants(self) -> Iterator[Variant]:
        return variants(self.sampler, self.per_guidance)

    @property
    def all_metrics(self) -> list[str | None]:
        """The run's metric, then each task's own."""
        return [self.metric, *(own.get("metric") for own in self.per_task.values())]

    def named(self, setting: str) -> list[Any]:
        """All the values that the run, its tasks and their guidances give to one of the sampler's settings."""
        layers = [self.sampler, *self.per_task.values(), *self.per_guidance.values()]
        layers += [each for own in self.per_task.values() for each in own.get("per_guidance", {}).values()]
        given = [own[setting] for own in layers if own.get(setting) is not None]
        return [one for each in given for one in (each if isinstance(each, list) else [each])]

    @property
    def chosen_metric(self) -> str | None:
        """The one metric to score by. A user's functions come beside all that the task has."""
        return None if are_functions(self.metric) else self.metric

    @property
    def items_seed(self) -> int:
        return self.seed if self.item_seed is None else self.item_seed

    def kept(self, count: int) -> set[int]:
        """The indices that the limit keeps: the start of one shuffle, so a larger limit holds a smaller one's."""
        return set(random.Random(self.items_seed).sample(range(count), count)[: self.limit])

    def scoring(self, rolling: bool = False) -> dict[str, Any]:
        settings: dict[str, Any] = {"samples": self.samples or SAMPLES, "seed": self.seed}
        if self.sampler.get("suffix") and not rolling:
            settings["suffix"] = self.sampler["suffix"]
        return settings

    def sampling(self, preset: dict[str, Any]) -> dict[str, Any]:
        """Only what differs from the defaults, so that a setting added later leaves stored keys as they are."""
        speeds = FIRST_SPEEDS if self.has_first_speeds else SPEEDS
        settings = with_speed(preset | self.sampler | {"seed": self.seed}, speeds)
        checked, defaults = Settings.of(settings), Settings()
        if checked.steps == checked.length and checked.sampler == "default":
            settings.pop("steps", None)
        return {name: value for name, value in settings.items() if getattr(checked, name) != getattr(defaults, name)}


@contextmanager
def _naming(task: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{task}: {error}", error.setting) from None


def _of_sampler(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in SamplerKeywords.__annotations__}


def _stored(name: str, given: Any) -> Any:
    if name == "metric":
        return stored_metric(given)
    if name == "judge" and given is not None:
        check_text(name, judge := str(given) if isinstance(given, Path) else given)
        return abspath(expanduser(judge)) if isdir(expanduser(judge)) else judge
    if name == "per_guidance":
        for key in (key for own in given.values() for key in own):
            check_choice("sampler's setting for one guidance", key, SamplerKeywords.__annotations__)
        return {guidance: stored_sampler(own) for guidance, own in given.items() if own}
    return given
