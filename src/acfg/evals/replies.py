"""Decides which part of a reply is graded, for every task and for `acfg.harness`.

Reasoning is never part of the answer. A task's stop strings were chosen for base models, so a chat model generates its
whole reply. The stop strings are applied here afterwards, which shows what they cut off.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from textwrap import dedent
from typing import Any
from warnings import catch_warnings

from acfg.evals.tasks.task import Request, Score, Task
from acfg.util.reasoning import LEADING_GAP, without_reasoning

Answer = dict[str, Any]
MARKUP = " \t\n*_#"
CODE_STOPS = {"\ndef", "[DONE]"}  # HumanEval's and MBPP's, which expect the rest of a program and nothing else
FENCE = re.compile(r"```(?:[\w+]* *\n)?")
INDENTED = re.compile(r"\n*(?:[ \t]+.*\n*)+")
CODE_START = re.compile(r"(?m)^(?:(?:import|from|def|class) |@\w|\w+ *= )")
DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
# A greeting, then one sentence that announces the answer. Either may be absent.
INTRODUCTION = re.compile(
    r"(?i)((sure|certainly|okay|of course)\b[.,!]* *)?"
    r"(let(?: me|'s) (think|see)( step by step)?[.!]*|((?![.!?]\s).)*(:|\b(is|are)))?"
)
# Matches text that has not reached its answer. It is looser than INTRODUCTION, because it only flags an answer.
NO_ANSWER_YET = re.compile(r"(?i)\A\Z|([:=]|\b(is|are))\Z|\A(sure|certainly|okay|of course|let me|let's|to solve)\b")


def read_answer(request: Request, stored: Answer) -> Answer:
    """The stored answer with the `text` to grade. If a stop string cut something off, `uncut` still holds it."""
    if "text" not in stored or request.settings.keys() & {"json_schema", "regex"}:  # a match is graded whole
        return stored
    reply = without_reasoning(stored["text"], stored.get("starts_in_reasoning", False))
    stops = request.settings.get("stop", ())
    is_code = CODE_STOPS.intersection(stops) and request.whole_reply and request.prompt[-1]["role"] != "assistant"
    if is_code and (code := _program_in(reply)):
        return stored | {"text": f"\n{code}"}
    start, end = _answer_span(reply, stops, request.whole_reply)
    answer = stored | {"text": LEADING_GAP.sub("", reply[start:end]) if start else reply[:end]}
    if end < len(reply):
        answer |= {"finish_reason": "stop", "stop_string": True}
    if request.whole_reply and answer["text"].strip() != reply.strip():
        answer["uncut"] = reply
    return answer


def _program_in(reply: str) -> str:
    """The code of a chat reply, in or outside fences, without its prose and its examples of use.

    It can follow HumanEval's prompt: it may begin with that function's body, or define the function again.
    """
    program = ""
    for part in FENCE.split(reply.partition("[DONE]")[0]):
        indented = INDENTED.match(part)
        statements = _statements(dedent(indented[0])) if indented and not program else []
        if indented and statements and not isinstance(statements[-1], DEFINITIONS):
            program, part = indented[0].rstrip() + "\n", part[indented.end() :]
        start = CODE_START.search(part := dedent(part))
        statements = _statements(part[start.start() :]) if start else []
        while statements and not _is_definition(statements[-1]):
            statements.pop()
        kept = (each for each in statements if getattr(each, "module", None) != "__future__")  # it must come first
        program += "".join(f"\n{ast.unparse(each)}\n" for each in kept)
    return program


def _is_definition(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Assign) and ast.Call not in map(type, ast.walk(statement))
    return is_constant or isinstance(statement, DEFINITIONS)


def _statements(code: str) -> list[ast.stmt]:
    """The statements before the first one that is not Python."""
    starts = [match.start() for match in re.finditer(r"(?m)^\S", code)]
    for end in (len(code), *reversed(starts)):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), catch_warnings(action="ignore"):
            return ast.parse(code[:end]).body
    return []


def _answer_span(reply: str, stops: Sequence[str], skips_introduction: bool) -> tuple[int, int]:
    start = 0
    for stop in re.finditer("|".join(map(re.escape, stops)), reply) if stops else ():
        before = reply[start : stop.start()].strip(MARKUP)
        if not (skips_introduction and INTRODUCTION.fullmatch(before) and reply[stop.end() :].strip()):
            return start, stop.start()
        if stop[0].isspace() or (before and stop[0] in ".,"):  # other stop strings, such as "def", begin the answer
            start = stop.end()
    return start, len(reply)


def stopped_before_answer(answers: list[Answer]) -> bool:
    """Whether a stop string came before any answer, as in "\\n\\nParis" or "It is:\\n\\nParis"."""
    return any(each.get("stop_string") and NO_ANSWER_YET.search(each["text"].strip(MARKUP)) for each in answers)


def ended_at_stop_string(stored: Answer) -> bool:
    """Whether generation ended at a stop string, so that the rest of the reply is unknown."""
    return bool(stored.get("stop_string")) and not stored.get("whole_reply")


def grade_replies(task: Task, stored: list[list[Answer]]) -> tuple[list[list[Answer]], list[list[Score]]]:
    """Each item's answers as graded, and its scores. Scores that a stop string may have lowered are `unparsed`."""
    answers = [list(map(read_answer, item.requests, own)) for item, own in zip(task.items, stored, strict=True)]
    scores = task.grade(answers) if answers else []
    for i, (item, item_answers) in enumerate(zip(task.items, answers, strict=True)):
        lacks_rest = item.requests[0].whole_reply and any(map(ended_at_stop_string, stored[i]))
        if lacks_rest or stopped_before_answer(item_answers):
            scores[i] = [replace(score, unparsed=True) if score.is_zero else score for score in scores[i]]

    if cut := [i for i, item_answers in enumerate(answers) if any("uncut" in each for each in item_answers)]:
        uncut = [[each | {"text": each["uncut"]} if "uncut" in each else each for each in answers[i]] for i in cut]
        for i, uncut_scores in zip(cut, task.with_items(task.items[i] for i in cut).grade(uncut), strict=True):
            by_label = {other.label: other for other in uncut_scores}
            is_lost = [_may_be_better(task, by_label.get(score.label, score), score) for score in scores[i]]
            scores[i] = [replace(s, unparsed=s.unparsed or lost) for s, lost in zip(scores[i], is_lost, strict=True)]
    return answers, scores


def _may_be_better(task: Task, uncut: Score, score: Score) -> bool:
    metric = task.metric(score.metric)
    if not (isinstance(uncut.value, Real) and isinstance(score.value, Real)):
        return metric.aggregate is not None  # with a metric such as BLEU, one item has no score to compare
    gain = (float(uncut.value) - float(score.value)) * (1 if metric.higher_is_better else -1)
    return gain > 0 or (uncut.unparsed and score.is_zero)
