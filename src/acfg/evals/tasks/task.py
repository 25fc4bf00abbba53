"""What a task is to the rest of the evaluation. Building and grading one needs no model."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from numbers import Real
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any

from acfg.errors import SettingError
from acfg.evals.tasks.presets import PRESETS
from acfg.settings import SAMPLES, SamplerKeywords, Settings, check_samples, check_seed
from acfg.util.checks import check_choice, check_flag, check_integer
from acfg.util.reading import TABLE_ENDINGS


def is_file_task(name: str) -> bool:
    return Path(name).suffix.lower() in TABLE_ENDINGS


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Options:
    """What the user asked for. None, and a setting missing from `sampler`, leave the choice to the task's preset."""

    tasks: Sequence[str] = ()
    data_dir: str | None = None
    include_path: str | None = None
    limit: int | None = None
    shots: int | None = None
    samples: int | None = None
    seed: int = 0
    chat: bool = False
    preset: str = "paper"
    instructions: dict[str, str] = field(default_factory=dict)
    sampler: dict[str, Any] = field(default_factory=dict)
    allow_unsafe_code: bool = False
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of the tasks that were given in memory

    def __post_init__(self) -> None:
        check_seed(self.seed)
        check_choice("preset", self.preset, PRESETS)
        if self.limit is not None:
            check_integer("limit", self.limit)
        if self.shots is not None:
            check_integer("shots", self.shots, low=0)
        if self.samples is not None:
            check_samples(self.samples)
        # Whole paths, so that a run can be graded again from another folder.
        tasks = [abspath(expanduser(n)) if is_file_task(n) and n not in self.rows else n for n in self.tasks]
        object.__setattr__(self, "tasks", tasks)
        for name in ("data_dir", "include_path"):
            if folder := getattr(self, name):
                object.__setattr__(self, name, str(Path(folder).expanduser().resolve()))
        check_flag("chat", self.chat)
        checked = Settings.of(self.sampler)
        for name in sorted(self.sampler.keys() - SamplerKeywords.__annotations__.keys()):
            raise SettingError(f"{name} does not apply to an evaluation: the tasks decide what the requests are", name)
        object.__setattr__(self, "sampler", {name: _as_stored(name, getattr(checked, name)) for name in self.sampler})

    def kept(self, count: int) -> set[int]:
        """The indices that the limit keeps: the start of one shuffle, so a larger limit holds a smaller one's."""
        return set(random.Random(self.seed).sample(range(count), count)[: self.limit])

    def scoring(self, rolling: bool = False) -> dict[str, Any]:
        settings: dict[str, Any] = {"samples": self.samples or SAMPLES, "seed": self.seed}
        if self.sampler.get("suffix") and not rolling:
            settings["suffix"] = self.sampler["suffix"]
        return settings

    def sampling(self, preset: dict[str, Any]) -> dict[str, Any]:
        """Only what differs from the defaults, so that a setting added later leaves stored keys as they are."""
        settings = preset | self.sampler | {"seed": self.seed}
        checked, defaults = Settings.of(settings), Settings()
        if checked.steps == checked.length:
            settings.pop("steps", None)
        return {name: value for name, value in settings.items() if getattr(checked, name) != getattr(defaults, name)}


def _as_stored(name: str, value: Any) -> Any:
    """As the command's flag would give it, so that `temperature=1` and `--temperature 1` have one key."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return list(value)
    return float(value) if name in ("temperature", "top_p", "threshold") else int(value)


@dataclass(frozen=True)
class Request:
    kind: str  # "likelihood", "rolling" or "generation"
    prompt: Any  # text, or chat messages
    settings: dict[str, Any]  # of the scorer or the sampler
    answer: str | None = None  # the one to score
    greedy: bool = False  # whether to find out if greedy decoding gives that answer
    sample: int = 0  # which of several samples of one prompt
    bos: bool = True
    draws: str | None = None  # what seeds a likelihood's draws, where its prompt cannot: see `with_own_draws`


@dataclass(frozen=True)
class Item:
    id: str
    requests: list[Request]
    target: Any
    question: str  # without shots or instruction: what makes it the same item in another run
    level: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # what else its row in a user's file holds


@dataclass(frozen=True)
class Score:
    metric: str
    value: Any
    filter: str | None = None
    unparsed: bool = False  # no answer could be read from the output, or our reading or stop rule may have lost it

    @property
    def is_zero(self) -> bool:
        return isinstance(self.value, Real) and self.value == 0  # a harness's score may be a pair, a list or an array


class Task(ABC):
    kind: str  # stored in run folders
    name: str
    items: list[Item]
    shots: int
    source: str  # where the data came from
    remark: str = ""  # how it was read, where the user should check that
    unused: Sequence[str] = ()  # columns of a user's rows that the model is not shown
    sizes: dict[int | None, int]  # for each level, how many items the whole benchmark has

    @abstractmethod
    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        """For each item, its scores, from the stored answers to its requests."""

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        """How the items' values combine, unless it is by their mean."""
        return None

    def higher_is_better(self, metric: str) -> bool:
        return True

    @property
    def is_guided(self) -> bool:
        """A guided score is no bound on perplexity, so rolling likelihood is only ever unguided."""
        return self.items[0].requests[0].kind != "rolling"


def with_own_draws(items: list[list[Request]]) -> list[list[Request]]:
    """Each item's requests, such that its candidates share their draws and no two items do.

    Draws are seeded by the prompt. That fails where an item has several prompts (WinoGrande), or several items have
    one (BLiMP's is empty), so those are seeded by all that the item asks.
    """
    asked = [digest([[request.prompt, request.answer] for request in requests]) for requests in items]
    askers: dict[str, set[str]] = {}
    for requests, whole in zip(items, asked, strict=True):
        askers.setdefault(str(requests[0].prompt).rstrip(), set()).add(whole)

    def seeded(requests: list[Request], whole: str) -> list[Request]:
        first = str(requests[0].prompt).rstrip()
        if first and len(askers[first]) == 1 and all(request.prompt == requests[0].prompt for request in requests):
            return requests
        return [replace(request, draws=whole) if request.kind == "likelihood" else request for request in requests]

    return list(map(seeded, items, asked))


@contextmanager
def blaming(task: Task, item: Item) -> Iterator[None]:
    """Says which item an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{task.name}, item {item.id}: {error}") from None
