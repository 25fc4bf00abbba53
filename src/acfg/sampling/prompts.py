"""Turns a user's prompt into a `Layout`: the ids that the sampler starts from."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from acfg.errors import SettingError, TooLongError, as_list, check_integer, is_ids, warn_once
from acfg.method.guidance import Prompt
from acfg.method.passes import Source
from acfg.models.model import Model
from acfg.models.tokenizer import Tokenizer
from acfg.settings import MAX_PROMPT, Settings


@dataclass(frozen=True)
class Layout:
    ids: list[int]  # prompt tokens, and the masks to fill
    answer: slice  # the part that the result reports
    chat: bool = False  # whether the prompt went through the chat template
    prompt: Prompt | None = None  # its text or messages
    row: Mapping[str, Any] = field(default_factory=dict)  # the fields that a guidance or sampler may read

    @classmethod
    def after(
        cls, model: Model, prompt: Sequence[int], length: int, suffix: Sequence[int] = (), chat: bool = False
    ) -> "Layout":
        model.check_fits(len(prompt) + len(suffix), length)
        model.check_vocabulary([*prompt, *suffix])
        return cls([*prompt, *[model.mask_id] * length, *suffix], slice(len(prompt), len(prompt) + length), chat)

    def with_length(self, model: Model, length: int) -> "Layout":
        other = self.after(model, self.ids[: self.answer.start], length, self.ids[self.answer.stop :])
        return replace(self, ids=other.ids, answer=other.answer)

    def source(self, model: Model, scored: bool = False) -> Source:
        lead = self.ids[: model.tokenizer.lead(self.ids)]
        encode = partial(_encode_other_prompt, model, lead, self.chat, scored)
        return Source(model, len(lead), encode, self.prompt, self.row)


def _encode_other_prompt(model: Model, lead: list[int], chat: bool, scored: bool, prompt: Any) -> list[int]:
    if is_ids(prompt := checked_prompt(prompt, chat)):
        return checked_ids(model, prompt)
    if scored and isinstance(prompt, str):  # a context's trailing white space belongs to the answer
        prompt = prompt.rstrip()
    ids = _encode_json(model.tokenizer, json.dumps(prompt, default=dict))
    model.check_vocabulary(ids)
    model.check_readable(str(prompt), ids)
    return lead + ids if isinstance(prompt, str) else ids


@lru_cache(maxsize=1024)  # each running sequence encodes its other prompt at every step
def _encode_json(tokenizer: Tokenizer, prompt: str) -> list[int]:
    value = json.loads(prompt)
    return tokenizer.encode(value) if isinstance(value, str) else tokenizer.encode_chat(value)


def checked_ids(model: Model, ids: Sequence[int]) -> list[int]:
    """Check ids that a user passed instead of text. No special tokens are added."""
    model.check_ids(ids)
    if model.mask_id in ids:
        raise ValueError(f"the ids hold the mask id {model.mask_id}: to fill masks, use infill=True (--infill)")
    return [int(token) for token in ids]


def checked_prompt(prompt: Any, chat: bool, noun: str = "prompt") -> Any:
    """Text, a list of ids or a list of messages. With `chat`, a text becomes a user's message."""
    check_size(prompt := as_list(prompt))
    if not (isinstance(prompt, str) or is_ids(prompt) or _is_messages(prompt)):
        raise ValueError(f"a {noun} is text, a list of ids or a list of chat messages, not {prompt!r:.80}")
    return [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt


def _is_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value)


def check_size(prompt: Any) -> None:
    """Reject a huge text before it is tokenized, which could take minutes and gigabytes."""
    texts = [message.get("content") for message in prompt] if _is_messages(prompt) else [prompt]
    if (size := sum(len(text) for text in texts if isinstance(text, str))) > MAX_PROMPT:
        raise TooLongError(f"the input is too long: {size:,} characters exceed acfg's limit of {MAX_PROMPT:,}")


def make_layout(model: Model, prompt: Prompt, settings: Settings, row: Mapping[str, Any] | None = None) -> Layout:
    check_size(prompt := as_list(prompt))
    shown = None if settings.infill or is_ids(prompt) else prompt
    return replace(_encode_layout(model, prompt, settings), prompt=shown, row=row or {})


def _encode_layout(model: Model, prompt: Any, settings: Settings) -> Layout:
    tokenizer = model.tokenizer
    if settings.infill:
        return _infill_layout(model, prompt)
    if settings.length and settings.length > model.capped_length(settings.length):
        warn_once(f"{model.name} was trained on answers of up to {model.default_length} tokens, not {settings.length}")
    length, suffix = settings.length or model.default_length, encode_suffix(tokenizer, settings.suffix)
    if isinstance(prompt := checked_prompt(prompt, uses_chat(model, settings)), str):
        ids = [*tokenizer.prefix, *model.encode_text(prompt, is_prompt=True)]
        return Layout.after(model, ids, length, suffix + tokenizer.suffix)
    if is_ids(prompt):
        return Layout.after(model, checked_ids(model, prompt), length, suffix)
    if settings.chat is False:
        raise ValueError("chat messages need the chat template, which chat=False (--no-chat) turns off")
    return Layout.after(model, tokenizer.encode_chat(prompt), length, suffix, chat=True)


def check_suffix(model: Model, suffix: str) -> None:
    if suffix and model.block:
        cause = "a block cannot see the text in later blocks"
        raise SettingError(f"suffix does not apply to {model.name}, a block diffusion model: {cause}", "suffix")


def encode_suffix(tokenizer: Tokenizer, suffix: str) -> list[int]:
    """Encode the suffix separately, so that its tokens are the same after every answer."""
    check_size(suffix)
    return tokenizer.encode(suffix) if suffix else []


def uses_chat(model: Model, settings: Settings) -> bool:
    """Whether plain text goes through the chat template."""
    return not settings.infill and (model.tokenizer.is_chat if settings.chat is None else settings.chat)


def _infill_layout(model: Model, prompt: Any) -> Layout:
    tokenizer = model.tokenizer
    if isinstance(prompt, str):
        prefix, body, suffix = tokenizer.prefix, _encode_with_masks(model, prompt), tokenizer.suffix
    elif is_ids(prompt):
        prefix, body, suffix = [], [int(token) for token in prompt], []
    else:
        raise ValueError("infill takes text or a list of ids")
    if model.mask_id not in body:
        raise ValueError("infill found no mask to fill: write [MASK] for one token, or [MASK*8] for eight")
    ids = [*prefix, *body, *suffix]
    model.check_ids(ids)
    return Layout(ids, slice(len(prefix), len(prefix) + len(body)))


def _encode_with_masks(model: Model, text: str) -> list[int]:
    # A mask includes the space before it, since a word's token begins with that space.
    mask_pattern = rf" ?(?:\[MASK(?:\*([0-9]{{1,18}}))?\]|{re.escape(model.tokenizer.mask_token)})"
    first, *rest = re.split(mask_pattern, text)
    ids = model.encode_text(first)
    for count, piece in zip(rest[::2], rest[1::2], strict=True):
        check_integer("the N of [MASK*N]", int(count or 1))
        model.check_fits(len(ids), int(count or 1))
        ids += [model.mask_id] * int(count or 1) + model.encode_text(piece)
    return ids
