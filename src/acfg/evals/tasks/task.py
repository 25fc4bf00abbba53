"""The interface of a task, with its requests, items and scores. Building and grading a task needs no model."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from hashlib import sha256
from numbers import Real
from secrets import token_hex
from typing import Any, NamedTuple, Self

from acfg.util.fingerprint import fingerprint

# Metrics with these names are rates, even if an item can score between 0 and 1 or an older acfg wrote the results.
RATE_NAMES = re.compile(
    r"\A(acc|exact_match|solved|contains|pass|prompt_level|inst_level|math_verify|(em|majority|repetition)\Z)"
    r"|_(acc|accuracy|match|rate)\Z"
)
OF_SEVERAL_SAMPLES = re.compile(r"pass@(?!1\Z)\d+|majority")
# For open-ended tasks: the metric that tuning uses, and the metrics that are reported at the setting it chose.
JUDGE_METRIC, SECONDARY_METRICS = "judge_nll", ("gen_ppl", "entropy", "repetition")
Answers = list[list[dict[str, Any]]]  # for each item, the stored answers to its requests


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def code_digest(code: Any) -> str:
    """A digest of a grader's code and data. If they cannot be hashed, it equals no other."""
    return fingerprint(code) or token_hex(16)


def pass_at(k: int, verdicts: Sequence[Any]) -> float:
    """The chance that k of the samples, drawn without replacement, are not all wrong."""
    return 1 - math.comb(sum(not each for each in verdicts), k) / math.comb(len(verdicts), k)


def metric_label(row: Mapping[str, Any]) -> str:
    return row["metric"] if row["filter"] is None else f"{row['metric']} ({row['filter']})"


@dataclass(frozen=True)
class Request:
    kind: str  # "likelihood", "rolling" or "generation"
    prompt: Any  # text, or chat messages
    settings: dict[str, Any]  # of the scorer or the sampler: first the task's own, then with those of an arm
    answer: str | None = None  # the answer to score, for a likelihood
    greedy: bool = False  # whether to find out if greedy decoding gives that answer
    sample: int = 0  # which of several samples of one prompt
    bos: bool = True  # whether the prompt starts with the BOS token
    draws: str | None = None  # seeds a likelihood's draws if the prompt cannot: see `with_independent_draws`
    row: Mapping[str, Any] | None = None  # the item's fields, without its answer
    whole_reply: bool = False  # whether stop strings are applied only after generation: see replies.py


@dataclass(frozen=True)
class Item:
    id: str
    requests: list[Request]
    target: Any
    question: str  # without few-shot examples or instruction. It identifies the item across runs
    level: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # the other columns of its row in a user's file
    preamble: str = ""  # the instruction that its prompt begins with
    seed: int | None = None  # which of the run's several seeds
    shortened: int = 0  # how many paragraphs or turns were removed from its prompt to fit the model
    samples: int = 1  # `requests` holds this many samples, one after another
    repeat: int = 0  # for a prompt that is listed again in order to be sampled again


@dataclass(frozen=True)
class Score:
    metric: str
    value: Any
    filter: str | None = None
    unparsed: bool = False  # no answer was found in the output, or our parsing or a stop string may have lost it
    vote: str | None = None  # the normalized answer for a majority vote, or "" if none was found
    has_key: bool = True  # whether the item has a right answer, so that 0 means wrong

    @property
    def label(self) -> str:
        return metric_label(vars(self))

    @property
    def is_zero(self) -> bool:
        """Whether the answer was wrong. A harness score can also be a pair, a list or an array, which is never zero."""
        return self.has_key and isinstance(self.value, Real) and self.value == 0


class Metric(NamedTuple):
    aggregate: Callable[[list[Any]], float] | None = None  # combines the items' values. None stands for their mean
    higher_is_better: bool = True
    grader: str = ""  # what tells it from another metric of its name. Scores are compared only if this is equal


class Task(ABC):
    kind: str  # stored in run folders
    name: str
    items: list[Item]
    shots: int
    source: str  # where the data came from
    remark: str = ""  # a note on how the data was interpreted, for the user to check
    unused: Sequence[str] = ()  # columns of a user's rows that the model is not shown
    sizes: dict[int | None, int]  # for each level, how many items the whole benchmark has
    entry: str = ""  # the name that the user gave, such as sudoku:10, a file or a group
    variant: Mapping[str, Any] = {}  # the sampler settings that set it apart from the run's other arms
    grading: Mapping[str, Any] = {}  # its `n`, `judge` and the user's own `metric`, where they apply
    metrics: Sequence[str] = ()  # the metrics to report. Empty means all

    @abstractmethod
    def grade(self, answers: Answers) -> list[list[Score]]:
        """For each item, its scores."""

    def metric(self, name: str) -> Metric:
        return Metric()

    def check_item(self, item: Item) -> None:  # noqa: B027 (optional)
        """Raise if no answer could be right, with the settings that the item's requests now have."""

    def place_of(self, item: Item) -> str:
        return f"{self.name}, item {item.id}"

    def with_items(self, items: Iterable[Item]) -> Self:
        other = copy(self)
        other.items = list(items)
        return other

    def split(self, ids: set[str] | None) -> tuple[Self, Self]:
        """The task with the items that have these ids, and with the others. None stands for all ids."""
        inside = [item for item in self.items if ids is None or item.id in ids]
        return self.with_items(inside), self.with_items(i for i in self.items if ids is not None and i.id not in ids)

    def with_requests(self, change: Callable[[Request], Request]) -> Self:
        return self.with_items(replace(item, requests=list(map(change, item.requests))) for item in self.items)

    @property
    def size(self) -> int:
        return len({item.id for item in self.items})

    @property
    def is_generation(self) -> bool:
        return any(request.kind == "generation" for request in self.items[0].requests)

    @property
    def is_guided(self) -> bool:
        """False for rolling likelihood, which always runs unguided: a guided score does not bound perplexity."""
        return self.items[0].requests[0].kind != "rolling"


def with_independent_draws(items: list[list[Request]]) -> list[list[Request]]:
    """Seed each item's requests so that its choices share their random draws, and different items do not.

    Draws are normally seeded by the prompt. That fails if an item has several prompts (WinoGrande) or several items
    have the same prompt (BLiMP's is empty). Such items are seeded by a digest of all their requests.
    """
    digests = [digest([[request.prompt, request.answer] for request in requests]) for requests in items]
    prompts = [str(requests[0].prompt).rstrip() for requests in items]
    users = Counter(prompt for prompt, _ in set(zip(prompts, digests, strict=True)))  # how many different items
    seeded = []
    for requests, prompt, draws in zip(items, prompts, digests, strict=True):
        if not prompt or users[prompt] > 1 or any(each.prompt != requests[0].prompt for each in requests):
            requests = [replace(each, draws=draws) if each.kind == "likelihood" else each for each in requests]
        seeded.append(requests)
    return seeded
