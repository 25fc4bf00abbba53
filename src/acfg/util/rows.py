"""A user's table: its rows, the values in its cells, and its prompts.

Tables in memory (pandas, Polars, Arrow, datasets, a dict of columns) are read without importing those libraries. In a
CSV file, a list is text, as JSON, pandas or NumPy prints it.
"""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from acfg.errors import MissingFieldError, as_list, log

ALTERNATIVE_NAMES = {"prompt": ("messages", "question")}  # a row may have one of these instead
STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Matches the end of a value and the space after it, which is NumPy's separator. Strings match whole, to skip them.
VALUE_AND_GAP = re.compile(rf"""({STRING}|[\d.\]}})])(\s+(?=['"\d\[{{-]))?""")


class Row(NamedTuple):
    where: str  # file and line, for error messages
    fields: dict[str, Any]


def as_row(where: str, value: Any, required: Sequence[str]) -> Row:
    """Make a Row with the `required` fields, ignoring case. A value that is not a dict becomes the first of them."""
    if not required and not isinstance(value, dict):
        raise ValueError(f"{where}: a row must be a JSON object")
    fields = value if isinstance(value, dict) else {required[0]: value}
    for name in (name for name in required if name not in fields):
        if not has_names(list(fields), [name]):
            raise MissingFieldError(f"{where}: no field named {name!r} among {', '.join(fields):.200}")
        if len(matches := matching_names(fields, name)) > 1:
            raise ValueError(f"{where}: several fields named {name!r} among {', '.join(fields):.200}")
        fields = {name if key in matches else key: item for key, item in fields.items()}
    return Row(where, fields)


def matching_names(names: Iterable[str], wanted: str) -> list[str]:
    """The names that equal `wanted`, ignoring case and surrounding spaces."""
    return [name for name in names if name.strip().lower() == wanted.lower()]


def has_names(names: Sequence[str], required: Sequence[str]) -> bool:
    return all(any(matching_names(names, x) for x in (name, *ALTERNATIVE_NAMES.get(name, ()))) for name in required)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def without_point_zero(text: str) -> str:
    """Turn "2.0" into "2". pandas writes whole numbers that way if their column has an empty cell."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def parse_list_or_object(row: Row, name: str) -> Any:
    """Parse a field that must hold a list or an object."""
    value = parse_cell(row.fields[name])
    if not isinstance(value, list | dict):
        raise ValueError(f'{row.where}: {name} must be JSON, such as ["a", "b"], not {row.fields[name]!r:.80}')
    return value


def parse_cell(value: Any) -> Any:
    """Parse a text that holds a list or an object. Any other value is returned unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", "(")):
        return value
    for read in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := read(value), list | dict):
                return found
    return value


def _python_literal(text: str) -> Any:
    # Without the commas, Python would join NumPy's ['Rome' 'Roma'] into one string.
    text = VALUE_AND_GAP.sub(lambda match: match[1] + ("," if match[2] else ""), text.strip())
    tree = _WithoutNumpy().visit(ast.parse(text, mode="eval"))
    return json.loads(json.dumps(ast.literal_eval(tree)))  # refuses sets, and the ... of a shortened array


class _WithoutNumpy(ast.NodeTransformer):
    """Removes NumPy's wrappers: array([1], dtype=int32) becomes [1], and np.str_('a') becomes 'a'."""

    def visit_Call(self, node: ast.Call) -> Any:
        if node.args and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func)):
            return self.visit(node.args[0])
        return node


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "role" in x for x in value)


def prompt_field(row: Row) -> str:
    """The name of the field with the row's prompt: the first of `prompt`, `messages` and `question` that is filled."""
    names = (name for kind in ("prompt", "messages", "question") for name in matching_names(row.fields, kind))
    return next((name for name in names if not is_blank(row.fields[name])), "prompt")


def readable_fields(row: Row) -> dict[str, Any]:
    """The row as a guidance or a sampler sees it: without its answer, and with a cell's list or messages parsed."""
    fields = {}
    for name, value in row.fields.items():
        plain = re.sub(r"[\s-]", "_", name.strip().lower())
        if plain in ("context", "negative_prompt"):
            parsed = parse_cell(value)
            is_texts = plain == "context" and isinstance(parsed, list) and all(isinstance(x, str) for x in parsed)
            fields[plain] = parsed if is_texts or is_conversation(parsed) else value
        elif plain != "answer":
            fields[name] = value
    return fields


def passages_of(fields: Mapping[str, Any]) -> list[str]:
    context = fields.get("context")
    return [str(each) for each in (context if isinstance(context, list) else [context]) if not is_blank(each)]


def is_shown(text: str, prompt: Any) -> bool:
    texts = [message.get("content") for message in prompt] if is_conversation(prompt) else [prompt]
    return any(isinstance(each, str) and text in each for each in texts)


def question_prompt(row: Row, question: str) -> str:
    return "\n\n".join([*passages_of(readable_fields(row)), f"Question: {question}\nAnswer:"])


