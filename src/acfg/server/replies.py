"""Formats errors, complete replies and streamed replies as OpenAI's API does."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from starlette.responses import Response

from acfg.models.tokenizer import Tokenizer
from acfg.sampling.trace import TokenLogprobs
from acfg.server.engine import Update

MIN_LOGPROB = -9999.0  # OpenAI's replacement for minus infinity, which JSON cannot represent
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body, self.status, headers)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # json.dumps escapes to ASCII. A message may quote half of a surrogate pair, which UTF-8 cannot encode.
    return Response(json.dumps(content), status, headers, media_type="application/json")


@dataclass
class Reply:
    model: str
    tokenizer: Tokenizer
    is_chat: bool
    prompt_tokens: int
    echoes: list[str]  # the text to put before each answer: its prompt if `echo` is set, else ""
    split: Callable[[str, bool], tuple[str, str]]  # from a text, and whether it is final, to reasoning and content
    results: dict[int, Any] = field(default_factory=dict)

    def _header(self, chat_object: str) -> dict[str, Any]:
        prefix, kind = ("chatcmpl", chat_object) if self.is_chat else ("cmpl", "text_completion")
        return {"id": f"{prefix}-{token_hex(12)}", "object": kind, "created": int(time.time()), "model": self.model}

    async def whole(self, updates: AsyncIterator[Update]) -> dict[str, Any]:
        finished, choices = [update async for update in updates], []
        self.results = {update.answer: update.result for update in finished}
        for index, _, result, tokens in sorted(finished, key=lambda update: update.answer):
            reasoning, text = self.split(self.echoes[index] + result.text, True)
            message = {"role": "assistant", "content": text, "refusal": None} | _reasoning_fields(reasoning)
            content = {"message": message} if self.is_chat else {"text": text}
            choices.append(_choice(index, content, result, await self._format_logprobs(tokens, 0)))
        return self._header("chat.completion") | {"choices": choices, "usage": self._usage()}

    async def events(self, updates: AsyncIterator[Update], include_usage: bool) -> AsyncIterator[str]:
        header = self._header("chat.completion.chunk") | ({"usage": None} if include_usage else {})

        def chunk(index: int, delta: dict[str, str], result: Any = None, logprobs: Any = None) -> str:
            content = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
            return _event(header | {"choices": [_choice(index, content, result, logprobs)]})

        for index, echo in enumerate(self.echoes):
            if self.is_chat or echo:
                yield chunk(index, {"role": "assistant", "content": echo})
        # What has been sent of each answer: characters of reasoning, characters of content, and tokens with logprobs.
        sent = [(0, 0, 0)] * len(self.echoes)
        try:
            async for index, text, result, tokens in updates:
                reasoning, text = self.split(text, bool(result))
                sent_reasoning, sent_content, sent_tokens = sent[index]
                available = len(reasoning), len(text), len(tokens or ())
                if available > sent[index]:
                    logprobs = await self._format_logprobs(tokens, sent_tokens)
                    delta = {"content": text[sent_content:]} | _reasoning_fields(reasoning[sent_reasoning:])
                    yield chunk(index, delta, logprobs=logprobs)
                    sent[index] = available
                if result:
                    self.results[index] = result
                    yield chunk(index, {}, result)
        except ApiError as error:  # the HTTP status was already sent, so the error is sent as an event
            yield _event(error.body)
            return
        if include_usage:
            yield _event(header | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _format_logprobs(self, tokens: list[TokenLogprobs] | None, start: int) -> dict[str, Any] | None:
        if tokens is None:
            return None
        formatter = _chat_logprobs if self.is_chat else _completion_logprobs
        # This is slow for a long answer, so a thread does it and the other streams are not blocked.
        return await asyncio.to_thread(formatter, self.tokenizer, tokens, start)

    def _usage(self) -> dict[str, int]:
        completion_tokens = sum(len(result.ids) for result in self.results.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "passes": sum(result.passes for result in self.results.values()),
        }


def _reasoning_fields(text: str) -> dict[str, str]:
    """Put the reasoning under both names that clients use for it."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _choice(index: int, content: dict[str, Any], result: Any, logprobs: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": result and result.finish_reason}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _chat_logprobs(tokenizer: Tokenizer, tokens: list[TokenLogprobs], start: int) -> dict[str, Any]:
    """Format the log-probabilities of the tokens from `start` on, for /v1/chat/completions."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = tokenizer.piece(token), tokenizer.piece_bytes(token)
        return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token, logprob, top, _ in tokens[start:]
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(tokenizer: Tokenizer, tokens: list[TokenLogprobs], start: int) -> dict[str, Any]:
    """Format the log-probabilities of the tokens from `start` on, for /v1/completions."""

    def top_logprobs(chosen: TokenLogprobs) -> dict[str, float]:
        pairs = *chosen.top, (chosen.token, chosen.logprob)
        return {tokenizer.piece(token): max(logprob, MIN_LOGPROB) for token, logprob in pairs}

    ids, new = [each.token for each in tokens], tokens[start:]
    return {
        "tokens": [tokenizer.piece(each.token) for each in new],
        "token_logprobs": [max(each.logprob, MIN_LOGPROB) for each in new],
        "top_logprobs": [top_logprobs(each) for each in new],
        "text_offset": [len(tokenizer.decode(ids[:i]).rstrip("\ufffd")) for i in range(start, len(ids))],
    }
