"""Finds the reasoning that some models write before their answer, between `<think>` and `</think>`."""

import re
from collections.abc import Sequence

OPENING, CLOSING = "<think>", "</think>"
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
