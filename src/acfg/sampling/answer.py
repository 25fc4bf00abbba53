"""Where an answer ends, and which part of it is final before then."""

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
    text: str
    ids: list[int]
    finish_reason: str | None


def settle(ids: list[int], tokenizer: Tokenizer, settings: Settings) -> Settled:
    """The part of an answer, masks and all, that no later step can change."""
    ends = _ends(tokenizer, settings)
    length = next((i for i, token in enumerate(ids) if token in ends or token == tokenizer.mask_id), len(ids))
    reason: str | None = "length"
    if length < len(ids):
        reason = "stop" if ids[length] in ends else None
    plain, _ = _cut(ids[:length], tokenizer.decode, settings.stop, end_texts(tokenizer, settings), reason)
    stops = _special_stops(tokenizer, settings)
    if not stops:
        return plain

    # An answer's text leaves special tokens out, so these stop strings are looked for in one that spells them.
    spell = partial(tokenizer.decode, skip_special=False)
    with_end = ids[: length + 1] if reason == "stop" else ids[:length]
    spelled, found = _cut(with_end, spell, (), stops, reason)
    if reason and not found:
        return plain
    kept = ids_within(spelled.text, ids[:length], spell)
    text = tokenizer.decode(kept) + spelled.text[len(spell(kept)) :]  # the cut may fall inside a token
    text = commonprefix([text, tokenizer.decode(ids[:length])])  # noqa: RUF071 (not paths)
    if len(plain.text) < len(text):
        return plain  # a plain stop string begins earlier, or yet may
    if found:
        return Settled(text, kept, "stop")
    return plain if text == plain.text else Settled(text, ids[:length], None)


def ends_at_special_tokens(tokenizer: Tokenizer, settings: Settings) -> bool:
    """Whether a special token other than an end token can end the answer: in a stop string, or by opening a turn."""
    return bool(_special_stops(tokenizer, settings) or _ends(tokenizer, settings) - tokenizer.end_ids)


def _ends(tokenizer: Tokenizer, settings: Settings) -> frozenset[int]:
    if not settings.stop_at_eos or settings.infill:
        return frozenset()
    if settings.chat is False:
        return tokenizer.end_ids
    return tokenizer.end_ids | tokenizer.turn_ids


def end_texts(tokenizer: Tokenizer, settings: Settings) -> Sequence[str]:
    """As `_ends`, but written in ordinary tokens."""
    if not settings.stop_at_eos or settings.infill:
        return ()
    return tokenizer.end_texts if settings.chat is False else tokenizer.end_texts + tokenizer.turn_texts


def _special_stops(tokenizer: Tokenizer, settings: Settings) -> list[str]:
    """The stop strings that hold a special token, but for those whose first token ends the answer anyway."""
    stops = [stop for stop in settings.stop if tokenizer.spells_special(stop)]
    if not stops:
        return []
    ends = [tokenizer.decode([i], skip_special=False) for i in _ends(tokenizer, settings) if 0 <= i < len(tokenizer)]
    return [stop for stop in stops if not any(end and stop.startswith(end) for end in ends)]


def _cut(
    ids: list[int], decode: Decode, stops: Sequence[str], ends: Sequence[str], reason: str | None
) -> tuple[Settled, bool]:
    """What comes before the first of `stops` and `ends`, and whether there is one. Only `ends` count within reasoning.

    With no `reason`, more ids are to come.
    """
    text = decode(ids)
    if reason is None:
        text = text.rstrip("\ufffd")  # the next token may complete this character
    pending = len(text) if reason else _unfinished_stop(text, [*stops, *ends])
    cut = min([*find_stops(text, stops), *(at for end in ends if (at := text.find(end)) >= 0)], default=None)
    if cut is not None and not reason and may_open_reasoning(text) and text[: cut + 1].strip():
        pending, cut = min(pending, cut), None  # the stop string may turn out to be inside the opening tag
    if cut is None or cut > pending:
        return Settled(text[:pending], ids, reason), False
    return Settled(text[:cut], ids_within(text[:cut], ids, decode), "stop"), True


def ids_within(text: str, ids: list[int], decode: Decode) -> list[int]:
    """Those that end within `text`, which is the start of their own."""
    kept = bisect_left(range(1, len(ids) + 1), True, key=lambda n: len(decode(ids[:n])) > len(text))
    while kept and not text.startswith(decode(ids[:kept])):
        kept -= 1  # the text ends inside this token's character
    return ids[:kept]


def _unfinished_stop(text: str, stops: Sequence[str]) -> int:
    """Where a tail of `text` begins that more text could turn into a stop string."""
    tails = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return len(text) - max(tails, default=0)
