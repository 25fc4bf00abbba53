"""General helpers that know nothing about models or guidance."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def group_by(things: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for each in things:
        groups.setdefault(key(each), []).append(each)
    return groups
