"""Tasks that add something to another task: several seeds, several samples, or a user's metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from inspect import signature
from itertools import chain, groupby
from numbers import Real
from statistics import fmean
from typing import Any

from acfg.errors import SettingError, as_list
from acfg.evals.spec import IN_MEMORY, Functions
from acfg.evals.tasks.task import RATE_NAMES, Answers, Item, Metric, Score, Task, code_digest, digest, pass_at
from acfg.method.importing import import_function
from acfg.settings import MAX_SAMPLES
from acfg.util.fingerprint import files_read, watching


class _Wrapper(Task):
    def __init__(self, inner: Task, **grading: Any) -> None:
        self.inner, self.grading = inner, {**inner.grading, **grading}
        for name in ("kind", "name", "entry", "shots", "source", "remark", "unused", "sizes", "items"):
            setattr(self, name, getattr(inner, name))

    def metric(self, name: str) -> Metric:
        return self.inner.metric(name)

    def check_item(self, item: Item) -> None:
        self.inner.check_item(item)


class Seeded(_Wrapper):
    """A task under several seeds. An item's runs count as repeats of one question."""

    def __init__(self, by_seed: dict[int, Task]) -> None:
        super().__init__(next(iter(by_seed.values())))
        self.by_seed = by_seed
        self.items = [replace(item, seed=seed) for seed, task in by_seed.items() for item in task.items]

    def grade(self, answers: Answers) -> list[list[Score]]:
        scores, remaining = [], iter(answers)
        for seed, items in groupby(self.items, lambda item: item.seed or 0):
            task = self.by_seed[seed].with_items(items)
            scores += task.grade([next(remaining) for _ in task.items])
        return scores


class Sampled(_Wrapper):
    """A task with n samples for each item. Each metric is their mean, and the first 0/1 metric also gives pass@k."""

    def __init__(self, inner: Task, n: int) -> None:
        super().__init__(inner, n=n)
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
            value = values if self.inner.metric(first.metric).aggregate else fmean(values)
            yield replace(first, value=value, unparsed=any(score.unparsed for score in scores))
            if first.has_key and RATE_NAMES.search(first.metric) and all(each in (0, 1) for each in values):
                rates.setdefault(first.filter, scores)
        for name, rate_scores in rates.items():
            for k in sorted({self.n, *(2**power for power in range(self.n.bit_length()))}):
                if f"pass@{k}" != rate_scores[0].metric:
                    yield Score(f"pass@{k}", pass_at(k, [score.value for score in rate_scores]), name)
            if rate_scores[0].vote is not None:
                votes = Counter(score.vote for score in rate_scores if score.vote)
                winner = max(rate_scores, key=lambda score: votes[score.vote or ""]).vote  # in a tie, the first wins
                # The grader may accept only some spellings of one answer, such as 5 and not $5.
                yield Score("majority", int(any(each.value for each in rate_scores if each.vote == winner)), name)

    def metric(self, name: str) -> Metric:
        aggregate, higher_is_better, grader = self.inner.metric(name)
        over_samples = aggregate and (lambda items: aggregate(list(chain(*items))))
        return Metric(over_samples, higher_is_better, f"{grader} of {self.n}" if name == "majority" else grader)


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

    def __init__(self, inner: Task, metric: str) -> None:
        super().__init__(inner, metric=metric)
        self.functions = _load_functions(metric)
        self.digests = {name: code_digest(each) for name, each in self.functions.items()}  # before they fill caches

    def grade(self, answers: Answers) -> list[list[Score]]:
        graded = self.inner.with_items(self.items).grade(answers)
        for item, replies, scores in zip(self.items, answers, graded, strict=True):
            texts = [(r.prompt, each["text"]) for r, each in zip(item.requests, replies, strict=True) if "text" in each]
            for name, function in self.functions.items():
                if any(score.metric == name for score in scores):
                    raise ValueError(f"{self.name} has a metric named {name}: give your function another name")
                with watching(function):
                    values = [_check_number(name, function(prompt, text)) for prompt, text in texts]
                scores.append(Score(name, fmean(values), has_key=False))
        return graded

    def metric(self, name: str) -> Metric:
        if name not in self.functions:
            return self.inner.metric(name)
        higher_is_better = bool(getattr(self.functions[name], "higher_is_better", True))
        reads = files_read(self.functions[name], shares_module=False)
        return Metric(None, higher_is_better, digest([self.digests[name], reads, higher_is_better]))


def _load_functions(metric: str) -> dict[str, Callable[..., Any]]:
    functions = {}
    for i, reference in enumerate(metric.split(",")):
        if (name := reference.rpartition(":")[2]) in functions:
            raise SettingError(f"two metrics have the same name, {name}: rename one", "metric")
        if isinstance(metric, Functions):
            functions[name] = metric.functions[i]
        elif reference.startswith(IN_MEMORY):
            advice = "call acfg.evaluate with it again, which reuses the stored answers"
            raise SettingError(f"the metric {name} was a Python function that cannot be imported: {advice}", "metric")
        else:
            functions[name] = import_function(reference, "metric")
        try:
            signature(functions[name]).bind("prompt", "text")
        except TypeError as error:
            raise SettingError(f"the metric {name} must take a prompt and a text: {error}", "metric") from None
    return functions


def _check_number(name: str, returned: Any) -> float:
    if not isinstance(value := as_list(returned), Real):
        raise ValueError(f"the metric {name} must return a number, not {returned!r:.80}")
    return float(value)
