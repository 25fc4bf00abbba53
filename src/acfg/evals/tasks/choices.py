"""Finds the choices in a row of a user's benchmark."""

import re
from itertools import takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from acfg.util.rows import Row, is_blank, parse_cell, parse_list_or_object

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
