"""Reads the `tasks` argument of `acfg.evaluate`: the tasks' names, and the rows of those that are in memory."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from acfg.util.cells import is_conversation
from acfg.util.frames import is_frame, rows_of
from acfg.util.rows import matching_names

UNNAMED = "rows"
PROMPT_COLUMNS = ("question", "prompt", "messages")
Rows = list[dict[str, Any]]


def named_tasks(tasks: Any) -> tuple[list[str], dict[str, Rows]]:
    names: list[str] = []
    rows: dict[str, Rows] = {}
    for task in _list_tasks(tasks):
        if isinstance(task, str | os.PathLike):
            names += [name.strip() for name in task.split(",")] if isinstance(task, str) else [os.fspath(task)]
            continue
        if _lacks_answers(task):
            raise ValueError(f"these columns have none named 'answer': {', '.join(map(str, task)):.200}")
        for name, table in task.items() if _is_dict_of_tasks(task) else [(UNNAMED, task)]:
            if name in rows:
                raise ValueError(f"two tasks are named {name!r}: give a dict from each one's name to its rows")
            names.append(str(name))
            rows[str(name)] = _to_rows(name, table)
    if not names:
        raise ValueError("tasks is empty")
    return names, rows


def _list_tasks(tasks: Any) -> list[Any]:
    if isinstance(tasks, str | Mapping) or is_frame(tasks) or not isinstance(tasks, Iterable):
        return [tasks]
    tasks = list(tasks)
    return [tasks] if tasks and _is_row(tasks[0]) else tasks


def _is_dict_of_tasks(value: Any) -> bool:
    """Whether the value maps task names to rows, and not column names to columns."""
    return isinstance(value, Mapping) and not matching_names(map(str, value), "answer")


def _lacks_answers(value: Any) -> bool:
    """Whether the value is a dict of columns with no `answer`. Each column would be mistaken for a task of prompts."""
    if not _is_dict_of_tasks(value) or len(value) < 2:
        return False
    columns = [
        value[key]
        for name in PROMPT_COLUMNS
        for key in matching_names((key for key in value if isinstance(key, str)), name)
    ]
    return any(isinstance(column, list | tuple) and not any(map(_is_row, column)) for column in columns)


def _is_row(value: Any) -> bool:
    """Whether the value is a single row, and not a dict of tasks or of columns."""
    if not isinstance(value, Mapping):
        return False
    if not _is_dict_of_tasks(value) and any(is_conversation(field) for field in value.values()):
        return True
    return any(isinstance(field, str) or not isinstance(field, Iterable) for field in value.values())


def _to_rows(name: str, given: Any) -> Rows:
    is_table = is_frame(given) or (isinstance(given, Iterable) and not isinstance(given, str))
    rows = rows_of(given) if is_table else []
    if all(isinstance(row, str) for row in rows):  # an open-ended task's prompts
        rows = [{"prompt": row} for row in rows]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"the task {name!r} must be rows, each a dict, or columns with an answer, not {given!r:.80}")
    return rows