def prompt_of(row: Row) -> Any:
    """The row's prompt: text, token ids or chat messages."""
    name = prompt_field(row)
    value = row.fields.get(name)
    if value is None:
        raise ValueError(f"{row.where}: the prompt is missing")
    if "role" in str(value) and is_conversation(messages := parse_cell(value)):
        return messages
    if matching_names([name], "question"):
        return question_prompt(row, value)
    if not matching_names([name], "prompt"):
        raise ValueError(f"{row.where}: {name} must be a list, each with a role and content, not {value!r:.80}")
    return value


def is_empty_prompt(prompt: Any) -> bool:
    """Whether the prompt is empty, apart from a system message."""
    if is_conversation(prompt):
        return all(is_blank(message.get("content")) for message in prompt if message["role"] != "system")
    return is_blank(prompt)


def is_frame(value: Any) -> bool:
    """Whether the value is a data frame. Iterating over a frame may give its columns instead of its rows."""
    return not isinstance(value, Mapping) and (hasattr(value, "column_names") or hasattr(type(value), "columns"))


def rows_of(table: Any) -> list[Any]:
    """The rows of a data frame, a dict of columns or a list of rows, with cells converted to JSON values."""
    if isinstance(table, Mapping):
        table = _rows_of_columns(table)
    elif hasattr(type(table), "columns"):
        is_arrow, is_polars = hasattr(table, "to_pylist"), hasattr(table, "to_dicts")
        names = list(table.column_names if is_arrow else table.columns)
        if len(set(names)) < len(names):
            raise ValueError(f"two columns have the same name, among {names!r:.200}")
        table = table.to_pylist() if is_arrow else table.to_dicts() if is_polars else table.to_dict("records")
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
    return [{name: column[index] for name, column in columns.items()} for index in indices]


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
    prompts, rows = _as_table("prompts", prompts, "prompt")
    if rows and (unused := unused_columns(rows, prompts := checked_prompts(rows))):
        log.warning(f"not shown to the model: {', '.join(unused):.200}")
    return prompts, list(map(readable_fields, rows))


def unused_columns(rows: list[Row], prompts: list[Any]) -> list[str]:
    """The names of the fields that neither the model nor a built-in guidance reads."""
    names = []
    for row, fields, prompt in zip(rows, map(readable_fields, rows), prompts, strict=True):
        shown = ["context"] if all(is_shown(text, prompt) for text in passages_of(fields)) else []
        names += [name for name in fields if name not in (prompt_field(row), *shown, "negative_prompt")]
    return list(dict.fromkeys(names))


def pairs_in(pairs: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The pair in each row of a table, and the rows. Without a prompt or a question, `context` is the prompt."""
    pairs, rows = _as_table("pairs", pairs, "answer")
    if not rows:
        return pairs, []
    if has_names(list(rows[0].fields), ["prompt"]):
        return [(prompt_of(row), row.fields["answer"]) for row in rows], list(map(readable_fields, rows))
    rows = [as_row(*row, ["context"]) for row in rows]
    others = [{name: value for name, value in readable_fields(row).items() if name != "context"} for row in rows]
    return [(row.fields["context"], row.fields["answer"]) for row in rows], others


def texts_in(texts: Any) -> Any:
    """The `text` of each row of a table. Anything that is not a table is returned as it is."""
    texts, rows = _as_table("texts", texts, "text")
    _check_not_missing(rows, [is_blank(row.fields["text"]) for row in rows], "text")
    return [row.fields["text"] for row in rows] or texts


def checked_prompts(rows: list[Row]) -> list[Any]:
    prompts = [prompt_of(row) for row in rows]
    _check_not_missing(rows, list(map(is_empty_prompt, prompts)), "prompt")
    return prompts


def _check_not_missing(rows: list[Row], is_empty: list[bool], noun: str) -> None:
    # Empty prompts ask for unconditional text. Among other prompts, an empty one is more often a missing cell.
    if any(is_empty) and not all(is_empty):
        raise ValueError(f"{rows[is_empty.index(True)].where}: the {noun} is empty. Fill it in, or remove the row")


def _as_table(noun: str, given: Any, column: str) -> tuple[Any, list[Row]]:
    """Return [] and a table's rows, or else the input (as a list, if it was an iterator) and []."""
    if hasattr(given, "iloc") and not is_frame(given) and has_names(list(map(str, given.index)), [column]):
        given = [given.to_dict()]  # a Series that is one row of a frame, and not one column
    if not is_frame(given) and not isinstance(given, Mapping):
        if isinstance(given := as_list(given), str | bytes) or not isinstance(given, Iterable):
            return given, []
        given = list(given)
        first = given[0] if given and isinstance(given[0], Mapping) else {}
        if {"role", "content"} <= first.keys() or not has_names(list(map(str, first)), [column]):
            return given, []
    return [], [as_row(f"{noun}, row {i}", row, [column]) for i, row in enumerate(rows_of(given), 1)]
