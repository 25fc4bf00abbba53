"""Builds the tasks that a spec names. Their requests hold only the task's own settings: arms.py adds the others."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from inspect import signature
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from acfg.errors import GatedError, MissingFieldError, SettingError, as_list, check_choice, log, missing_extra
from acfg.evals.spec import IN_MEMORY, Functions, Spec, is_file_task, is_user_metric
from acfg.evals.tasks.open_ended import Judge, OpenEnded, why_not_open_ended
from acfg.evals.tasks.planning import PUZZLES, Planning, puzzle_of
from acfg.evals.tasks.task import (
    JUDGE_METRIC,
    RATE_NAMES,
    SECONDARY_METRICS,
    Answers,
    Item,
    Metric,
    Request,
    Score,
    Task,
    code_digest,
    digest,
    pass_at,
    with_independent_draws,
)
from acfg.evals.tasks.user_task import UserTask
from acfg.method.importing import import_function
from acfg.settings import MAX_SAMPLES
from acfg.util.reading import read_rows
from acfg.util.reads import files_read, watching
from acfg.util.rows import Row, as_row, has_names

BLANK_ANSWER = {"value": -1.0, "greedy": False}
BLANK_TEXT = {"text": "", "is_placeholder": True}


def build_tasks(spec: Spec, judges_on: Any = None, skipped: Collection[str] = ()) -> list[Task]:
    """Build all tasks. If `judges_on` is a device, judges are loaded on it now, so that a wrong name fails early."""
    entries = spec.entries()
    for flag, folder in (("--data-dir", spec.data_dir), ("--include-path", spec.include_path)):
        if folder and not Path(folder).is_dir():
            raise ValueError(f"{flag} {folder} is not a folder")
    for puzzle in spec.instructions:
        check_choice("puzzle for --instruction", puzzle, PUZZLES)
    if spec.instructions and not any(map(puzzle_of, entries)):
        raise ValueError("--instruction applies to the planning tasks, and none is among --tasks")

    judge_of = cache(partial(Judge, device=judges_on or "auto"))
    tasks: list[Task] = []
    for entry, names in entries.items():
        if entry in skipped:
            continue
        own = spec.for_task(entry)
        try:
            if not spec.seeds:
                tasks += _build_task(entry, own, judge_of)
                continue
            built = [_build_task(entry, replace(own, seed=seed, item_seed=own.seed), judge_of) for seed in own.seeds]
            tasks += [Seeded(dict(zip(own.seeds, each, strict=True))) for each in zip(*built, strict=True)]
        except GatedError as error:
            if entry in spec.tasks:  # the user named this task, and not only its suite
                raise
            log.warning(f"the suite {names[0]} goes on without {entry}: {error}")
    for (name, _), count in Counter((task.name, level) for task in tasks for level in task.sizes).items():
        if count > 1:
            raise ValueError(f"--tasks holds {name} twice")
    judges = {spec.for_task(task.entry).judge for task in tasks if task.kind == "open"}
    if spec.judge and not judges:
        raise SettingError("a judge scores a file of prompts without answers, and none is among the tasks", "judge")
    for name in filter(None, judges) if judges_on else ():
        _ = judge_of(name).loaded
    _select_metrics(tasks, spec)
    return tasks


def _build_task(entry: str, spec: Spec, judge_of: Callable[[str], Judge]) -> list[Task]:
    tasks: list[Task]
    if entry in spec.rows or is_file_task(entry):
        tasks = [_build_user_task(entry, spec, judge_of)]
    elif puzzle_of(entry):
        tasks = [Planning(entry, spec)]
    elif find_spec("lm_eval") is None:
        raise missing_extra(f"task {entry}", "lm-evaluation-harness", "eval")
    else:
        from acfg.evals.tasks.harness_task import build_harness_tasks

        tasks = build_harness_tasks(entry, spec)
    return [_apply_spec(task, entry, spec) for task in tasks]


def _apply_spec(task: Task, entry: str, spec: Spec) -> Task:
    requests = [[_with_system(request, spec.system) for request in item.requests] for item in task.items]
    seeded = zip(task.items, with_independent_draws(requests), strict=True)
    task.entry, task.items = entry, [replace(item, requests=own) for item, own in seeded]
    records = [listed.record for listed in spec.guidances if task.is_guided]
    if any(each["guidance"] == "negative" and each["options"].get("prompt") is None for each in records):
        for item in task.items:  # the model's own check would come only after it has loaded
            if (item.requests[0].row or {}).get("negative_prompt") is None:
                cause = "needs negative_prompt, as an option or as a field of the row"
                raise ValueError(f"{task.name}, item {item.id}: guidance 'negative' {cause}")
    if task.is_generation and spec.metric and is_user_metric(spec.metric):
        task = WithUserMetrics(task, spec.metric)
    if task.is_generation and spec.n and spec.n > 1:
        task = Sampled(task, spec.n)
    if task.kind == "open" and spec.judge:
        task.grading = {**task.grading, "judge": spec.judge}
    return task


def _build_user_task(entry: str, spec: Spec, judge_of: Callable[[str], Judge]) -> Task:
    """A task from a file or from rows in memory. It is open-ended if it has prompts and no answers."""

    def read(required: str) -> list[Row]:
        if entry in spec.rows:
            return [as_row(f"{entry}, row {i}", row, [required]) for i, row in enumerate(spec.rows[entry], 1)]
        return read_rows(Path(entry), [required])

    rows: list[Row] = []
    try:
        why_not_open = why_not_open_ended(rows := read("prompt"), spec)
    except ValueError as error:  # the rows may have a `question` instead
        why_not_open = str(error)
    if why_not_open is None:
        return OpenEnded(entry, rows, spec, judge_of(spec.judge) if spec.judge else None)
    try:
        if rows and has_names(list(rows[0].fields), ["answer"]):
            rows = [as_row(*row, ["answer"]) for row in rows]
        else:  # the reader finds a table's header by a column's name, so the first attempt may have missed it
            rows = read("answer")
    except MissingFieldError as error:
        raise ValueError(f"{error}. If it is meant to be open-ended: {why_not_open}") from None
    return UserTask(entry, rows, spec)


def _with_system(request: Request, system: str | None) -> Request:
    """Add the system prompt as the first paragraph of a text prompt, or of a conversation's system message."""
    if not system or request.kind == "rolling":
        return request
    if isinstance(request.prompt, str):
        return replace(request, prompt=f"{system}\n\n{request.prompt}")
    first, *rest = request.prompt
    if first["role"] == "system":
        return replace(request, prompt=[first | {"content": f"{system}\n\n{first['content']}"}, *rest])
    return replace(request, prompt=[{"role": "system", "content": system}, first, *rest])


