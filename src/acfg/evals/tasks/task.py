"""What a task is to the rest of the evaluation. Building and grading one needs no model."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from hashlib import sha256
from numbers import Real
from typing import Any, Self

# These are rates even where an item can score between 0 and 1, or where an earlier release wrote the results.
RATE_NAMES = re.compile(
    r"\A(acc|exact_match|solved|contains|pass|prompt_level|inst_level|math_verify|(em|majority|repetition)\Z)"
    r"|_(acc|accuracy|match|rate)\Z"
)
# Of an open-ended task: the metric that settings are tuned by, and those that are shown at the setting that it chose.
JUDGED, BESIDE_JUDGED = "judge_nll", ("gen_ppl", "entropy", "repetition")


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def metric_label(metric: str, filter: str | None) -> str:
    return metric if filter is None else f"{metric} ({filter})"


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
    whole_reply: bool = False  # whether its stop strings apply only when the reply is read: see replies.py


@dataclass(frozen=True)
class Item:
    id: str
    requests: list[Request]
    target: Any
    question: str  # without shots or instruction: what makes it the same item in another run
    level: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # what else its row in a user's file holds
    preamble: str = ""  # the instruction that its prompt begins with
    seed: int | None = None  # which of the run's several seeds
    shortened: int = 0  # the paragraphs, or turns, that its prompt lost to fit the model
    samples: int = 1  # its requests are there so many times, one sample after another


@dataclass(frozen=True)
class Score:
    metric: str
    value: Any
    filter: str | None = None
    unparsed: bool = False  # no answer could be read from the output, or our reading or stop rule may have lost it
    vote: str | None = None  # the answer as it is compared with other samples', or "" if none was read
    has_key: bool = True  # whether there is a right answer, so that 0 is a wrong one

    @property
    def label(self) -> str:
        return metric_label(self.metric, self.filter)

    @property
    def is_zero(self) -> bool:
        """A harness's score may also be a pair, a list or an array."""
        return self.has_key and isinstance(self.value, Real) and self.value == 0


class Task(ABC):
    kind: str  # stored in run folders
    name: str
    items: list[Item]
    shots: int
    source: str  # where the data came from
    remark: str = ""  # how it was read, where the user should check that
    unused: Sequence[str] = ()  # columns of a user's rows that the model is not shown
    sizes: dict[int | None, int]  # for each level, how many items the whole benchmark has
    entry: str = ""  # as it was asked for, such as sudoku:10, a file or a group
    variant: Mapping[str, Any] = {}  # its values of the sampler's settings that were lists, or a guidance's own
    guidances: Mapping[str | None, bool] = {}  # by name, whether each runs it. None stands for the rest
    grading: Mapping[str, Any] = {}  # its `n`, `judge` and the user's own `metric`, where they apply
    metrics: Sequence[str] = ()  # those to score, if not all

    @abstractmethod
    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        """For each item, its scores, from the stored answers to its requests."""

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        """How the items' values combine, unless it is by their mean."""
        return None

    def higher_is_better(self, metric: str) -> bool:
        return True

    def runs_under(self, guidance: str) -> bool:
        return self.guidances.get(guidance, self.guidances.get(None, True))

    def with_items(self, items: Iterable[Item]) -> Self:
        other = copy(self)
        other.items = list(items)
        return other

    @property
    def size(self) -> int:
        return len({item.id for item in self.items})

    @property
    def writes(self) -> bool:
        return any(request.kind == "generation" for request in self.items[0].requests)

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


def with_whole_reply(request: Request, sampler: Mapping[str, Any]) -> Request:
    """Marks a chat request whose stop strings are the task's. The user's own, in `sampler`, stop the model itself."""
    is_chat = request.kind == "generation" and not isinstance(request.prompt, str)
    return replace(request, whole_reply=True) if is_chat and "stop" not in sampler else request


@contextmanager
def blaming(task: Task, item: Item) -> Iterator[None]:
    """Says which item an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{task.name}, item {item.id}: {error}") from None
