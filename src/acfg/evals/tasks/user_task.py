"""A user's own benchmark: a file of questions with choices, or of prompts with answers."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from acfg.evals.spec import Spec, without
from acfg.evals.tasks.matching import final_answer, grade_text, is_worked_solution, listed_labels
from acfg.evals.tasks.task import Answers, Item, Metric, Request, Score, Task
from acfg.util import rows as table
from acfg.util.reading import SHEET_ENDINGS
from acfg.util.rows import Row, is_blank, parse_cell, parse_list_or_object, readable_fields, without_point_zero

PRESET = {"length": 64, "stop": ["\n\n"]}
SOLUTION_PRESET = {"length": 256, "stop": ["\n\nQuestion:"]}  # the model may work out its answer too
LISTS_CHOICES = re.compile(r"(?s)(?<![A-Za-z])A[.):\uff09\u3001].*(?<![A-Za-z])B[.):\uff09\u3001]")
METADATA = re.compile(
    r"(?i)(\b|_)(id|index|source|subject|topic|category|type|difficulty|level|split|explanation|notes?|context|prompt)\Z"
)
TEXT_MATCHING = "matching 2"  # the number rises when matching.py gives other scores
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


class _Entry(NamedTuple):
    where: str
    prompt: Any  # text, or chat messages
    choices: Choices
    answers: list[str]  # the right answers, as the file has them
    fields: dict[str, Any]  # its other columns
    row: Row


class UserTask(Task):
    kind = "own"

    def __init__(self, path: str, rows: list[Row], spec: Spec) -> None:
        """`path` is the file that the rows came from, or their name in `spec.rows`."""
        is_file = path not in spec.rows
        self.name, self.source = (Path(path).stem, path) if is_file else (path, "rows in memory")
        self.shots = spec.shots or 0
        has_lists = is_file and Path(path).suffix.lower() not in SHEET_ENDINGS
        plain_names_only = not all(map(answer_picks_a_choice, rows))
        wants_array = any(json.loads(schema).get("type") == "array" for schema in spec.values_of("json_schema"))
        entries = [_read_entry(row, has_lists, plain_names_only, wants_array) for row in rows]
        for entry in entries:
            if bool(entry.choices.texts) != bool(entries[0].choices.texts):
                raise ValueError(f"{entry.where}: either every row has choices, or none has")
            if self.shots and not isinstance(entry.prompt, str):
                raise ValueError(f"{entry.where}: shots do not apply to messages: write the examples into them")
        targets: list[Any] = [entry.answers for entry in entries]
        self.remark = "; it has no choices, so the model generates its answers"
        if entries[0].choices.texts:
            notation, targets = resolve_answers(entries)
            self.remark = f"; each answer is a choice's {notation}"
        self.unused = table.unused_columns([Row("", each.fields) for each in entries], [e.prompt for e in entries])
        _check_no_choices_missed(entries)

        examples = ""
        for entry, target in zip(entries[: self.shots], targets, strict=False):
            shown = entry.choices.texts[target] if entry.choices.texts else target[0]
            examples += f"{entry.prompt}{_with_leading_space(entry.prompt, shown, chat=False)}\n\n"
        # A row that repeats an example is not scored, since its prompt would hold its answer.
        asked = {_question_of(entry) for entry in entries[: self.shots]}
        scored = [i for i in range(self.shots, len(entries)) if _question_of(entries[i]) not in asked]
        if not scored:
            raise ValueError(f"{path} has nothing to score: its first {self.shots} rows are the examples")
        if repeats := len(entries) - self.shots - len(scored):
            self.remark += f"; {repeats} rows repeat an example, and are left out"
        has_solutions = any(is_worked_solution(answer) for entry in entries for answer in entry.answers)
        settings = (SOLUTION_PRESET if has_solutions else PRESET) | {"seed": spec.seed}
        self.sizes, self.items, self.entries = {None: len(scored)}, [], entries
        for i in sorted(scored[index] for index in spec.indices_within_limit(len(scored))):
            entry = entries[i]
            question = entry.prompt if isinstance(entry.prompt, str) else json.dumps(entry.prompt)
            requests = _build_requests(entry, examples, spec, settings)
            self.items.append(Item(str(i + 1), requests, targets[i], question, fields=entry.fields))

    def grade(self, answers: Answers) -> list[list[Score]]:
        return [
            grade_text(item, each[0]) if "text" in each[0] else _grade_choice(item, each)
            for item, each in zip(self.items, answers, strict=True)
        ]

    def metric(self, name: str) -> Metric:
        return Metric(grader=TEXT_MATCHING if self.is_generation else "")

    def check_item(self, item: Item) -> None:
        if not self.is_generation:
            return
        entry, settings = self.entries[int(item.id) - 1], item.requests[0].settings
        answer = min(map(final_answer, entry.answers), key=len)
        if len(answer.split()) > settings["length"]:
            cause = f"has more words than the {settings['length']} tokens that the model writes: raise --length"
        elif stops := [stop for stop in settings.get("stop", ()) if stop in answer]:
            cause = f"holds the stop string {stops[0]!r}: give another --stop"
        else:
            return
        raise ValueError(f"{entry.where}: the answer {cause}, or end a worked solution with `#### ` and its result")


def _read_entry(row: Row, has_lists: bool, plain_names_only: bool, wants_array: bool) -> _Entry:
    """`has_lists` says whether the file's format can hold lists. If not, a list is written as text."""
    prompt_column, prompt = _read_prompt(row)
    choices = choices_of(row, plain_names_only)
    answer = row.fields["answer"]
    if str(answer).startswith('["'):
        answer = parse_list_or_object(row, "answer")
    elif _is_list_of_texts(answer) and not (has_lists and choices.texts):
        if has_lists:
            raise ValueError(f"{row.where}: the answer {answer!r:.80} may be one text or several: write a JSON list")
        answer = parse_cell(answer)
    if isinstance(answer, dict) or (isinstance(answer, list) and (wants_array or dict in map(type, answer))):
        answer = json.dumps(answer, ensure_ascii=False)  # one JSON value, not several right answers
    answers = answer if isinstance(answer, list) and answer and not choices.texts else [answer]
    others = without(row.fields, {prompt_column, "answer", *choices.columns})
    return _Entry(row.where, prompt, choices, [text_of(row, "answer", each) for each in answers], others, row)


