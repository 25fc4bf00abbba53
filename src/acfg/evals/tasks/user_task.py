"""A user's own benchmark: a file of questions with choices, or of prompts with answers."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from acfg.evals.tasks.answer_keys import Key, resolve_answers
from acfg.evals.tasks.choices import Choices, answer_picks_a_choice, choices_of, looks_like_choices, text_of
from acfg.evals.tasks.matching import grade_text
from acfg.evals.tasks.options import Options
from acfg.evals.tasks.task import Item, Request, Score, Task
from acfg.util.cells import is_blank, is_conversation, is_empty_prompt, parse_cell, parse_list_or_object, prompt_of
from acfg.util.logs import log
from acfg.util.reading import SHEET_ENDINGS
from acfg.util.rows import Row

PRESET = {"length": 64, "stop": ["\n\n"]}


class _Entry(NamedTuple):
    where: str
    prompt: Any  # text, or chat messages
    choices: Choices
    answers: list[str]  # the right answers, as the file has them
    fields: dict[str, Any]


class UserTask(Task):
    kind = "own"

    def __init__(self, path: str, rows: list[Row], options: Options) -> None:
        """`path` is the file that the rows came from, or their name in `options.rows`."""
        is_file = path not in options.rows
        self.name, self.source = (Path(path).stem, path) if is_file else (path, "rows in memory")
        self.shots = options.shots or 0
        has_lists = is_file and Path(path).suffix.lower() not in SHEET_ENDINGS
        plain_names_only = not all(map(answer_picks_a_choice, rows))
        entries = [_read_entry(row, has_lists, plain_names_only) for row in rows]
        for entry in entries:
            if bool(entry.choices.texts) != bool(entries[0].choices.texts):
                raise ValueError(f"{entry.where}: either every row has choices, or none has")
            if self.shots and not isinstance(entry.prompt, str):
                raise ValueError(f"{entry.where}: shots do not apply to messages: write the examples into them")
        if len(entries) <= self.shots:
            raise ValueError(f"{path} has nothing to score: its first {self.shots} rows are the examples")
        targets: list[Any] = [entry.answers for entry in entries]
        self.remark = "; it has no choices, so the model generates its answers"
        if entries[0].choices.texts:
            notation, targets = resolve_answers([Key(e.where, e.answers[0], e.choices) for e in entries])
            self.remark = f"; each answer is a choice's {notation}"
        self.unused = list(dict.fromkeys(name for entry in entries for name in entry.fields))
        if self.unused:
            self.remark += f"; not shown to the model: {', '.join(self.unused)}"
        questions = [(entry.prompt, entry.choices.texts) for entry in entries]
        if leaked := sum(each in questions[: self.shots] for each in questions[self.shots :]):
            log.warning(f"{path}: {leaked} rows repeat one of the examples, so their prompts hold their answers")
        _warn_of_likely_mistakes(path, entries)

        examples = ""
        for entry, target in zip(entries[: self.shots], targets, strict=False):
            shown = entry.choices.texts[target] if entry.choices.texts else target[0]
            examples += f"{entry.prompt}{_with_leading_space(entry.prompt, shown, chat=False)}\n\n"
        self.sizes = {None: len(entries) - self.shots}
        self.items = [
            Item(
                str(i + 1),
                _build_requests(entries[i], examples, options),
                targets[i],
                entries[i].prompt if isinstance(entries[i].prompt, str) else json.dumps(entries[i].prompt),
                fields=entries[i].fields,
            )
            for i in sorted(self.shots + index for index in options.indices_within_limit(self.sizes[None]))
        ]

    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        return [
            grade_text(item, each[0]) if "text" in each[0] else _grade_choice(item, each)
            for item, each in zip(self.items, answers, strict=True)
        ]


def _read_entry(row: Row, has_lists: bool, plain_names_only: bool) -> _Entry:
    """`has_lists` says whether the file's format can hold lists. If so, text that looks like a list stays text."""
    prompt_column, prompt = _read_prompt(row)
    choices = choices_of(row, plain_names_only)
    answer = row.fields["answer"]
    if str(answer).startswith('["'):
        answer = parse_list_or_object(row, "answer")
    elif not has_lists and _is_list_of_texts(answer):
        answer = parse_cell(answer)
    answers = answer if isinstance(answer, list) and answer and not choices.texts else [answer]
    used = {prompt_column, "answer", *choices.columns}
    return _Entry(
        row.where,
        prompt,
        choices,
        [text_of(row, "answer", each) for each in answers],
        {name: value for name, value in row.fields.items() if name not in used},
    )


