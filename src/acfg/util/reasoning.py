"""Finds the reasoning that some models write before their answer, between `<think>` and `</think>`."""

import re
from collections.abc import Callable, Sequence

OPENING, CLOSING = "<think>", "</think>"
PROMPT_END = 16  # tokens that are enough to spell an opening tag and the white space after it
LEADING_GAP = re.compile(r"\A(\s*\n|[ \t]*)")  # not the first line's indentation, which code needs
LATER_REASONING = re.compile(rf"(?s){OPENING}.*?{CLOSING}")  # a lone opening tag within a text is only text


def reasoning_span(text: str) -> range:
    """From the opening tag to the first character of the answer. Empty if the text does not begin with reasoning."""
    start = len(text) - len(text.lstrip())
    if not text.startswith(OPENING, start):
        return range(0)
    return range(start, len(text) - len(text.partition(CLOSING)[2].lstrip()))


def may_open_reasoning(text: str) -> bool:
    """Whether the text is the first part of an opening tag."""
    start = text.lstrip()
    return 0 < len(start) < len(OPENING) and OPENING.startswith(start)


def without_reasoning(text: str, is_open: bool = False) -> str:
    """Empty if the reasoning never ends. `is_open` says that the prompt ended with the opening tag."""
    before, closing, after = text.partition(CLOSING)
    if is_open or (closing and OPENING not in before):
        text = LEADING_GAP.sub("", after)
    while reasoning_span(text):
        text = LEADING_GAP.sub("", text.partition(CLOSING)[2])
    return LATER_REASONING.sub("", text)


def opens_reasoning(prompt: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
    """Whether it ends with the opening tag, as some chat templates do."""
    return decode(prompt[-PROMPT_END:]).rstrip().endswith(OPENING)


def split_reasoning(text: str, is_open: bool, is_final: bool) -> tuple[str, str]:
    """The reasoning that a reply begins with, and the rest. As the text grows, each of the two only grows."""
    if not is_open:
        if not is_final and OPENING.startswith(text.lstrip()):
            return "", ""
        if not reasoning_span(text):
            return "", text
        text = text.partition(OPENING)[2]
    reasoning, closing, rest = text.partition(CLOSING)
    if not closing and not is_final:
        unfinished = max(size for size in range(len(CLOSING)) if reasoning.endswith(CLOSING[:size]))
        reasoning = reasoning[: len(reasoning) - unfinished]
    return reasoning.strip(), rest.lstrip()


def find_stops(text: str, stops: Sequence[str]) -> list[int]:
    """Where each stop string first occurs outside the reasoning. One that names a tag counts inside it too."""
    span, found = reasoning_span(text), []
    for stop in stops:
        at = text.find(stop)
        if at in span and "think>" not in stop and "</think" not in stop:
            at = text.find(stop, span.stop)
        if at >= 0:
            found.append(at)
    return found
