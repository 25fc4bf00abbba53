"""What an evaluation is asked to do. Flags, a config and `evaluate`'s keywords all become one `Spec`.

Suites and presets fill in what it leaves open. A run stores it under `settings`, and arms.py expands it.
"""

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from os.path import abspath, expanduser, isdir
from pathlib import Path
from typing import Any, NamedTuple

from acfg import errors
from acfg.errors import SettingError, as_list, check_choice, check_flag, check_integer, check_text, naming
from acfg.method.guidance import Guidance
from acfg.method.importing import code_name, reference_to
from acfg.settings import CACHES_SUPPORTING, DECLARED, MAX_SAMPLES, SAMPLER_KEYS, SAMPLES, Settings
from acfg.util.reading import TABLE_ENDINGS, read_package_file

PLANNING_SHOTS = 8
GPQA_ACCESS = (
    "GPQA is gated: accept its terms at https://huggingface.co/datasets/Idavidrein/gpqa and run `hf auth login`, "
    "or put its rows in gpqa/train.jsonl under --data-dir"
)
BENCHMARKS = read_package_file("evals/benchmarks.yaml")
PAPER_BENCHMARKS = BENCHMARKS["paper_tasks"]
SUITES = {
    "general": list(PAPER_BENCHMARKS)[:6],
    "reasoning": list(PAPER_BENCHMARKS)[6:],
    "planning": ["countdown", "sudoku"],
    "planning_generated": ["countdown_generated", "sudoku_generated"],
    "paper": [*PAPER_BENCHMARKS, "countdown", "sudoku"],
}


class Recipe(NamedTuple):
    """How a model's authors run one task. For what is None or absent, the task's default applies."""

    shots: int | None = None
    sampler: Mapping[str, Any] = {}
    samples: int | None = None
    static_scale: float | None = None
    first_metric: str | None = None  # the metric that averages and headlines use
    reads_letter: bool = False  # whether an answer such as "B. Paris" counts as its letter


class Preset(NamedTuple):
    recipes: Mapping[str, Recipe] = {}
    runs_instead: Mapping[str, str] = {}  # for a benchmark's name, the harness task that the authors use
    chat: bool = False
    context: int | None = None  # the most tokens for a prompt and its answer in a likelihood task


PRESETS = {
    name: Preset(**preset | {"recipes": {task: Recipe(**each) for task, each in preset.get("recipes", {}).items()}})
    for name, preset in read_package_file("evals/presets.yaml").items()
}
Layer = dict[str, Any]  # settings by name. A list is a sweep
PER_TASK = ("limit", "shots", "samples", "chat", "system", "metric", "n", "judge")  # and the sampler's settings
OF_METHODS = ("per_guidance", "methods")  # these hold sampler settings, by a guidance's or a method's name
TUNING_FLAGS = ("tune_first", "tune_only", "tune_random", "tune_sampler")
BOUNDS = {"limit": (1,), "shots": (0,), "samples": (1, MAX_SAMPLES), "n": (1, MAX_SAMPLES)}
REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")  # to a metric's function
IN_MEMORY = "python:"  # in place of the file, for a function that cannot be imported


class Listed(NamedTuple):
    """One guidance of a run. Each value of a grid is listed by itself."""

    guidance: Guidance | None  # also None in a stored run, which has only the record
    record: dict[str, Any]
    method: str | None = None  # the named method that it belongs to
    has_preset_scale: bool = False  # for `static` without a scale, which takes each task's from the preset


class Sampling(NamedTuple):
    """One combination of the swept sampler settings, and the guidances that run under it."""

    label: Layer  # the settings that distinguish it from the others
    sampler: Layer  # all its settings
    guidances: list[Listed]