def _is_list_of_texts(answer: Any) -> bool:
    """Whether the answer is written as a list that holds text. "[1, 2]" is more likely one answer than two."""
    return str(answer).startswith("[") and isinstance(listed := parse_cell(answer), list) and str in map(type, listed)


def _read_prompt(row: Row) -> tuple[str, Any]:
    """The name of the row's prompt column, and the prompt for the model."""
    names = {re.sub(r"[\s_]", "", name.lower()): name for name in row.fields}
    kinds = [kind for kind in ("prompt", "question", "messages") if kind in names]
    filled = [kind for kind in kinds if not is_blank(row.fields[names[kind]])] or kinds[:1]
    if not filled or filled[:2] == ["prompt", "question"]:
        raise ValueError(f"{row.where}: a row needs either a prompt or a question, or else messages")
    kind, name = filled[0], names[filled[0]]
    value = row.fields[name]
    if kind == "question":
        return name, f"Question: {text_of(row, kind, value)}\nAnswer:"
    prompt = prompt_of(Row(row.where, {kind: value}))
    if not is_conversation(prompt):
        return name, text_of(row, kind, prompt)
    if is_empty_prompt(prompt):
        raise ValueError(f"{row.where}: the messages are empty")
    return name, prompt


def _warn_of_likely_mistakes(source: str, entries: list[_Entry]) -> None:
    unused = {name: value for entry in entries for name, value in entry.fields.items() if not is_blank(value)}
    targets = [entry.answers[0] for entry in entries if not entry.choices.texts]
    are_labels = bool(targets) and all(len(answer.strip()) == 1 and answer.strip().isalpha() for answer in targets)
    if suspects := [name for name, value in unused.items() if are_labels or looks_like_choices(name, value)]:
        log.warning(
            f"{source}: {', '.join(suspects)} may hold choices, which the model is not given. "
            "Choices are read from `choices`, or from columns A, B, ... without a gap"
        )
    if list_text := next(filter(_is_list_of_texts, targets), None):
        log.warning(f"{source}: the answer {list_text!r:.80} is read as one text. For several, write a JSON list")


def _with_leading_space(prompt: str, answer: str, chat: bool) -> str:
    return answer if chat or prompt[-1].isspace() or answer[0].isspace() else f" {answer}"


def _build_requests(entry: _Entry, examples: str, options: Options) -> list[Request]:
    if isinstance(entry.prompt, str):
        text = examples + entry.prompt
        prompt = [{"role": "user", "content": text}] if options.chat else text
        opens_turn = bool(options.chat)
    else:
        prompt, text = entry.prompt, str(entry.prompt[-1].get("content") or "")
        opens_turn = prompt[-1]["role"] != "assistant" or not text
    if not entry.choices.texts:
        return [Request("generation", prompt, options.sampling(PRESET))]
    answers = [_with_leading_space(text, choice, opens_turn) for choice in entry.choices.texts]
    return [Request("likelihood", prompt, options.scoring(), answer) for answer in answers]


def _grade_choice(item: Item, answers: list[dict[str, Any]]) -> list[Score]:
    values = [answer["value"] for answer in answers]
    per_char = [value / len(str(request.answer).strip()) for value, request in zip(values, item.requests, strict=True)]
    ranked = {"acc": values, "acc_norm": per_char}
    # Compare texts and not indices, because a row may list the right choice twice.
    texts = [request.answer for request in item.requests]
    return [Score(metric, int(texts[each.index(max(each))] == texts[item.target])) for metric, each in ranked.items()]
