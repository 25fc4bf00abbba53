"""From a context and an answer, as users give them, to the ids that are scored."""

from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from acfg.models import Model, check_fits
from acfg.models.model import check_readable, check_vocabulary, encode_text
from acfg.models.tokenizer import Tokenizer
from acfg.sampling.prompts import Layout, check_size, check_suffix, encode_suffix, given_ids, is_messages
from acfg.settings import ROLLING_WINDOW
from acfg.util import seeds
from acfg.util.checks import as_list, check_integer, is_ids


class Pair(NamedTuple):
    context: list[int]
    answer: list[int]
    suffix: list[int]  # visible and not scored, such as an encoder's closing separator
    salt: int = 0  # pairs with different salts get independent draws. By default it is made from the context
    chat: bool = False  # whether the context went through the chat template

    @property
    def size(self) -> int:
        return len(self.context) + len(self.answer) + len(self.suffix)

    def layout(self, model: Model) -> Layout:
        return Layout.after(model, self.context, len(self.answer), self.suffix, self.chat)

    def frame(self) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        """Everything but the answer's tokens. Only pairs with equal frames can have an input in common."""
        return tuple(self.context), len(self.answer), tuple(self.suffix)


def encode_pair(model: Model, context: Any, answer: Any, chat: bool = False, suffix: str = "") -> Pair:
    tokenizer, context, answer = model.tokenizer, as_list(context), as_list(answer)
    if not isinstance(answer, str) and not is_ids(answer):
        raise ValueError(f"an answer is text or a list of ids, not {answer!r:.80}")
    if not answer:
        raise ValueError("the answer is empty, so there is nothing to score")
    check_size(context)
    check_size(answer)
    if chat and isinstance(context, str):
        context = [{"role": "user", "content": context}]

    ids = encode_text(model, answer) if isinstance(answer, str) else given_ids(model, answer)
    if isinstance(context, str):
        before, ids = (
            _encode_jointly(model, context, answer) if isinstance(answer, str) else (tokenizer.encode(context), ids)
        )
        pair = Pair([*tokenizer.prefix, *before], ids, tokenizer.scoring_suffix)
    elif is_ids(context):
        pair = Pair(given_ids(model, context), ids, [])
    elif is_messages(context):
        pair = Pair(tokenizer.encode_chat(context), ids, [], chat=True)
    else:
        raise ValueError(f"a context is text, a list of ids or a list of chat messages, not {context!r:.80}")
    check_suffix(model, suffix)
    pair = pair._replace(suffix=encode_suffix(tokenizer, suffix) + pair.suffix)
    if not pair.answer:
        raise ValueError(f"the answer {answer!r:.80} has no tokens, so there is nothing to score")
    check_fits(model, len(pair.context) + len(pair.suffix), len(pair.answer))
    check_vocabulary(model, pair.answer)
    if isinstance(context, str):
        check_readable(model, context, pair.context)
    # From the context alone: where a token straddles the two, the cut depends on the answer.
    own = (
        [*tokenizer.prefix, *_encode_context(tokenizer, context.rstrip())] if isinstance(context, str) else pair.context
    )
    return pair._replace(salt=seeds.derive(own))


def _encode_jointly(model: Model, context: str, answer: str) -> tuple[list[int], list[int]]:
    """The ids of the whole text, cut where they stop being the context's own.

    The context's closing white space, and a token that straddles the two, go to the answer.
    """
    whole, alone = model.tokenizer.encode(context + answer), _encode_context(model.tokenizer, context.rstrip())
    shared = sum(1 for _ in takewhile(lambda ids: ids[0] == ids[1], zip(whole, alone, strict=False)))
    return whole[:shared], whole[shared:]


@lru_cache(maxsize=1)  # a question's candidates come in a row, and its context is by far their longest part
def _encode_context(tokenizer: Tokenizer, context: str) -> list[int]:
    return tokenizer.encode(context)


def rolling_pairs(model: Model, text: Any, window: int | None = None) -> list[Pair]:
    """Pairs whose answers tile the text. After the first, half of each window is the text before it."""
    tokenizer, text = model.tokenizer, as_list(text)
    if isinstance(text, str):
        prefix, ids, suffix = tokenizer.prefix, encode_text(model, text), tokenizer.scoring_suffix
    elif is_ids(text):
        prefix, ids, suffix = [], text, []
    else:
        raise ValueError(f"a text is a string or a list of ids, not {text!r:.80}")
    room = model.max_length - len(prefix) - len(suffix)
    window = min(ROLLING_WINDOW, room) if window is None else window
    check_integer("window", window, high=room)

    pairs = [Pair(prefix, given_ids(model, ids[:window]), suffix)] if ids else []
    seen = window // 2
    for start in range(window, len(ids), window - seen):
        answer = given_ids(model, ids[start : start + window - seen])
        pairs.append(Pair([*prefix, *ids[start - seen : start]], answer, suffix))
    # The windows' values are added, not compared, so their errors must be independent.
    return [pair._replace(salt=seeds.derive(i, pair.answer)) for i, pair in enumerate(pairs)]
