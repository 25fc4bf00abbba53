"""Finds where an answer ends, and which part of an unfinished answer is already final."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from os.path import commonprefix
from typing import NamedTuple

from acfg.models.tokenizer import Tokenizer
from acfg.settings import Settings
from acfg.util.reasoning import find_stops, may_open_reasoning

Decode = Callable[[Sequence[int]], str]


class Settled(NamedTuple):
    """The part of an answer that is final."""

    text: str
    ids: list[int]
    finish_reason: str | None  # None while the answer is unfinished


def settle(ids: list[int], tokenizer: Tokenizer, settings: Settings, in_reasoning: bool = False) -> Settled:
    """The part of an answer that no later step can change. `ids` may still hold masks.

    `in_reasoning` says that the prompt ends with `<think>`, so that the answer starts inside reasoning.
    """
    ends = _end_ids(tokenizer, settings)
    length = next((i for i, token in enumerate(ids) if token in ends or token == tokenizer.mask_id), len(ids))
    reason: str | None = "length"
    if length < len(ids):
        reason = "stop" if ids[length] in ends else None
    if settings.constraint:  # no stop string may cut a match
        return _cut_at_stop(ids[:length], tokenizer.decode, (), (), reason, False)[0]
    markers = end_texts(tokenizer, settings)
    plain, _ = _cut_at_stop(ids[:length], tokenizer.decode, settings.stop, markers, reason, in_reasoning)
    stops = _special_stops(tokenizer, settings)
    if not stops:
        return plain

    # An answer's text leaves special tokens out, so search for these stop strings in a text that keeps them.
    decode_special = partial(tokenizer.decode, skip_special=False)
    with_end = ids[: length + 1] if reason == "stop" else ids[:length]
    with_special, found = _cut_at_stop(with_end, decode_special, (), stops, reason, in_reasoning)
    if reason and not found:
        return plain
    kept = ids_within(with_special.text, ids[:length], decode_special)
    text = tokenizer.decode(kept) + with_special.text[len(decode_special(kept)) :]  # the cut may fall inside a token
    text = commonprefix([text, tokenizer.decode(ids[:length])])  # noqa: RUF071 (not paths)
    if len(plain.text) < len(text):
        return plain  # a plain stop string begins earlier, or later tokens may complete one
    if found:
        return Settled(text, kept, "stop")
    return plain if text == plain.text else Settled(text, ids[:length], None)


def ends_at_special_tokens(tokenizer: Tokenizer, settings: Settings) -> bool:
    """Whether a special token other than an end token can end the answer: in a stop string, or by opening a turn."""
    return bool(_special_stops(tokenizer, settings) or _end_ids(tokenizer, settings) - tokenizer.end_ids)


def _end_ids(tokenizer: Tokenizer, settings: Settings) -> frozenset[int]:
    if not settings.stop_at_eos or settings.infill:
        return frozenset()
    if settings.chat is False:
        return tokenizer.end_ids
    return tokenizer.end_ids | tokenizer.turn_ids


def end_texts(tokenizer: Tokenizer, settings: Settings) -> Sequence[str]:
    """The end markers that a model may write in ordinary tokens, instead of as one of `_end_ids`."""
    if not settings.stop_at_eos or settings.infill:
        return ()
    return tokenizer.end_texts if settings.chat is False else tokenizer.end_texts + tokenizer.turn_texts


def _special_stops(tokenizer: Tokenizer, settings: Settings) -> list[str]:
    """The stop strings that contain a special token, except those whose first token ends the answer anyway."""
    stops = [stop for stop in settings.stop if tokenizer.contains_special_token(stop)]
    if not stops:
        return []
    ends = [tokenizer.decode([i], skip_special=False) for i in _end_ids(tokenizer, settings) if 0 <= i < len(tokenizer)]
    return [stop for stop in stops if not any(end and stop.startswith(end) for end in ends)]


def _cut_at_stop(
    ids: list[int], decode: Decode, stops: Sequence[str], ends: Sequence[str], reason: str | None, in_reasoning: bool
) -> tuple[Settled, bool]:
    """Cut the text before the first of `stops` and `ends`, and return whether one was found.

    Inside reasoning, only `ends` count. A `reason` of None means that more ids will follow.
    """
    text = decode(ids)
    if reason is None:
        text = text.rstrip("\ufffd")  # the next token may complete this character
    pending = len(text) if reason else _partial_stop_start(text, [*stops, *ends])
    found = find_stops(text, stops, in_reasoning) + [text.find(end) for end in ends if end in text]
    cut = min(found, default=None)
    if cut is not None and not reason and may_open_reasoning(text) and text[: cut + 1].strip():
        pending, cut = min(pending, cut), None  # the stop string may turn out to be inside the opening tag
    if cut is None or cut > pending:
        return Settled(text[:pending], ids, reason), False
    return Settled(text[:cut], ids_within(text[:cut], ids, decode), "stop"), True


def ids_within(text: str, ids: list[int], decode: Decode) -> list[int]:
    """The longest prefix of `ids` whose text fits within `text`, which must be a prefix of the decoded `ids`."""
    kept = bisect_left(range(1, len(ids) + 1), True, key=lambda n: len(decode(ids[:n])) > len(text))
    while kept and not text.startswith(decode(ids[:kept])):
        kept -= 1  # the text ends inside this token's character
    return ids[:kept]


def _partial_stop_start(text: str, stops: Sequence[str]) -> int:
    """The index at which an incomplete stop string begins at the end of `text`, or `len(text)` if there is none."""
    tails = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return len(text) - max(tails, default=0)