@dataclass(frozen=True)
class Spec:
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
    sampler: Layer = field(default_factory=dict)
    allow_unsafe_code: bool = False
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # the tasks that were given in memory
    system: str | None = None
    metric: str | None = None
    seeds: Sequence[int] = ()  # each replaces `seed`, except for choosing the items
    n: int | None = None
    judge: str | None = None
    tune: float | None = None
    tune_first: bool = False
    tune_only: bool = False
    tune_random: bool = False
    tune_sampler: bool = False
    held_out_puzzles: bool = False  # generate only puzzles that our puzzle model was not trained on
    per_task: dict[str, Layer] = field(default_factory=dict)  # by a task's or a suite's name
    per_guidance: dict[str, Layer] = field(default_factory=dict)  # sampler settings, by a guidance's name
    methods: dict[str, Layer] = field(default_factory=dict)  # sampler settings, by a named method's name
    guidances: Sequence[Listed] = ()
    guidances_of: Mapping[str, Sequence[Listed]] = field(default_factory=dict)  # for the tasks that have their own
    item_seed: int | None = None  # the original `seed`, while one of `seeds` replaces it

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        if not isinstance(self.seeds, list | tuple | range):
            raise SettingError(f"seeds must be a list of whole numbers, not {self.seeds!r:.80}", "seeds")
        for seed in (self.seed, *self.seeds):
            errors.check_seed(seed)
        if self.tune is not None:
            errors.check_tune(self.tune)
        for name in TUNING_FLAGS:
            check_flag(name, getattr(self, name))
        stored = {name: _stored(name, getattr(self, name)) for name in (*PER_TASK, *OF_METHODS)}
        stored["chat"] = PRESETS[self.preset].chat if self.chat is None else self.chat
        stored["sampler"] = _stored_sampler(self.sampler)
        stored["seeds"] = [int(seed) for seed in dict.fromkeys(self.seeds)]
        # Store absolute paths, so that a run can be graded again from another working directory.
        stored["tasks"] = list(dict.fromkeys(map(self.absolute_name, self.tasks)))
        stored["guidances_of"] = {self.absolute_name(name): listed for name, listed in self.guidances_of.items()}
        for name in ("data_dir", "include_path"):
            stored[name] = getattr(self, name) and str(Path(getattr(self, name)).expanduser().resolve())
        stored["per_task"] = {}
        for task, layer in self.per_task.items():
            with naming(task):
                for name in layer:
                    check_choice("setting of one task", name, [*PER_TASK, "preset", *OF_METHODS, *SAMPLER_KEYS])
                general = {name: _stored(name, value) for name, value in layer.items()}
                stored["per_task"][self.absolute_name(task)] = general | _stored_sampler(sampler_part(layer))
        vars(self).update(stored)

    def absolute_name(self, name: str) -> str:
        """A task file's absolute path. Any other name is returned unchanged."""
        return abspath(expanduser(name)) if is_file_task(name) and name not in self.rows else name

    def entries(self) -> dict[str, list[str]]:
        """Each task to run, with the names that refer to it: first its suites, then its own name."""
        found: dict[str, list[str]] = {}
        for name in self.tasks:
            if name in self.rows:
                found[name] = [name]
                continue
            for member in SUITES.get(name, [name]):
                found.setdefault(PRESETS[self.preset].runs_instead.get(member, member), []).extend([name, member])
        return {
            task: sorted({*names, task}, key=lambda n: (n not in SUITES, n == task, n)) for task, names in found.items()
        }

    def recipe(self, task: str) -> Recipe:
        return Recipe() if task in self.rows else PRESETS[self.preset].recipes.get(task, Recipe())

    def for_task(self, task: str) -> "Spec":
        """The spec of one task. Its own settings override the run's, and the run's override the preset's."""
        names, recipe = self.entries()[task], self.recipe(task)
        own = {name: value for each in names for name, value in self.per_task.get(each, {}).items()}
        # A task's own settings also override those that the run gives to a guidance.
        inherited = {name: without(layer, own) for name, layer in self.per_guidance.items()}
        listed = [self.guidances, *(self.guidances_of[each] for each in names if each in self.guidances_of)][-1]
        general: Layer = {"per_guidance": inherited, "shots": self.shots, "samples": self.samples}
        general |= without(own, SAMPLER_KEYS)
        for name in ("shots", "samples"):
            general[name] = getattr(recipe, name) if general[name] is None else general[name]
        sampler = {**recipe.sampler, **self.sampler, **sampler_part(own)}
        with naming(task):
            return replace(self, **general, sampler=sampler, guidances=listed, per_task={}, guidances_of={})

    def samplings(self) -> list[Sampling]:
        """For the spec of one task: every combination of sampler settings that some guidance runs under."""
        layers = [
            self.methods.get(each.method, {}) if each.method else self.per_guidance.get(each.record["guidance"], {})
            for each in self.guidances
        ]
        errors.check_grid_size(sum(prod(len(v) for v in _lists(self.sampler | layer).values()) for layer in layers))
        found: dict[str, tuple[Layer, Layer, set[int]]] = {}
        for layer in sorted({repr(layer): layer for layer in layers}.values(), key=bool):
            indices = [i for i, own in enumerate(layers) if own == layer]
            for label, sampler in _combinations(self.sampler | layer, layer):
                found.setdefault(repr(label), (label, sampler, set()))[2].update(indices)
        return [
            Sampling(label, sampler, [self.guidances[i] for i in sorted(own)]) for label, sampler, own in found.values()
        ]

    def values_of(self, name: str) -> list[Any]:
        """Every value that one setting has in the run, or in any of its tasks, guidances and methods."""
        layers = [{key: getattr(self, key) for key in (*PER_TASK, *OF_METHODS)} | self.sampler, *self.per_task.values()]
        layers += [each for layer in layers for key in OF_METHODS for each in layer.get(key, {}).values()]
        given = [layer[name] for layer in layers if layer.get(name) is not None]
        return [one for each in given for one in (each if isinstance(each, list) else [each])]

    @property
    def items_seed(self) -> int:
        return self.seed if self.item_seed is None else self.item_seed

    def indices_within_limit(self, count: int) -> set[int]:
        """The first `limit` indices of a fixed shuffle, so a larger limit includes the items of a smaller one."""
        return set(random.Random(self.items_seed).sample(range(count), count)[: self.limit])

    def framed(self, prompt: Any) -> Any:
        """With `chat`, a text becomes a user's message."""
        return [{"role": "user", "content": prompt}] if self.chat and isinstance(prompt, str) else prompt

    def scoring(self) -> Layer:
        return {"samples": self.samples or SAMPLES, "seed": self.seed}


