"""From the ways in which Python code can give tasks, to their names and the rows of those that are in memory."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from acfg.util.cells import is_conversation
from acfg.util.frames import is_frame, rows_of
from acfg.util.rows import matching

UNNAMED = "rows"
ASKING = ("question", "prompt", "messages")
Rows = list[dict[str, Any]]


def named_tasks(tasks: Any) -> tuple[list[str], dict[str, Rows]]:
    names: list[str] = []
    rows: dict[str, Rows] = {}
    for task in _listed(tasks):
        if isinstance(task, str | os.PathLike):
            names += [name.strip() for name in task.split(",")] if isinstance(task, str) else [os.fspath(task)]
            continue
        if _lacks_answers(task):
            raise ValueError(f"these columns have none named 'answer': {', '.join(map(str, task)):.200}")
        for name, own in task.items() if _names_tasks(task) else [(UNNAMED, task)]:
            if name in rows:
                raise ValueError(f"two tasks are named {name!r}: give a dict from each one's name to its rows")
            names.append(str(name))
            rows[str(name)] = _rows(name, own)
    if not names:
        raise ValueError("tasks is empty")
    return names, rows


def _listed(tasks: Any) -> list[Any]:
    if isinstance(tasks, str | Mapping) or is_frame(tasks) or not isinstance(tasks, Iterable):
        return [tasks]
    tasks = list(tasks)
    return [tasks] if tasks and _is_row(tasks[0]) else tasks


def _names_tasks(value: Any) -> bool:
    """As against a dict of columns."""
    return isinstance(value, Mapping) and not matching(map(str, value), "answer")


def _lacks_answers(value: Any) -> bool:
    """Whether it is a dict of columns whose answers have another name, which would each be taken for prompts."""
    if not _names_tasks(value) or len(value) < 2:
        return False
    asking = [value[key] for name in ASKING for key in matching((key for key in value if isinstance(key, str)), name)]
    return any(isinstance(column, list | tuple) and not any(map(_is_row, column)) for column in asking)


def _is_row(value: Any) -> bool:
    """As against a dict of named tasks or of columns, each of whose values holds many."""
    if not isinstance(value, Mapping):
        return False
    if not _names_tasks(value) and any(is_conversation(field) for field in value.values()):
        return True
    return any(isinstance(field, str) or not isinstance(field, Iterable) for field in value.values())


def _rows(name: str, given: Any) -> Rows:
    is_table = is_frame(given) or (isinstance(given, Iterable) and not isinstance(given, str))
    rows = rows_of(given) if is_table else []
    if all(isinstance(row, str) for row in rows):  # an open-ended task's prompts
        rows = [{"prompt": row} for row in rows]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"the task {name!r} must be rows, each a dict, or columns with an answer, not {given!r:.80}")
    return rows
