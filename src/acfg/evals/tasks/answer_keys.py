"""Finds the choice that each answer in a user's benchmark refers to. All rows must use the same notation."""

from collections.abc import Callable
from string import ascii_lowercase
from typing import NamedTuple

from acfg.evals.tasks.choices import Choices
from acfg.util.rows import without_point_zero


class Key(NamedTuple):
    where: str
    answer: str
    choices: Choices


def resolve_answers(keys: list[Key]) -> tuple[str, list[int]]:
    """The notation that the answers use, such as "letter", and the index of each row's right choice."""
    parsers = (_parse_exactly, _parse_loosely, _parse_from_one)
    # A looser parser is tried only if the stricter ones fail, so that it cannot make a clear file ambiguous.
    for parse in parsers:
        found = [parse(key) for key in keys]
        if notations := set.intersection(*map(set, found)):
            break
    else:
        mismatch = max((_first_mismatch(keys, parse) for parse in parsers), key=keys.index)
        raise ValueError(
            f"{mismatch.where}: the answer {mismatch.answer!r:.80} must be a choice's text, its letter or its number, "
            "and all rows must use the same of these"
        )
    if "label" in notations:  # with columns option1 to option4, the answer 1 means option1
        notations -= {"letter", "index from 0"}
    for key, matches in zip(keys, found, strict=True):
        if len({matches[kind] for kind in notations}) > 1:
            kinds = " or its ".join(sorted(notations))
            raise ValueError(f"{key.where}: the answer {key.answer!r} could be a choice's {kinds}")
    kind = min(notations)
    targets = [matches[kind] for matches in found]
    if notations == {"index from 0"} and 0 not in targets:
        raise ValueError(
            f"{keys[0].where} and later rows: no answer is 0, so the choices may be numbered from 0 or from 1. "
            "Write the answers as letters"
        )
    return kind, targets


def _parse_exactly(key: Key, normalize: Callable[[str], str] = str.strip) -> dict[str, int]:
    """For each notation in which the answer names a choice, the index of that choice."""
    answer, count = normalize(key.answer), len(key.choices.texts)
    matches = {
        "text": (answer, [normalize(text) for text in key.choices.texts]),
        "label": (answer.lower(), [label.lower() for label in key.choices.labels]),
        "letter": (answer.lower(), list(ascii_lowercase[:count])),
        "index from 0": (answer, [str(i) for i in range(count)]),
        "column": (answer, [normalize(column) for column in key.choices.columns[:count]]),
    }
    if len(key.choices.columns) == 1:
        del matches["column"]
    return {kind: names.index(name) for kind, (name, names) in matches.items() if name in names}


def _parse_loosely(key: Key) -> dict[str, int]:
    return _parse_exactly(key, _normalize)


def _normalize(text: str) -> str:
    """Turn "2.0" into "2", and "(B)" or "b." into "b"."""
    text = without_point_zero(text.strip().casefold())
    return text.removeprefix("(").rstrip(").") if len(text) <= 3 else text


def _parse_from_one(key: Key) -> dict[str, int]:
    numbers = [str(i + 1) for i in range(len(key.choices.texts))]
    answer = _normalize(key.answer)
    if answer not in numbers or "0" in key.choices.labels:
        return {}
    return {"number from 1": numbers.index(answer)}


def _first_mismatch(keys: list[Key], parse: Callable[[Key], dict[str, int]]) -> Key:
    """The first row whose answer shares no notation with the rows before it."""
    notations = set(parse(keys[0]))
    for key in keys:
        notations &= parse(key).keys()
        if not notations:
            break
    return key
