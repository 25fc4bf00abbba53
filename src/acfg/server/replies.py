"""Replies in the shapes of OpenAI's, whole and streamed."""

import json
import time
from collections.abc import AsyncIterator
from secrets import token_hex
from typing import Any

from acfg.server.engine import Update
from acfg.server.errors import ApiError


class Reply:
    def __init__(self, model: str, is_chat: bool, prompt_tokens: int, leads: list[str]) -> None:
        """`leads` holds, for each answer, the text that goes before it: its prompt under `echo`."""
        self.is_chat, self.prompt_tokens, self.leads = is_chat, prompt_tokens, leads
        self.head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.results: dict[int, Any] = {}

    async def whole(self, updates: AsyncIterator[Update]) -> dict[str, Any]:
        self.results = {update.answer: update.result async for update in updates}
        choices = []
        for index, result in sorted(self.results.items()):
            text = self.leads[index] + result.text
            message = {"role": "assistant", "content": text, "refusal": None}
            choices.append(_choice(index, {"message": message} if self.is_chat else {"text": text}, result))
        return self.head | {"choices": choices, "usage": self._usage()}

    async def events(self, updates: AsyncIterator[Update], include_usage: bool) -> AsyncIterator[str]:
        head = self.head | ({"object": "chat.completion.chunk"} if self.is_chat else {})
        head |= {"usage": None} if include_usage else {}

        def chunk(index: int, delta: dict[str, str], result: Any = None) -> str:
            content = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
            return _event(head | {"choices": [_choice(index, content, result)]})

        for index, lead in enumerate(self.leads):
            if self.is_chat or lead:
                yield chunk(index, {"role": "assistant", "content": lead})
        sent = [0] * len(self.leads)
        try:
            async for index, text, result in updates:
                if len(text) > sent[index]:
                    yield chunk(index, {"content": text[sent[index] :]})
                    sent[index] = len(text)
                if result:
                    self.results[index] = result
                    yield chunk(index, {}, result)
        except ApiError as error:  # the status has gone out, so the error travels as an event
            yield _event(error.body)
            return
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        written = sum(len(result.ids) for result in self.results.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
            "passes": sum(result.passes for result in self.results.values()),
        }


def _choice(index: int, content: dict[str, Any], result: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": result and result.finish_reason}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
