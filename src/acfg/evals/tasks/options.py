"""The options of an evaluation, and the settings that follow from them for each task."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os.path import abspath, expanduser, isdir
from pathlib import Path
from typing import Any

from acfg.errors import SettingError
from acfg.evals.tasks.presets import PRESETS, SUITES, Preset, Recipe
from acfg.evals.tasks.user_metrics import is_user_metric, stored_metric
from acfg.evals.tasks.variants import Variant, stored_sampler, variants
from acfg.settings import (
    LEGACY_SPEEDS,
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
    """If a field is None, or a setting is missing from `sampler`, the preset or the task decides."""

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
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # the tasks that were given in memory
    system: str | None = None
    metric: str | None = None
    seeds: Sequence[int] = ()  # each replaces `seed`, except for choosing the items
    per_task: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a task's or a suite's name
    tune: float | None = None
    tune_first: bool = False
    tune_only: bool = False
    tune_random: bool = False
    tune_sampler: bool = False
    per_guidance: dict[str, dict[str, Any]] = field(default_factory=dict)  # sampler settings, by a guidance's name
    n: int | None = None
    judge: str | None = None
    item_seed: int | None = None  # the original `seed`, while one of `seeds` replaces it
    held_out_puzzles: bool = False  # generate only puzzles that our puzzle model was not trained on
    has_recipes: bool = True  # False for an old run folder, from when presets affected only the planning tasks
    has_old_speeds: bool = False  # True for an old run folder, from before the named speeds were retuned

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        if self.chat is None:
            self._set("chat", PRESETS[self.preset].chat)
        self._check()
        # Store absolute paths, so that a run can be graded again from another working directory.
        self._set("tasks", list(dict.fromkeys(map(self.absolute_name, self.tasks))))
        for name in ("data_dir", "include_path"):
            if folder := getattr(self, name):
                self._set(name, str(Path(folder).expanduser().resolve()))
        self._set("seeds", [int(seed) for seed in dict.fromkeys(self.seeds)])
        for name in ("metric", "judge", "per_guidance"):
            self._set(name, _normalize(name, getattr(self, name)))
        self._set("sampler", stored_sampler(self.sampler))
        list(self.variants())  # checks every combination of the sampler settings
        self._set("per_task", {self.absolute_name(name): self._normalize_task_settings(name) for name in self.per_task})
        for task in self.entries() if self.per_task else ():
            with _naming_task(task):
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

    def _normalize_task_settings(self, name: str) -> dict[str, Any]:
        given = self.per_task[name]
        with _naming_task(name):
            for key in given:
                check_choice("setting of one task", key, [*PER_TASK, "per_guidance", *SamplerKeywords.__annotations__])
            return {key: _normalize(key, value) for key, value in given.items()} | stored_sampler(
                _sampler_settings(given)
            )

    def _override(self, overrides: Mapping[str, Any]) -> "Options":
        """These options, overridden by a task's settings. Those also override the run's `per_guidance` settings."""
        inherited = {
            name: {key: value for key, value in settings.items() if key not in overrides}
            for name, settings in self.per_guidance.items()
        }
        general = {key: overrides[key] for key in overrides if key not in _sampler_settings(overrides)}
        general.setdefault("per_guidance", inherited)
        return replace(self, **general, sampler=self.sampler | _sampler_settings(overrides), per_task={})

    def absolute_name(self, name: str) -> str:
        """A task file's absolute path. Any other name is returned unchanged."""
        return abspath(expanduser(name)) if is_file_task(name) and name not in self.rows else name

    @property
    def protocol(self) -> Preset:
        return PRESETS[self.preset] if self.has_recipes else Preset()

    def entries(self) -> dict[str, list[str]]:
        """Each task to run, with the names that refer to it: first its suites, then its own name."""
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
        """The options for one task. Its own settings override the run's, and the run's override the preset's."""
        recipe = self.recipe(task)
        overrides: dict[str, Any] = {}
        for name in self.entries()[task]:
            overrides |= self.per_task.get(name, {})
        merged = self._override(overrides)
        shots = recipe.shots if merged.shots is None else merged.shots
        sampler = {**recipe.sampler, **merged.sampler}
        return replace(merged, shots=shots, samples=merged.samples or recipe.samples, sampler=sampler)

    def variants(self) -> Iterator[Variant]:
        return variants(self.sampler, self.per_guidance)

    @property
    def all_metrics(self) -> list[str | None]:
        """The run's metric, then each task's own."""
        return [self.metric, *(each.get("metric") for each in self.per_task.values())]

    def named(self, setting: str) -> list[Any]:
        """Every value that the run, its tasks or their guidances give to one sampler setting."""
        layers = [self.sampler, *self.per_task.values(), *self.per_guidance.values()]
        layers += [each for layer in self.per_task.values() for each in layer.get("per_guidance", {}).values()]
        given = [layer[setting] for layer in layers if layer.get(setting) is not None]
        return [one for each in given for one in (each if isinstance(each, list) else [each])]

    @property
    def selected_metric(self) -> str | None:
        """The name of the only metric to report. None for a user's functions, which add to the task's metrics."""
        return None if is_user_metric(self.metric) else self.metric

    @property
    def items_seed(self) -> int:
        return self.seed if self.item_seed is None else self.item_seed

    def indices_within_limit(self, count: int) -> set[int]:
        """The first `limit` indices of a fixed shuffle, so a larger limit includes the items of a smaller one."""
        return set(random.Random(self.items_seed).sample(range(count), count)[: self.limit])

    def scoring(self, rolling: bool = False) -> dict[str, Any]:
        settings: dict[str, Any] = {"samples": self.samples or SAMPLES, "seed": self.seed}
        if self.sampler.get("suffix") and not rolling:
            settings["suffix"] = self.sampler["suffix"]
        return settings

    def sampling(self, preset: dict[str, Any]) -> dict[str, Any]:
        """A request's sampler settings. Defaults are left out, so that adding a setting does not change stored keys."""
        speeds = LEGACY_SPEEDS if self.has_old_speeds else SPEEDS
        settings = with_speed(preset | self.sampler | {"seed": self.seed}, speeds)
        checked, defaults = Settings.of(settings), Settings()
        if checked.steps == checked.length and checked.sampler == "default":
            settings.pop("steps", None)
        return {name: value for name, value in settings.items() if getattr(checked, name) != getattr(defaults, name)}


@contextmanager
def _naming_task(task: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{task}: {error}", error.setting) from None


def _sampler_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in SamplerKeywords.__annotations__}


def _normalize(name: str, given: Any) -> Any:
    if name == "metric":
        return stored_metric(given)
    if name == "judge" and given is not None:
        check_text(name, judge := str(given) if isinstance(given, Path) else given)
        return abspath(expanduser(judge)) if isdir(expanduser(judge)) else judge
    if name == "per_guidance":
        for key in (key for each in given.values() for key in each):
            check_choice("sampler setting for one guidance", key, SamplerKeywords.__annotations__)
        return {guidance: stored_sampler(each) for guidance, each in given.items() if each}
    return given
