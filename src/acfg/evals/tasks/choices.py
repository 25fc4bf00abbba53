"""Finds the choices in a user's benchmark, and the one that each answer names. All rows must use one notation."""

import re
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from acfg.util.rows import Row, is_blank, parse_cell, parse_list_or_object, without_point_zero

LIST_NAMES = ("choices", "options", "answerchoices", "answeroptions", "endings")
PREFIXES = ("", "choice", "option", "choices", "options", "opt", "op", "answer", "ans", "ending", "sol")
LABELS = (list(ascii_lowercase), [str(i) for i in range(27)], [str(i) for i in range(1, 27)])
# Names that surely mean choices. Others, such as op1, sol1 or answer1, may be operands, solutions or other spellings.
PLAIN_NAME = re.compile(r"(choice|option)s?([a-z]|\d+)?|[a-z]")
POSSIBLE_NAME = re.compile(
    r".*(choice|option|distract|incorrect|wrong|candidate|alternative).*|[a-h]|\d|(answer|ans|opt|op|ending|sol)\w"
)


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the labels in the file, if any: "1" for the column option1
    columns: list[str]  # the columns that the choices were read from


def bare_name(name: str) -> str:
    """The name in lower case and without punctuation, so that `Option (A)` equals `option_a`."""
    return re.sub(r"[\W_]", "", name.lower())


def choices_of(row: Row, plain_names_only: bool = False) -> Choices:
    names = {bare_name(name): name for name in row.fields}
    if plain_names_only:
        names = {bare: name for bare, name in names.items() if PLAIN_NAME.fullmatch(bare)}
    listed = [names[name] for name in LIST_NAMES if name in names and not is_blank(row.fields[names[name]])]
    if listed:
        columns = listed[:1]
        labels, values = _labels_and_texts(parse_list_or_object(row, listed[0]))
    else:
        labels, columns = _choice_columns(names)
        values = [row.fields[column] for column in columns]
    if labels:
        while values and is_blank(values[-1]):  # a row with fewer choices than the table has columns
            values.pop()
    if (columns or names.keys() & set(LIST_NAMES)) and len(values) < 2:
        raise ValueError(f"{row.where}: the choices must be a list of at least two")
    return Choices([text_of(row, "choice", value) for value in values], labels[: len(values)], columns)


def answer_picks_a_choice(row: Row) -> bool:
    """Whether the row's answer names one of its choices, by label, number or text.

    Text does not count for columns such as answer1 and answer2, which may be other spellings of the answer.
    """
    try:
        choices = choices_of(row)
    except ValueError:
        return False
    answer = bare_name(str(row.fields["answer"]).strip().removesuffix(".0"))
    count = len(choices.texts)
    accepted = [*choices.labels, *choices.columns, *ascii_lowercase[:count], *map(str, range(count + 1))]
    if not any(re.fullmatch(r"ans(wer)?\d+", bare_name(column)) for column in choices.columns):
        accepted += choices.texts
    return answer in map(bare_name, accepted)


def _labels_and_texts(listed: list[Any] | dict[str, Any]) -> tuple[list[str], list[Any]]:
    """The labels and texts in a list, in {"A": ..., "B": ...}, or in ARC's {"label": [...], "text": [...]}."""
    if isinstance(listed, list):
        return [], listed
    labels, texts = listed.get("label"), listed.get("text")
    if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
        return list(map(str, labels)), list(texts)
    if any(len(label) > 2 for label in listed):  # such as {"Rome": 1, "Oslo": 0}, whose values are not choices
        return [], []
    return list(listed), list(listed.values())


def _choice_columns(names: dict[str, str]) -> tuple[list[str], list[str]]:
    """The labels and names of the first run of columns such as option1, option2, ..."""
    for prefix in PREFIXES:
        present = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        labels = max((list(takewhile(present.__contains__, each)) for each in LABELS), key=len)
        if len(labels) > 1:
            return labels, [names[prefix + label] for label in labels]
    return [], []


def looks_like_choices(name: str, value: Any) -> bool:
    listed = parse_cell(value)
    is_texts = isinstance(listed, list) and len(listed) > 1 and all(isinstance(each, str) for each in listed)
    return is_texts or bool(POSSIBLE_NAME.fullmatch(bare_name(name)))


def text_of(row: Row, noun: str, value: Any) -> str:
    if not isinstance(value, str | int | float) or is_blank(value):
        raise ValueError(f"{row.where}: the {noun} must be text that is not empty, not {value!r:.80}")
    return str(value)


class Key(NamedTuple):
    where: str
    answer: str
    choices: Choices


def resolve_answers(keys: list[Key]) -> tuple[str, list[int]]:
    """The notation that the answers use, such as "letter", and the index of each row's right choice."""
    parsers = (_parse_exactly, partial(_parse_exactly, normalize=_normalize), _parse_from_one)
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
