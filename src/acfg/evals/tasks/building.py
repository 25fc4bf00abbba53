"""Builds the tasks that a spec names. Their requests hold only the task's own settings: arms.py adds the others."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from acfg.errors import GatedError, MissingFieldError, SettingError, check_choice, log, missing_extra
from acfg.evals.spec import Spec, is_file_task, is_user_metric
from acfg.evals.tasks.open_ended import Judge, OpenEnded, why_not_open_ended
from acfg.evals.tasks.planning import PUZZLES, Planning, puzzle_of
from acfg.evals.tasks.task import JUDGE_METRIC, SECONDARY_METRICS, Request, Task, with_independent_draws
from acfg.evals.tasks.user_task import UserTask
from acfg.evals.tasks.wrappers import Sampled, Seeded, WithUserMetrics
from acfg.util.reading import read_rows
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
