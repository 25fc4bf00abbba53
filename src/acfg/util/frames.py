"""Reads tables in memory (pandas, Polars, Arrow, datasets, a dict of columns) without importing those libraries."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from acfg.util.cells import is_blank, is_empty_prompt, prompt_field, prompt_of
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


def prompts_in(prompts: Any) -> Any:
    """The prompts of a table. Anything that is not a table is returned as it is."""
    prompts, rows = _as_table("prompts", prompts, ["prompt"])
    if rows is None:
        return prompts
    if unused := unused_columns(rows):
        log.warning(f"not shown to the model: {unused}")
    return checked_prompts(rows)


def unused_columns(rows: list[Row]) -> str:
    return ", ".join(sorted({name for row in rows for name in row.fields.keys() - {prompt_field(row)}}))[:200]


def pairs_in(pairs: Any) -> Any:
    """The `context` and `answer` of each row of a table. Anything that is not a table is returned as it is."""
    pairs, rows = _as_table("pairs", pairs, ["context", "answer"])
    return pairs if rows is None else [(row.fields["context"], row.fields["answer"]) for row in rows]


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
