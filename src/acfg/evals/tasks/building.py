"""From what a user asked for, to tasks whose requests are ready."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from acfg.errors import SettingError
from acfg.evals.tasks.options import Options, is_file_task
from acfg.evals.tasks.own import Own
from acfg.evals.tasks.planning import PUZZLES, Planning, puzzle_of
from acfg.evals.tasks.seeded import Seeded
from acfg.evals.tasks.task import Request, Task, digest, with_own_draws, with_whole_reply
from acfg.util.checks import check_choice, missing_extra

BLANK_ANSWER = {"value": -1.0, "greedy": False}


def build_tasks(options: Options) -> list[Task]:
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

    tasks = [task for entry in entries for task in _variants(entry, options.for_task(entry))]
    seen = set()
    for cell in ((task.name, level, digest(task.variant)) for task in tasks for level in task.sizes):
        if cell in seen:
            raise ValueError(f"--tasks holds {cell[0]} twice")
        seen.add(cell)
    _choose_metrics(tasks, options)
    return tasks


def _variants(entry: str, options: Options) -> list[Task]:
    """A task that writes is there once for each combination of the sampler's lists."""
    tasks: list[Task] = []
    for variant, sampler in options.variants():
        is_first = not tasks
        for task in _under_seeds(entry, replace(options, sampler=sampler)):
            task.entry, task.variant = entry, variant if task.writes else {}
            if is_first or task.writes:
                tasks.append(task)
        if not any(task.writes for task in tasks):
            break
    return tasks


def _under_seeds(entry: str, options: Options) -> list[Task]:
    if not options.seeds:
        return _built(entry, options)
    by_seed = [_built(entry, replace(options, seed=seed, item_seed=options.seed)) for seed in options.seeds]
    return [Seeded(dict(zip(options.seeds, each, strict=True))) for each in zip(*by_seed, strict=True)]


def _built(entry: str, options: Options) -> list[Task]:
    tasks: list[Task]
    if entry in options.rows:
        tasks = [Own(entry, options)]
    elif is_file_task(entry):
        tasks = [Own(Path(entry), options)]
    elif puzzle_of(entry):
        tasks = [Planning(entry, options)]
    elif find_spec("lm_eval") is None:
        raise missing_extra(f"task {entry}", "lm-evaluation-harness", "eval")
    else:
        from acfg.evals.tasks.stock import stock_tasks

        tasks = stock_tasks(entry, options)
    for task in tasks:
        asked = [
            [with_whole_reply(_with_system(request, options.system), options.sampler) for request in item.requests]
            for item in task.items
        ]
        task.items = [replace(item, requests=own) for item, own in zip(task.items, with_own_draws(asked), strict=True)]
    return tasks


def _with_system(request: Request, system: str | None) -> Request:
    """As the first paragraph of a text, or of a conversation's system message."""
    if not system or request.kind == "rolling":
        return request
    if isinstance(request.prompt, str):
        return replace(request, prompt=f"{system}\n\n{request.prompt}")
    first, *rest = request.prompt
    if first["role"] == "system":
        return replace(request, prompt=[first | {"content": f"{system}\n\n{first['content']}"}, *rest])
    return replace(request, prompt=[{"role": "system", "content": system}, first, *rest])


def _choose_metrics(tasks: list[Task], options: Options) -> None:
    """A task's own `metric` must be one that it has. The run's applies to the tasks that have it."""
    offered: list[str] = []
    for task in tasks:
        if not (wanted := options.for_task(task.entry).metric):
            continue
        spellings = _metric_spellings(task)
        task.metrics = [label for label, names in spellings.items() if wanted in names]
        offered += spellings
        if not task.metrics and wanted != options.metric:
            raise SettingError(f"{task.name} has no metric {wanted!r}: choose from {', '.join(spellings)}", "metric")
    if options.metric and offered and not any(task.metrics for task in tasks):
        check_choice("metric", options.metric, dict.fromkeys(offered))


def _metric_spellings(task: Task) -> dict[str, list[Any]]:
    """A harness task names its scores only as it grades, so it is given one blank answer."""
    first = task.with_items(task.items[:1])
    blanks = [{"text": ""} if request.kind == "generation" else BLANK_ANSWER for request in first.items[0].requests]
    (scores,) = first.grade([blanks])
    return {each.label: [each.label, each.metric, each.filter] for each in scores}