def _select_metrics(tasks: list[Task], spec: Spec) -> None:
    """Set the metrics to report. A per-task `metric` must exist. The run's `metric` applies to tasks that have it."""
    offered: list[str] = []
    for task in tasks:
        if not (wanted := spec.for_task(task.entry).metric):
            continue
        if is_user_metric(wanted):
            if not any(each.is_generation for each in tasks if wanted == spec.metric or each.entry == task.entry):
                raise SettingError(f"the metric {wanted} scores generated text, and {task.name} has none", "metric")
            continue
        aliases = _metric_aliases(task)
        task.metrics = [label for label, names in aliases.items() if wanted in names]
        offered += aliases
        if not task.metrics and wanted != spec.metric:
            raise SettingError(f"{task.name} has no metric {wanted!r}: choose from {', '.join(aliases)}", "metric")
    if spec.metric and offered and not any(task.metrics for task in tasks):
        check_choice("metric", spec.metric, dict.fromkeys(offered))


def _metric_aliases(task: Task) -> dict[str, list[Any]]:
    """For each metric, the names that select it. A harness task names its metrics only when it grades an answer."""
    first = task.with_items(task.items[:1])
    blanks = [BLANK_TEXT if request.kind == "generation" else BLANK_ANSWER for request in first.items[0].requests]
    (scores,) = first.grade([blanks])
    aliases = {each.label: [each.label, each.metric, each.filter] for each in scores}
    for name in (JUDGE_METRIC, *SECONDARY_METRICS) if JUDGE_METRIC in aliases else ():  # perplexity alone would mislead
        aliases[name] += [JUDGE_METRIC, "gen_ppl"]
    return aliases


class _Wrapper(Task):
    """A task that adds something to another: several seeds, several samples, or a user's metrics."""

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