def is_file_task(name: str) -> bool:
    return Path(name).suffix.lower() in (*TABLE_ENDINGS, ".txt")


def without(layer: Mapping[str, Any], names: Any) -> Layer:
    return {name: value for name, value in layer.items() if name not in names}


def sampler_part(layer: Mapping[str, Any]) -> Layer:
    return {name: value for name, value in layer.items() if name in SAMPLER_KEYS}


def _lists(sampler: Layer) -> dict[str, list[Any]]:
    return {name: sampler[name] for name in SAMPLER_KEYS if name != "stop" and isinstance(sampler.get(name), list)}


def _combinations(given: Layer, own: Layer) -> Iterator[tuple[Layer, Layer]]:
    """Each combination of the lists in `given`, with its label. That holds the swept settings, and those in `own`."""
    lists = _lists(given)
    for values in product(*lists.values()):
        sampler = given | dict(zip(lists, values, strict=True))
        # Drop a cache's option for the swept caches that do not take it.
        for name, caches in CACHES_SUPPORTING.items():
            if "cache" in lists and sampler["cache"] not in caches and set(caches) & set(lists["cache"]):
                sampler.pop(name, None)
        Settings.of(sampler)
        label = {name: sampler[name] for name in SAMPLER_KEYS if name in sampler and (name in lists or name in own)}
        yield label, sampler


def _stored(name: str, given: Any) -> Any:
    """Check a value that is not a sampler setting, and return it as a run stores it."""
    if given is None:
        return None
    if name in BOUNDS:
        check_integer(name, given, *BOUNDS[name])
    elif name == "chat":
        check_flag(name, given)
    elif name == "system":
        check_text(name, given)
    elif name == "metric":
        return _stored_metric(given)
    elif name == "judge":
        check_text(name, given := os.fspath(given) if isinstance(given, os.PathLike) else given)
        return abspath(expanduser(given)) if isdir(expanduser(given)) else given
    elif name in OF_METHODS:
        return {owner: _stored_sampler(layer) for owner, layer in given.items() if layer}
    return given


def _stored_sampler(given: Mapping[str, Any]) -> Layer:
    stored = {}
    for name, value in given.items():
        if hasattr(Settings, name) and name not in SAMPLER_KEYS:
            raise SettingError(f"{name} does not apply to an evaluation: each task sets this itself", name)
        check_choice("option", name, SAMPLER_KEYS)
        is_list = name != "stop" and isinstance(as_list(value), list | tuple | range) and len(value)
        values = [_typed(name, each) for each in (as_list(value) if is_list else [value])]
        values = list(dict.fromkeys(values)) if is_list else values
        stored[name] = values if len(values) > 1 else values[0]
    return stored


def _typed(name: str, value: Any) -> Any:
    """Convert a value to its setting's type, so that `temperature=1` and `--temperature 1` give the same key."""
    if name == "stop":
        return list(Settings(stop=value).stop)
    if name not in DECLARED:
        return value
    return DECLARED[name].checked(name, value)


class Functions(str):
    """Functions, as a string of their comma-separated references. A run stores only the string."""

    functions: list[Callable[..., Any]]

    def __deepcopy__(self, memo: object) -> "Functions":
        return self


def is_user_metric(metric: str | None) -> bool:
    """Whether `metric` names the user's functions, which add to the task's metrics, and not one of those."""
    return metric is not None and all(REFERENCE.fullmatch(part.strip()) for part in metric.split(","))


def _stored_metric(given: Any) -> str:
    if isinstance(given, Functions):
        return given
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if listed and all(map(callable, listed)):
        names = (IN_MEMORY + re.sub(r"\W", "", code_name(getattr(each, "func", each))) for each in listed)
        stored = Functions(",".join(reference_to(each) or name for each, name in zip(listed, names, strict=True)))
        stored.functions = listed
        return stored
    check_text("metric", given)
    if not is_user_metric(given):
        return str(given)
    # Absolute paths, so that grading works from any working directory.
    parts = [part.strip().rpartition(":") for part in given.split(",")]
    return ",".join(
        f"{abspath(expanduser(source)) if source.endswith('.py') else source}:{name}" for source, _, name in parts
    )
