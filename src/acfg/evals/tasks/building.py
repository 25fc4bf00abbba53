"""Builds the tasks that the options ask for, with all their requests."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from acfg.errors import GatedError, MissingFieldError, SettingError
from acfg.evals.tasks.judge import Judge
from acfg.evals.tasks.open_ended import OpenEnded, why_not_open_ended
from acfg.evals.tasks.options import Options, is_file_task
from acfg.evals.tasks.planning import PUZZLES, Planning, puzzle_of
from acfg.evals.tasks.task import (
    JUDGE_METRIC,
    SECONDARY_METRICS,
    Request,
    Task,
    digest,
    with_independent_draws,
    with_whole_reply,
)
from acfg.evals.tasks.user_metrics import is_user_metric, load_metric_functions
from acfg.evals.tasks.user_task import UserTask
from acfg.evals.tasks.wrappers import Sampled, Seeded, WithUserMetrics
from acfg.util.checks import check_choice, missing_extra
from acfg.util.logs import log
from acfg.util.reading import read_rows
from acfg.util.rows import Row, as_row, has_names

BLANK_ANSWER = {"value": -1.0, "greedy": False}
BLANK_TEXT = {"text": "", "is_placeholder": True}


def build_tasks(options: Options, judges_on: Any = None, skipped: Collection[str] = ()) -> list[Task]:
    """Build all tasks. If `judges_on` is a device, judges are loaded on it now, so that a wrong name fails early."""
    entries = options.entries()
    for flag, folder in (("--data-dir", options.data_dir), ("--include-path", options.include_path)):
        if folder and not Path(folder).is_dir():
            raise ValueError(f"{flag} {folder} is not a folder")
    for puzzle in options.instructions:
        check_choice("puzzle for --instruction", puzzle, PUZZLES)
    if options.instructions and not any(map(puzzle_of, entries)):
        raise ValueError("--instruction applies to the planning tasks, and none is among --tasks")
    for name in options.per_task:
        check_choice("task with settings of its own", name, [each for names in entries.values() for each in names])

    judge_of = cache(partial(Judge, device=judges_on or "auto"))
    tasks: list[Task] = []
    for entry, names in entries.items():
        if entry in skipped:
            continue
        try:
            tasks += _build_variants(entry, options.for_task(entry), partial(_build_task, entry, judge_of=judge_of))
        except GatedError as error:
            if entry in options.tasks:  # the user named this task, and not only its suite
                raise
            log.warning(f"the suite {names[0]} goes on without {entry}: {error}")
    seen: set[tuple[str, int | None, str]] = set()
    for task in tasks:
        cells = {(task.name, level, digest(task.variant)) for level in task.sizes}
        if cells & seen:
            raise ValueError(f"--tasks holds {task.name} twice")
        seen |= cells
    if options.tune_sampler:
        _check_levels_have_same_variants(tasks)
    judges = {options.for_task(task.entry).judge for task in tasks if task.kind == "open"}
    if options.judge and not judges:
        raise SettingError("a judge scores a file of prompts without answers, and none is among the tasks", "judge")
    for name in filter(None, judges) if judges_on else ():
        judge_of(name).load()
    _select_metrics(tasks, options)
    return tasks


def _check_levels_have_same_variants(tasks: list[Task]) -> None:
    found: dict[str, dict[str, set[str]]] = {}  # the variants, by task name and entry
    for task in tasks:
        found.setdefault(task.name, {}).setdefault(task.entry, set()).add(digest(task.variant))
    for name, entries in found.items():
        if len({frozenset(variants) for variants in entries.values()}) > 1:
            raise ValueError(f"the levels of {name} are tuned together: give them the same lists, or separate runs")


def _build_variants(entry: str, options: Options, build: Callable[[Options], list[Task]]) -> list[Task]:
    """Build the task once for each combination of swept sampler settings that affects it."""
    found: dict[tuple[str, str], Task] = {}
    built: dict[str, list[Task]] = {}  # by a digest of the settings
    generates = True
    for variant in options.variants():
        scoring_label = {name: value for name, value in variant.label.items() if name == "suffix"}
        key = digest(variant.label if generates else scoring_label)
        if key not in built:
            built[key] = _build_for_seeds(replace(options, sampler=variant.sampler, per_guidance={}), build)
            generates = any(task.is_generation for task in built[key])
            if not generates:  # `suffix` is the only swept setting that affects a likelihood task
                built[digest(scoring_label)] = built[key]
        for task in built[key]:
            task.entry, task.variant = entry, variant.label if task.is_generation else scoring_label
            task = found.setdefault((task.name, digest(task.variant)), task)
            defaults = dict.fromkeys([None, *options.per_guidance], False)
            task.guidances = {**defaults, **task.guidances, variant.guidance: True}
    return list(found.values())


def _build_for_seeds(options: Options, build: Callable[[Options], list[Task]]) -> list[Task]:
    if not options.seeds:
        return build(options)
    by_seed = [build(replace(options, seed=seed, item_seed=options.seed)) for seed in options.seeds]
    return [Seeded(dict(zip(options.seeds, each, strict=True))) for each in zip(*by_seed, strict=True)]


def _build_task(entry: str, options: Options, judge_of: Callable[[str], Judge]) -> list[Task]:
    tasks: list[Task]
    if entry in options.rows or is_file_task(entry):
        tasks = [_build_user_task(entry, options, judge_of)]
    elif puzzle_of(entry):
        tasks = [Planning(entry, options)]
    elif find_spec("lm_eval") is None:
        raise missing_extra(f"task {entry}", "lm-evaluation-harness", "eval")
    else:
        from acfg.evals.tasks.harness_task import build_harness_tasks

        tasks = build_harness_tasks(entry, options)
    return [_apply_options(task, options) for task in tasks]


def _build_user_task(entry: str, options: Options, judge_of: Callable[[str], Judge]) -> Task:
    """A task from a file or from rows in memory. It is open-ended if it has prompts and no answers."""
    rows: list[Row] = []
    try:
        rows = _read_task_rows(entry, options, "prompt")
    except ValueError as error:  # the rows may have a `question` instead
        why_not_open: str | None = str(error)
    else:
        why_not_open = why_not_open_ended(rows, options)
    if why_not_open is None:
        return OpenEnded(entry, rows, options, judge_of(options.judge) if options.judge else None)
    try:
        if rows and has_names(list(rows[0].fields), ["answer"]):
            rows = [as_row(*row, ["answer"]) for row in rows]
        else:  # the reader finds a table's header by a column's name, so the first attempt may have missed it
            rows = _read_task_rows(entry, options, "answer")
    except MissingFieldError as error:
        raise ValueError(f"{error}. If it is meant to be open-ended: {why_not_open}") from None
    return UserTask(entry, rows, options)


def _read_task_rows(entry: str, options: Options, required: str) -> list[Row]:
    if entry in options.rows:
        return [as_row(f"{entry}, row {i}", row, [required]) for i, row in enumerate(options.rows[entry], 1)]
    return read_rows(Path(entry), [required])


def _apply_options(task: Task, options: Options) -> Task:
    requests_by_item = [
        [with_whole_reply(_with_system(request, options.system), options.sampler) for request in item.requests]
        for item in task.items
    ]
    task.items = [
        replace(item, requests=requests)
        for item, requests in zip(task.items, with_independent_draws(requests_by_item), strict=True)
    ]
    if task.is_generation and options.metric and is_user_metric(options.metric):
        task = WithUserMetrics(task, load_metric_functions(options.metric))
        task.grading = {"metric": options.metric}
    if task.is_generation and options.n and options.n > 1:
        task = Sampled(task, options.n)
        task.grading = {**task.grading, "n": options.n}
    if task.kind == "open" and options.judge:
        task.grading = {**task.grading, "judge": options.judge}
    return task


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


def _select_metrics(tasks: list[Task], options: Options) -> None:
    """Set the metrics to report. A per-task `metric` must exist. The run's `metric` applies to tasks that have it."""
    offered: list[str] = []
    for task in tasks:
        if not (wanted := options.for_task(task.entry).metric):
            continue
        if is_user_metric(wanted):
            if not any(each.is_generation for each in tasks if wanted == options.metric or each.entry == task.entry):
                raise SettingError(f"the metric {wanted} scores generated text, and {task.name} has none", "metric")
            continue
        aliases = _metric_aliases(task)
        task.metrics = [label for label, names in aliases.items() if wanted in names]
        offered += aliases
        if not task.metrics and wanted != options.metric:
            raise SettingError(f"{task.name} has no metric {wanted!r}: choose from {', '.join(aliases)}", "metric")
    if options.metric and offered and not any(task.metrics for task in tasks):
        check_choice("metric", options.metric, dict.fromkeys(offered))


def _metric_aliases(task: Task) -> dict[str, list[Any]]:
    """For each metric, the names that select it. A harness task names its metrics only when it grades an answer."""
    first = task.with_items(task.items[:1])
    blanks = [BLANK_TEXT if request.kind == "generation" else BLANK_ANSWER for request in first.items[0].requests]
    (scores,) = first.grade([blanks])
    aliases = {each.label: [each.label, each.metric, each.filter] for each in scores}
    for name in (JUDGE_METRIC, *SECONDARY_METRICS) if JUDGE_METRIC in aliases else ():  # perplexity alone would mislead
        aliases[name] += [JUDGE_METRIC, "gen_ppl"]
    return aliases
