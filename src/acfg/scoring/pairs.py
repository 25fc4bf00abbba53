"""Turns a user's context and answer into the ids that are scored."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from acfg.errors import as_list, check_integer, is_ids
from acfg.models.model import Model
from acfg.models.tokenizer import Tokenizer
from acfg.sampling.prompts import Layout, check_size, check_suffix, checked_ids, checked_prompt, encode_suffix
from acfg.settings import ROLLING_WINDOW
from acfg.util import seeds


class Pair(NamedTuple):
    context: list[int]
    answer: list[int]
    suffix: list[int]  # visible and not scored, such as an encoder's closing separator
    salt: int = 0  # pairs with different salts get independent draws. By default it is made from the context
    chat: bool = False  # whether the context went through the chat template
    prompt: Any = None  # the context's text or messages
    row: Mapping[str, Any] = {}

    @property
    def size(self) -> int:
        return len(self.context) + len(self.answer) + len(self.suffix)

    def layout(self, model: Model) -> Layout:
        layout = Layout.after(model, self.context, len(self.answer), self.suffix, self.chat)
        return replace(layout, prompt=self.prompt, row=self.row)

    def frame(self) -> tuple[Any, ...]:
        """Everything but the answer's tokens. Only pairs for which this is equal can share a forward pass."""
        return tuple(self.context), len(self.answer), tuple(self.suffix), repr(self.row)


def encode_pair(model: Model, context: Any, answer: Any, chat: bool = False, suffix: str = "", row: Any = None) -> Pair:
    tokenizer, context, answer = model.tokenizer, checked_prompt(context, chat, "context"), as_list(answer)
    if not isinstance(answer, str) and not is_ids(answer):
        raise ValueError(f"an answer is text or a list of ids, not {answer!r:.80}")
    if not answer:
        raise ValueError("the answer is empty, so there is nothing to score")
    check_size(answer)
    ids = model.encode_text(answer) if isinstance(answer, str) else checked_ids(model, answer)
    if isinstance(context, str):
        if isinstance(answer, str):
            before, ids = _encode_jointly(model, context, answer)
        else:
            before = tokenizer.encode(context)
        pair = Pair([*tokenizer.prefix, *before], ids, tokenizer.scoring_suffix)
    elif is_ids(context):
        pair = Pair(checked_ids(model, context), ids, [])
    else:
        pair = Pair(tokenizer.encode_chat(context), ids, [], chat=True)
    check_suffix(model, suffix)
    pair = pair._replace(context=pair.context or _first_context(model))
    pair = pair._replace(suffix=encode_suffix(tokenizer, suffix) + pair.suffix)
    if not pair.answer:
        raise ValueError(f"the answer {answer!r:.80} has no tokens, so there is nothing to score")
    model.check_fits(len(pair.context) + len(pair.suffix), len(pair.answer))
    model.check_vocabulary(pair.answer)
    if isinstance(context, str):
        model.check_readable(context, pair.context)
        # The salt must not depend on the answer, but `pair.context` does if a token spans the boundary between them.
        context_ids = [*tokenizer.prefix, *_encode_context(tokenizer, context.rstrip())]
    else:
        context_ids = pair.context
    return pair._replace(salt=seeds.derive(context_ids), prompt=None if is_ids(context) else context, row=row or {})


def _first_context(model: Model) -> list[int]:
    """A next-token likelihood cannot start from nothing. So it starts from a BOS or an end token."""
    starts = [token for token in model.tokenizer.start_ids if token is not None]
    return sorted(starts or model.tokenizer.end_ids)[:1] if model.runner.is_causal else []


def _encode_jointly(model: Model, context: str, answer: str) -> tuple[list[int], list[int]]:
    """Encode context + answer as one text, and split the ids where they first differ from those of the context alone.

    The context's trailing white space, and a token that spans the boundary, go to the answer.
    """
    whole, alone = model.tokenizer.encode(context + answer), _encode_context(model.tokenizer, context.rstrip())
    shared = sum(1 for _ in takewhile(lambda ids: ids[0] == ids[1], zip(whole, alone, strict=False)))
    return whole[:shared], whole[shared:]


@lru_cache(maxsize=1)  # a question's answer choices are consecutive, and they share the long context
def _encode_context(tokenizer: Tokenizer, context: str) -> list[int]:
    return tokenizer.encode(context)


def rolling_pairs(model: Model, text: Any, window: int | None = None) -> list[Pair]:
    """Split a text into windows that score each token once. After the first window, the first half is context."""
    tokenizer, text = model.tokenizer, as_list(text)
    if isinstance(text, str):
        prefix, ids, suffix = tokenizer.prefix, model.encode_text(text), tokenizer.scoring_suffix
    elif is_ids(text):
        prefix, ids, suffix = [], text, []
    else:
        raise ValueError(f"a text is a string or a list of ids, not {text!r:.80}")
    prefix = prefix or _first_context(model)
    room = model.max_length - len(prefix) - len(suffix)
    window = min(ROLLING_WINDOW, room) if window is None else window
    check_integer("window", window, high=room)

    pairs = [Pair(prefix, checked_ids(model, ids[:window]), suffix)] if ids else []
    overlap = window // 2
    for start in range(window, len(ids), window - overlap):
        answer = checked_ids(model, ids[start : start + window - overlap])
        pairs.append(Pair([*prefix, *ids[start - overlap : start]], answer, suffix))
    # The windows' values are added, not compared, so their errors must be independent.
    return [pair._replace(salt=seeds.derive(i, pair.answer)) for i, pair in enumerate(pairs)]