def _is_list_of_texts(answer: Any) -> bool:
    """Whether the answer is written as a list that holds text. "[1, 2]" is more likely one answer than two."""
    listed = parse_cell(answer) if isinstance(answer, str) and answer.startswith("[") else None
    return isinstance(listed, list) and str in map(type, listed)


def _read_prompt(row: Row) -> tuple[str, Any]:
    """The name of the row's prompt column, and the prompt for the model."""
    names = {re.sub(r"[\s_]", "", name.lower()): name for name in row.fields}
    kinds = [kind for kind in ("prompt", "question", "messages") if kind in names]
    filled = [kind for kind in kinds if not is_blank(row.fields[names[kind]])] or kinds[:1]
    if not filled or filled[:2] == ["prompt", "question"]:
        raise ValueError(f"{row.where}: a row needs either a prompt or a question, or else messages")
    kind, name = filled[0], names[filled[0]]
    if kind == "question":
        return name, table.question_prompt(row, text_of(row, kind, row.fields[name]))
    if not table.is_conversation(prompt := table.prompt_of(Row(row.where, {kind: row.fields[name]}))):
        return name, text_of(row, kind, prompt)
    if table.is_empty_prompt(prompt):
        raise ValueError(f"{row.where}: the messages are empty")
    return name, prompt


def _question_of(entry: _Entry) -> str:
    return " ".join(f"{entry.prompt} {sorted(entry.choices.texts)}".casefold().split())


def _check_no_choices_missed(entries: list[_Entry]) -> None:
    """Raise if columns that the model is not shown hold choices."""
    unused = {name: value for entry in entries for name, value in entry.fields.items() if not is_blank(value)}
    answers, suspects = [entry.answers[0].strip() for entry in entries], []
    if entries[0].choices.texts:
        suspects = [name for name in unused if re.fullmatch(r"(choice|option)s?([a-z]|\d+)|[a-h]", bare_name(name))]
    elif not any(listed_labels(str(entry.prompt)) or LISTS_CHOICES.search(str(entry.prompt)) for entry in entries):
        unknown = [name for name in unused if not METADATA.search(name)]
        if all(re.fullmatch("[a-hA-H]", answer) for answer in answers) and len(unknown) > 1:
            suspects = unknown
        elif all(re.fullmatch("[a-hA-H0-9]", answer) for answer in answers):
            suspects = [name for name, value in unused.items() if looks_like_choices(name, value)]
    if suspects:
        raise ValueError(
            f"{entries[0].where} and later rows: {', '.join(suspects)} may hold choices, which the model cannot see. "
            "Name them `choices`, or A, B, ... without a gap. If they are no choices, remove them"
        )


def _with_leading_space(prompt: str, answer: str, chat: bool) -> str:
    return answer if chat or prompt[-1].isspace() or answer[0].isspace() else f" {answer}"


