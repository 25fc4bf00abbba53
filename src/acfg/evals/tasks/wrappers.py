"""Tasks that wrap others: to run several seeds, to draw several samples for each item, or to add a user's metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from math import comb
from numbers import Real
from statistics import fmean
from typing import Any

from acfg.evals.tasks.task import RATE_NAMES, Item, Score, Task, digest
from acfg.evals.user_metrics import code_digest
from acfg.settings import MAX_SAMPLES
from acfg.util.checks import as_list
from acfg.util.reads import files_read, watching

Answers = list[list[dict[str, Any]]]


class _Wrapper(Task):
    def __init__(self, inner: Task) -> None:
        self.inner = inner
        for name in ("kind", "name", "entry", "shots", "source", "remark", "unused", "sizes", "items", "grading"):
            setattr(self, name, getattr(inner, name))

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        return self.inner.aggregator(metric)

    def higher_is_better(self, metric: str) -> bool:
        return self.inner.higher_is_better(metric)

    def grader(self, metric: str) -> str:
        return self.inner.grader(metric)

    def check_item(self, item: Item) -> None:
        self.inner.check_item(item)


class Seeded(_Wrapper):
    """A task under several seeds. An item's runs count as repeats of one question."""

    def __init__(self, by_seed: dict[int, Task]) -> None:
        super().__init__(next(iter(by_seed.values())))
        self.by_seed = by_seed
        self.items = [replace(item, seed=seed) for seed, task in by_seed.items() for item in task.items]

    def grade(self, answers: Answers) -> list[list[Score]]:
        scores = []
        for seed, pairs in groupby(zip(self.items, answers, strict=True), lambda pair: pair[0].seed):
            assert seed is not None
            items, seed_answers = zip(*pairs, strict=True)
            scores += self.by_seed[seed].with_items(items).grade(list(seed_answers))
        return scores


class Sampled(_Wrapper):
    """A task with n samples for each item. Each metric is their mean, and the first 0/1 metric also gives pass@k."""

    def __init__(self, inner: Task, n: int) -> None:
        super().__init__(inner)
        self.n, self.items = n, [_with_samples(item, n) for item in inner.items]

    def grade(self, answers: Answers) -> list[list[Score]]:
        size = [len(item.requests) // self.n for item in self.items]
        single = self.inner.with_items(
            replace(item, requests=item.requests[:count]) for item, count in zip(self.items, size, strict=True)
        )
        by_sample = [
            single.grade([each[k * count : (k + 1) * count] for each, count in zip(answers, size, strict=True)])
            for k in range(self.n)
        ]
        return [list(self._combine(samples)) for samples in zip(*by_sample, strict=True)]

    def _combine(self, samples: Sequence[list[Score]]) -> Iterator[Score]:
        rates: dict[str | None, Sequence[Score]] = {}  # by filter
        for scores in zip(*samples, strict=True):
            first, values = scores[0], [score.value for score in scores]
            value = values if self.inner.aggregator(first.metric) else fmean(values)
            yield replace(first, value=value, unparsed=any(score.unparsed for score in scores))
            if first.has_key and RATE_NAMES.search(first.metric) and all(each in (0, 1) for each in values):
                rates.setdefault(first.filter, scores)
        for name, rate_scores in rates.items():
            wrong = sum(not score.value for score in rate_scores)
            for k in sorted({self.n, *(2**power for power in range(self.n.bit_length()))}):
                if f"pass@{k}" != rate_scores[0].metric:  # the chance that k of the n samples are not all wrong
                    yield Score(f"pass@{k}", 1 - comb(wrong, k) / comb(self.n, k), name)
            if rate_scores[0].vote is not None:
                votes = Counter(score.vote for score in rate_scores if score.vote)
                winner = max(rate_scores, key=lambda score: votes[score.vote or ""]).vote  # in a tie, the first wins
                # The grader may accept only some spellings of one answer, such as 5 and not $5.
                yield Score("majority", int(any(each.value for each in rate_scores if each.vote == winner)), name)

    def grader(self, metric: str) -> str:
        return f"{self.inner.grader(metric)} of {self.n}" if metric == "majority" else self.inner.grader(metric)

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        aggregate = self.inner.aggregator(metric)
        return aggregate and (lambda items: aggregate(list(chain(*items))))


def _with_samples(item: Item, n: int) -> Item:
    repeats = 1 + max(each.sample % MAX_SAMPLES for each in item.requests)  # a harness task may ask for several
    requests = [
        replace(request, sample=k * repeats + request.sample) if request.kind == "generation" else request
        for k in range(n)
        for request in item.requests
    ]
    return replace(item, requests=requests, samples=n)


class WithUserMetrics(_Wrapper):
    """A task with a user's metrics. Each is a function from a prompt and the generated text to a number."""

    def __init__(self, inner: Task, functions: dict[str, Callable[..., Any]]) -> None:
        super().__init__(inner)
        self.functions = functions
        self.digests = {name: code_digest(function) for name, function in functions.items()}  # before they fill caches

    def grade(self, answers: Answers) -> list[list[Score]]:
        graded = self.inner.with_items(self.items).grade(answers)
        for item, replies, scores in zip(self.items, answers, graded, strict=True):
            generated = [
                (r.prompt, each["text"]) for r, each in zip(item.requests, replies, strict=True) if "text" in each
            ]
            for name, function in self.functions.items():
                if any(score.metric == name for score in scores):
                    raise ValueError(f"{self.name} has a metric named {name}: give your function another name")
                with watching(function):
                    values = [_check_number(name, function(prompt, text)) for prompt, text in generated]
                scores.append(Score(name, fmean(values), has_key=False))
        return graded

    def higher_is_better(self, metric: str) -> bool:
        if metric in self.functions:
            return bool(getattr(self.functions[metric], "higher_is_better", True))
        return super().higher_is_better(metric)

    def grader(self, metric: str) -> str:
        if metric not in self.functions:
            return super().grader(metric)
        return digest(
            [
                self.digests[metric],
                files_read(self.functions[metric], shares_module=False),
                self.higher_is_better(metric),
            ]
        )


def _check_number(name: str, returned: Any) -> float:
    if not isinstance(value := as_list(returned), Real):
        raise ValueError(f"the metric {name} must return a number, not {returned!r:.80}")
    return float(value)
