"""Finds the reasoning that some models write before their answer, between `<think>` and `</think>`."""

import re
from collections.abc import Callable, Sequence

OPENING, CLOSING = "<think>", "</think>"
CHANNEL, CHANNEL_END = "<|channel>", "<channel|>"  # Gemma's tags. The channel's name, "thought", follows the first
TAGS = OPENING, CLOSING, CHANNEL, CHANNEL_END
PROMPT_END_TOKENS = 16  # enough tokens to hold an opening tag and the white space after it
LEADING_GAP = re.compile(r"\A(\s*\n|[ \t]*)")  # keeps the first line's indentation, which code needs
LATER_REASONING = re.compile(rf"(?s){OPENING}.*?{CLOSING}")  # an unclosed tag within a text is ordinary text


def with_think_tags(text: str) -> str:
    return re.sub(rf"{re.escape(CHANNEL)}\w{{0,7}}", OPENING, text).replace(CHANNEL_END, CLOSING)


def reasoning_span(text: str, is_open: bool = False) -> range:
    """The range from the opening tag to the start of the answer. Empty if the text does not begin with reasoning."""
    start = 0 if is_open else len(text) - len(text.lstrip())
    if not is_open and not text.startswith(OPENING, start):
        return range(0)
    return range(start, len(text) - len(text.partition(CLOSING)[2].lstrip()))


def may_open_reasoning(text: str) -> bool:
    """Whether the text is the first part of an opening tag."""
    start = text.lstrip()
    return 0 < len(start) < len(OPENING) and OPENING.startswith(start)


def without_reasoning(text: str, is_open: bool = False) -> str:
    """Remove the reasoning. If it never ends, the result is empty. `is_open` means that the prompt opened it."""
    before, closing, after = text.partition(CLOSING)
    if is_open or (closing and OPENING not in before):
        text = LEADING_GAP.sub("", after)
    while reasoning_span(text):
        text = LEADING_GAP.sub("", text.partition(CLOSING)[2])
    return LATER_REASONING.sub("", text)


def opens_reasoning(prompt: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
    """Whether the prompt ends with the opening tag, as it does with some chat templates."""
    return decode(prompt[-PROMPT_END_TOKENS:]).rstrip().endswith(OPENING)


def split_reasoning(text: str, is_open: bool, is_final: bool) -> tuple[str, str]:
    """Split a reply into its leading reasoning and the rest. While a reply streams, both parts only ever grow."""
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


def find_stops(text: str, stops: Sequence[str], is_open: bool = False) -> list[int]:
    """The first position of each stop string outside the reasoning. A stop string with a think tag counts anywhere."""
    span, found = reasoning_span(text, is_open), []
    for stop in stops:
        at = text.find(stop)
        if at in span and "think>" not in stop and "</think" not in stop:
            at = text.find(stop, span.stop)
        if at >= 0:
            found.append(at)
    return found
