"""Converts text and chats to ids. Only a chat template can produce special tokens: a user's text never does."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any, NoReturn

import tokenizers
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from acfg.errors import warn_once
from acfg.util import reasoning

# A Unicode non-character. It is inserted into any special token written in a message, so that the token stays text.
ESCAPE = "\ufdd0"
PROBE = "acfg-probe"  # a placeholder message, used to see what a template writes around it
MARKER = re.compile(r"<\|[^<>|\s]+\|>|<\[[^<>\s]+\]>")
# Byte-level vocabularies write a printable byte as itself, and map the other bytes to U+0100 and above.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
CHAR_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        mask_id: int,
        end_ids: Iterable[int] = (),
        template: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.mask_id, self.mask_token = mask_id, str(backend.id_to_token(mask_id))
        backend.add_special_tokens([self.mask_token])
        backend.encode_special_tokens = True  # despite the name, this encodes them as ordinary text
        self._backend, self._size = backend, max(backend.get_vocab().values()) + 1
        self.template, self._variables = template, dict(template_variables or {})
        self.template_kwargs: dict[str, Any] = {}  # set by the user; they override `_variables`

        specials = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self.special_ids = {token.content: i for i, token in specials.items()}
        self._control_ids = {i for i, token in specials.items() if "unk" not in token.content.lower()}
        self._specials = specials
        self._reasoning_ids = {i for i in specials if specials[i].content in reasoning.TAGS}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        # The special tokens that the tokenizer adds around text, such as an encoder's [CLS] and [SEP].
        encoding = backend.encode("a")
        text_positions = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        self.prefix: list[int] = encoding.ids[: text_positions[0]] if text_positions else []
        self.suffix: list[int] = encoding.ids[text_positions[-1] + 1 :] if text_positions else []
        self.scoring_suffix = self.suffix

        self.start_ids = {backend.token_to_id(self._variables.get(role) or "") for role in ("bos_token", "cls_token")}

        self.is_chat, end_of_turn = self._inspect_template()
        self.is_named_base = False  # whether only the model's name shows that it is no chat model
        self.end_ids = frozenset({*end_ids, *end_of_turn, *self.suffix[-1:]} - {mask_id})
        # Tokens that show that a reply is over but are not end tokens, such as the one that opens the next turn.
        between = self._text_between_turns()
        self.turn_ids = frozenset(self._turn_marker_ids(between)) - self.end_ids - {mask_id}
        # A chat model may also write these tokens out as ordinary text, or its template may use plain-text markers.
        closing, opening = self._text_turn_markers(between)
        self.end_texts = (*self._added_token_texts(self.end_ids), *closing) if self.is_chat else ()
        self.turn_texts = (*self._added_token_texts(self.turn_ids), *opening)

    def __deepcopy__(self, memo: object) -> "Tokenizer":
        # The library's own copy drops `encode_special_tokens`, and text would turn into special tokens.
        return copy(self)

    def __len__(self) -> int:
        return self._size

    def lead(self, ids: Sequence[int]) -> int:
        """1 if the ids begin with a BOS or CLS token, else 0."""
        return int(bool(ids) and (ids[0] in self.start_ids or ids[0] in self.prefix[:1]))

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the vocabulary without the added tokens, in which a base and a chat model may differ."""
        return sha256(str(sorted(self._backend.get_vocab(with_added_tokens=False).items())).encode()).hexdigest()

    def describe(self) -> list[Any]:
        """Everything that determines the tokenizer's behaviour, as plain data."""
        special_tokens = [self.prefix, self.suffix, self.scoring_suffix, sorted(self.end_ids), self.mask_id]
        return [self._backend.to_str(), self.template, self._variables, special_tokens]

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. They never include a special token."""
        try:
            # Unlike `encode`, this lets a server's other threads run meanwhile.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        except TypeError:
            raise ValueError(f"this is not valid Unicode text: {text!r:.80}") from None
        if self._control_ids.isdisjoint(encoding.ids):
            return encoding.ids
        # Some vocabularies also have their special tokens as ordinary pieces. Encode those character by character.
        ids, encoding = [], self._backend.encode(text, add_special_tokens=False)  # with offsets
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control_ids and stop - start > 1:
                ids += [i for letter in text[start:stop] for i in self.encode(letter)]
            else:
                ids.append(token)
        return ids

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        if not (skip_special and self._reasoning_ids):
            return self._backend.decode(list(ids), skip_special_tokens=skip_special)
        # Keep the tags that separate the reasoning from the answer.
        kept = [i for i in ids if i not in self._specials or i in self._reasoning_ids]
        return reasoning.with_think_tags(self._backend.decode(kept, skip_special_tokens=False))

    def contains_special_token(self, text: str) -> bool:
        return self._special.search(text) is not None

    def piece(self, token: int) -> str:
        """One token's text. Bytes that do not form a complete character are escaped."""
        return self.piece_bytes(token).decode(errors="backslashreplace")

    def piece_bytes(self, token: int) -> bytes:
        lead = self.encode("a")  # some decoders drop a text's leading space
        text = self.decode([*lead, token], skip_special=False)[len(self.decode(lead)) :]
        name = self._backend.id_to_token(token)
        if "\ufffd" not in text or not name or not CHAR_TO_BYTE.keys() >= set(name):
            return text.encode()
        return bytes.fromhex(name[3:5]) if re.fullmatch("<0x..>", name) else bytes(map(CHAR_TO_BYTE.__getitem__, name))

    def writable_pieces(self, size: int) -> tuple[list[bytes], dict[int, bytes]]:
        """The bytes that each id below `size` adds to an answer, and those that differ if it is the first token."""
        lead, ids = self.encode("a"), range(min(size, len(self)))
        skipped, start = self._specials.keys() | self.end_ids | self.turn_ids, len(self.decode(lead))
        later, alone = (self._backend.decode_batch([[*before, i] for i in ids], False) for before in (lead, []))
        pieces, firsts = [b""] * size, {}
        for i in (i for i in ids if i not in skipped):
            pieces[i] = self.piece_bytes(i) if "\ufffd" in later[i] else later[i][start:].encode()
            if alone[i] != later[i][start:]:
                firsts[i] = alone[i].encode()
        return pieces, firsts

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """The ids of a chat prompt. If the last message is the assistant's, the prompt continues that message."""
        return self._encode_rendered(self.render_prompt(messages, **variables))

    def encode_with_specials(self, text: str) -> list[int]:
        """Encode text and parse its special tokens, for clients that apply the chat template themselves."""
        ids = self._encode_rendered(text.replace(ESCAPE, ESCAPE * 2))
        return ids if self.lead(ids) else [*self.prefix, *ids]

    def render_prompt(self, messages: Messages, continue_final_message: bool | None = None, **variables: Any) -> str:
        last = messages[-1] if messages else {}
        if continue_final_message is None:
            continue_final_message = last.get("role") == "assistant"
        if not continue_final_message or not isinstance(last.get("content"), str):
            return self._render(messages, **variables)
        with_probe = [*messages[:-1], {**last, "content": last["content"] + PROBE}]
        return self._render(with_probe, **variables | {"add_generation_prompt": False}).rpartition(PROBE)[0]

    def _render(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """Apply the chat template. Special tokens in the messages are escaped, so that they are encoded as text."""
        if self.template is None:
            raise ValueError("this model has no chat template: give it plain text, without chat=True (--chat)")
        variables = self._variables | self._escape(self.template_kwargs) | variables
        variables["add_generation_prompt"] = add_generation_prompt
        escaped = self._escape(messages)
        for each in escaped[:-1] if reasoning.CHANNEL in self.special_ids else ():  # its template knows no <think>
            if each.get("role") == "assistant" and isinstance(each.get("content"), str):
                each["content"] = each["content"][reasoning.reasoning_span(each["content"]).stop :]
        return _render_template(self.template, escaped, variables)

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            # A look-ahead is used because matches can overlap.
            return re.sub(f"(?={self._special.pattern}).", rf"\g<0>{ESCAPE}", value.replace(ESCAPE, ESCAPE * 2))
        if isinstance(value, Mapping):
            return {key: self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode_rendered(self, rendered: str) -> list[int]:
        pieces = self._special.split(rendered)  # text, special token, text, ...
        for i in range(1, len(pieces), 2):
            token = self._specials[self.special_ids[pieces[i]]]
            pieces[i - 1] = pieces[i - 1].rstrip() if token.lstrip else pieces[i - 1]
            pieces[i + 1] = pieces[i + 1].lstrip() if token.rstrip else pieces[i + 1]
        ids = []
        for i, piece in enumerate(pieces):
            ids += [self.special_ids[piece]] if i % 2 else self.encode(unescape(piece))
        return ids

    def _inspect_template(self) -> tuple[bool, list[int]]:
        """Return whether this is a chat model, and the token that ends its turn.

        LLaDA's base model has the chat model's template, but its vocabulary lacks the template's special tokens.
        """
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": PROBE}]
        try:
            rendered = self._render(turns, add_generation_prompt=False)
        except ValueError:
            return self.template is not None, []  # a broken template is reported when it is used
        if any(self._backend.token_to_id(marker) is None for marker in MARKER.findall(rendered)):
            return False, []
        closing = self._special.match(rendered.rpartition(PROBE)[2].lstrip())
        return True, [self.special_ids[closing[0]]] if closing else []

    def _text_between_turns(self) -> str:
        """The text that the template writes between a reply and the user's next message."""
        if not self.is_chat:
            return ""
        turns = [{"role": role, "content": PROBE} for role in ("user", "assistant", "user")]
        try:
            return self._render(turns, add_generation_prompt=False).split(PROBE)[-2]
        except ValueError:
            return ""

    def _text_turn_markers(self, between: str) -> tuple[list[str], list[str]]:
        """Find plain-text markers that close a turn (`[/Answer]`), and those that open the next (`User:`).

        Only text before the first special token is searched. Only the closing marker also counts within a line.
        """
        lines = [line.strip() for line in self._special.split(between)[0].splitlines()]
        markers = [f"\n{line}" for line in lines if re.search(r"\w", line) and re.search(r"[^\w\s]", line)]
        if markers and re.fullmatch(r"\n[<\[].*[>\]]", markers[0]):
            return [markers[0], markers[0].lstrip()], markers[1:]
        return [], markers

    def _added_token_texts(self, ids: Iterable[int]) -> list[str]:
        added = self._backend.get_added_tokens_decoder()
        return [added[i].content for i in sorted(ids) if i in added and added[i].content.strip()]

    def _turn_marker_ids(self, between: str) -> list[int]:
        """The first two added tokens after a reply. Usually one closes its turn, and the other opens the user's."""
        added = self._backend.get_added_tokens_decoder()
        ids = [i for i in self._encode_rendered(between) if i in added]
        # Skip added tokens that are only white space, and the unknown token, which can stand for any text.
        return [i for i in ids if added[i].content.strip() and added[i].content in between][:2]


def unescape(text: str) -> str:
    return re.sub(f"{ESCAPE}({ESCAPE}?)", r"\1", text)


def _render_template(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    """Render the template in a sandbox, and check that it drops nothing from the messages."""
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise ValueError(f"a chat message needs text for its 'role' and 'content', but got {message!r:.80}")
    try:
        _check_no_message_dropped(template, messages, variables)
    except ValueError:
        if not any(message["role"] == "developer" for message in messages):
            raise
        # "developer" is OpenAI's newer name for the system role, and most templates do not know it.
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        _check_no_message_dropped(template, messages, variables)
    text = _run_template(template, messages, variables)
    _check_no_field_dropped(template, messages, variables, text)
    return text


def _check_no_message_dropped(template: str, messages: Messages, variables: Mapping[str, Any]) -> None:
    """Append a marker to each message and look for it. The text itself may be trimmed, or occur twice."""
    marked = [{**each, "content": f"{each['content']}acfg-mark-{i}-"} for i, each in enumerate(messages)]
    shown = set(re.findall(r"acfg-mark-(\d+)-", _run_template(template, marked, variables)))
    for i, message in enumerate(messages):
        if str(i) not in shown and message["content"].strip():
            raise ValueError(
                f"the chat template leaves out message {i + 1}, whose role is {message['role']!r:.40}, so the model "
                "would not see it: put its text into a message that the template shows"
            )


def _check_no_field_dropped(template: str, messages: Messages, variables: Mapping[str, Any], text: str) -> None:
    fields = {field for message in messages for field, value in message.items() if value}
    for field in fields - {"role", "content", "tool_call_id"}:  # tool_call_id is only an identifier
        without = [{key: value for key, value in message.items() if key != field} for message in messages]
        try:
            is_shown = _run_template(template, without, variables) != text
        except ValueError:
            is_shown = True  # the template requires this field
        if is_shown:
            continue
        if field == "tool_calls":
            raise ValueError("the chat template leaves out tool_calls, so the model would not see them")
        warn_once("the chat template leaves out the messages' %r, so the model does not see it", field)


def _run_template(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render(messages=messages, **variables)
    except Exception as error:  # a template is a program from the checkpoint, and can fail in any way
        raise ValueError(f"the chat template failed on these messages: {error}") from None


@lru_cache
def _compile(template: str) -> Template:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    # The same Jinja settings as in transformers. The `generation` tags only mark spans for training.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template))