def _build_requests(entry: _Entry, examples: str, spec: Spec, settings: dict[str, Any]) -> list[Request]:
    if isinstance(entry.prompt, str):
        text = examples + entry.prompt
        prompt, opens_turn = spec.framed(text), bool(spec.chat)
    else:
        prompt, text = entry.prompt, str(entry.prompt[-1].get("content") or "")
        opens_turn = prompt[-1]["role"] != "assistant" or not text
    if not entry.choices.texts:
        return [Request("generation", prompt, settings, row=readable_fields(entry.row))]
    answers = [_with_leading_space(text, choice, opens_turn) for choice in entry.choices.texts]
    return [Request("likelihood", prompt, spec.scoring(), answer, row=readable_fields(entry.row)) for answer in answers]


def _grade_choice(item: Item, answers: list[dict[str, Any]]) -> list[Score]:
    values = [answer["value"] for answer in answers]
    per_char = [value / len(str(request.answer).strip()) for value, request in zip(values, item.requests, strict=True)]
    ranked = {"acc": values, "acc_norm": per_char}
    # Compare texts and not indices, because a row may list the right choice twice.
    texts = [request.answer for request in item.requests]
    return [Score(metric, int(texts[each.index(max(each))] == texts[item.target])) for metric, each in ranked.items()]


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


def resolve_answers(entries: list[_Entry]) -> tuple[str, list[int]]:
    """The notation that the answers use, such as "letter", and the index of each row's right choice."""
    parsers = (_parse_exactly, partial(_parse_exactly, normalize=_normalize), _parse_from_one)
    # A looser parser is tried only if the stricter ones fail, so that it cannot make a clear file ambiguous.
    for parse in parsers:
        found = [parse(entry) for entry in entries]
        if notations := set.intersection(*map(set, found)):
            break
    else:
        mismatch = max((_first_mismatch(entries, parse) for parse in parsers), key=entries.index)
        raise ValueError(
            f"{mismatch.where}: the answer {mismatch.answers[0]!r:.80} must be a choice's text, letter or number, "
            "and all rows must use the same of these"
        )
    if "label" in notations:  # with columns option1 to option4, the answer 1 means option1
        notations -= {"letter", "index from 0"}
    for entry, matches in zip(entries, found, strict=True):
        if len({matches[kind] for kind in notations}) > 1:
            kinds = " or its ".join(sorted(notations))
            raise ValueError(f"{entry.where}: the answer {entry.answers[0]!r} could be a choice's {kinds}")
    kind = min(notations)
    targets = [matches[kind] for matches in found]
    if notations == {"index from 0"} and 0 not in targets:
        raise ValueError(
            f"{entries[0].where} and later rows: no answer is 0, so the choices may be numbered from 0 or from 1. "
            "Write the answers as letters"
        )
    return kind, targets


def _parse_exactly(entry: _Entry, normalize: Callable[[str], str] = str.strip) -> dict[str, int]:
    """For each notation in which the answer names a choice, the index of that choice."""
    answer, count = normalize(entry.answers[0]), len(entry.choices.texts)
    matches = {
        "text": (answer, [normalize(text) for text in entry.choices.texts]),
        "label": (answer.lower(), [label.lower() for label in entry.choices.labels]),
        "letter": (answer.lower(), list(ascii_lowercase[:count])),
        "index from 0": (answer, [str(i) for i in range(count)]),
        "column": (answer, [normalize(column) for column in entry.choices.columns[:count]]),
    }
    if len(entry.choices.columns) == 1:
        del matches["column"]
    return {kind: names.index(name) for kind, (name, names) in matches.items() if name in names}


def _normalize(text: str) -> str:
    """Turn "2.0" into "2", and "(B)" or "b." into "b"."""
    text = without_point_zero(text.strip().casefold())
    return text.removeprefix("(").rstrip(").") if len(text) <= 3 else text


def _parse_from_one(entry: _Entry) -> dict[str, int]:
    numbers = [str(i + 1) for i in range(len(entry.choices.texts))]
    answer = _normalize(entry.answers[0])
    if answer not in numbers or "0" in entry.choices.labels:
        return {}
    return {"number from 1": numbers.index(answer)}


def _first_mismatch(entries: list[_Entry], parse: Callable[[_Entry], dict[str, int]]) -> _Entry:
    """The first row whose answer shares no notation with the rows before it."""
    notations = set(parse(entries[0]))
    for entry in entries:
        notations &= parse(entry).keys()
        if not notations:
            break
    return entry
