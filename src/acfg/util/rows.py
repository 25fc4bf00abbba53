"""A row of a user's table, and the names of its fields."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from acfg.errors import MissingFieldError

ALTERNATIVE_NAMES = {"prompt": ("messages", "question")}  # a row may have one of these instead


class Row(NamedTuple):
    where: str  # file and line, for error messages
    fields: dict[str, Any]


def as_row(where: str, value: Any, required: Sequence[str]) -> Row:
    """Make a Row with the `required` fields, ignoring case. A value that is not a dict becomes the first of them."""
    if not required and not isinstance(value, dict):
        raise ValueError(f"{where}: a row must be a JSON object")
    fields = value if isinstance(value, dict) else {required[0]: value}
    for name in required:
        if name in fields:
            continue
        matches = matching_names(fields, name)
        if not matches and has_names(list(fields), [name]):
            continue
        if not matches:
            raise MissingFieldError(f"{where}: no field named {name!r} among {', '.join(fields):.200}")
        if len(matches) > 1:
            raise ValueError(f"{where}: several fields named {name!r} among {', '.join(fields):.200}")
        fields = {name if key == matches[0] else key: item for key, item in fields.items()}
    return Row(where, fields)


def matching_names(names: Iterable[str], wanted: str) -> list[str]:
    """The names that equal `wanted`, ignoring case and surrounding spaces."""
    return [name for name in names if name.strip().lower() == wanted.lower()]


def has_names(names: Sequence[str], required: Sequence[str]) -> bool:
    return all(any(matching_names(names, x) for x in (name, *ALTERNATIVE_NAMES.get(name, ()))) for name in required)
