"""Reads tables in memory (pandas, Polars, Arrow, datasets, a dict of columns) without importing those libraries."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from acfg.util.cells import is_blank, is_empty_prompt, prompt_of, readable_fields, unseen_fields
from acfg.util.checks import as_list
from acfg.util.logs import log
from acfg.util.rows import Row, as_row, has_names


def is_frame(value: Any) -> bool:
    """Whether the value is a data frame. Iterating over a frame may give its columns instead of its rows."""
    return not isinstance(value, Mapping) and (hasattr(value, "column_names") or hasattr(type(value), "columns"))


def rows_of(table: Any) -> list[Any]:
    """The rows of a data frame, a dict of columns or a list of rows, with cells converted to JSON values."""
    if isinstance(table, Mapping):
        return _rows_of_columns(table)
    if hasattr(type(table), "columns"):
        names = list(table.column_names if hasattr(table, "to_pylist") else table.columns)
        if len(set(names)) < len(names):
            raise ValueError(f"two columns have the same name, among {names!r:.200}")
    if hasattr(table, "to_pylist"):  # Arrow
        table = table.to_pylist()
    elif hasattr(table, "to_dicts"):  # Polars
        table = table.to_dicts()
    elif hasattr(type(table), "columns"):  # pandas
        table = table.to_dict("records")
    return [to_json_value(row) for row in table]


def _rows_of_columns(table: Mapping[Any, Any]) -> list[dict[str, Any]]:
    columns = {}
    for name, column in table.items():
        if isinstance(column, str | bytes) or not isinstance(column, Iterable):
            raise ValueError(f"a dict must hold columns, and {name!r} is {column!r:.80}: put a single row in a list")
        # DataFrame.to_dict() makes each column a dict from row index to value.
        columns[name] = column if isinstance(column, Mapping) else dict(enumerate(as_list(column)))
    indices = next(iter(columns.values()), {}).keys()
    if any(column.keys() != indices for column in columns.values()):
        raise ValueError(f"the columns have different rows: { ({name: len(c) for name, c in columns.items()})!r:.200}")
    return [to_json_value({name: column[index] for name, column in columns.items()}) for index in indices]


def to_json_value(value: Any) -> Any:
    """Convert a value to JSON's types. NaN, infinity and pandas' missing values become None."""
    value = as_list(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): to_json_value(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def prompts_in(prompts: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The prompts of a table, and its rows. Anything that is not a table is returned as it is, without rows."""
    prompts, rows = _as_table("prompts", prompts, ["prompt"])
    if rows is None:
        return prompts, []
    if unused := unused_columns(rows, prompts := checked_prompts(rows)):
        log.warning(f"not shown to the model: {', '.join(unused):.200}")
    return prompts, list(map(readable_fields, rows))


def unused_columns(rows: list[Row], prompts: list[Any]) -> list[str]:
    return list(dict.fromkeys(name for names in map(unseen_fields, rows, prompts) for name in names))


def pairs_in(pairs: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The pair in each row of a table, and the rows. Without a prompt or a question, `context` is the prompt."""
    pairs, rows = _as_table("pairs", pairs, ["answer"])
    if rows is None:
        return pairs, []
    if has_names(list(rows[0].fields), ["prompt"]) if rows else True:
        return [(prompt_of(row), row.fields["answer"]) for row in rows], list(map(readable_fields, rows))
    rows = [as_row(*row, ["context"]) for row in rows]
    others = [{name: value for name, value in readable_fields(row).items() if name != "context"} for row in rows]
    return [(row.fields["context"], row.fields["answer"]) for row in rows], others


def texts_in(texts: Any) -> Any:
    """The `text` of each row of a table. Anything that is not a table is returned as it is."""
    texts, rows = _as_table("texts", texts, ["text"])
    if rows is None:
        return texts
    _check_not_missing(rows, [is_blank(row.fields["text"]) for row in rows], "text")
    return [row.fields["text"] for row in rows]


def checked_prompts(rows: list[Row]) -> list[Any]:
    prompts = [prompt_of(row) for row in rows]
    _check_not_missing(rows, list(map(is_empty_prompt, prompts)), "prompt")
    return prompts


def _check_not_missing(rows: list[Row], is_empty: list[bool], noun: str) -> None:
    # Empty prompts ask for unconditional text. Among other prompts, an empty one is more often a missing cell.
    if any(is_empty) and not all(is_empty):
        raise ValueError(f"{rows[is_empty.index(True)].where}: the {noun} is empty. Fill it in, or remove the row")


def _as_table(noun: str, given: Any, required: Sequence[str]) -> tuple[Any, list[Row] | None]:
    """Return the input (as a list, if it was an iterator) and its rows, or None for the rows if it is not a table."""
    if hasattr(given, "iloc") and not is_frame(given) and has_names(list(map(str, given.index)), required):
        given = [given.to_dict()]  # a Series that is one row of a frame, and not one column
    if not is_frame(given) and not isinstance(given, Mapping):
        given = as_list(given)
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            return given, None
        given = list(given)
        if not given or not isinstance(given[0], Mapping) or {"role", "content"} <= given[0].keys():
            return given, None
        if not has_names(list(map(str, given[0])), required):
            return given, None
    return given, [as_row(f"{noun}, row {i}", row, required) for i, row in enumerate(rows_of(given), 1)]
