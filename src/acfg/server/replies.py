"""Replies in the shapes of OpenAI's, whole and streamed."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from secrets import token_hex
from typing import Any

from acfg.models.tokenizer import Tokenizer
from acfg.server import logprobs
from acfg.server.engine import Update
from acfg.server.errors import ApiError
from acfg.util.reasoning import split_reasoning


class Reply:
    def __init__(self, model: str, tokenizer: Tokenizer, is_chat: bool, prompt_tokens: int, leads: list[str]) -> None:
        """`leads` holds, for each answer, the text that goes before it: its prompt under `echo`."""
        self.tokenizer, self.is_chat, self.prompt_tokens, self.leads = tokenizer, is_chat, prompt_tokens, leads
        self.head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.results: dict[int, Any] = {}
        self.is_separated = self.is_open = False

    def separate_reasoning(self, is_open: bool) -> None:
        """`is_open` says that the prompt ended with the opening tag."""
        self.is_separated, self.is_open = True, is_open

    def _parts(self, text: str, is_final: bool) -> tuple[str, str]:
        return split_reasoning(text, self.is_open, is_final) if self.is_separated else ("", text)

    async def whole(self, updates: AsyncIterator[Update]) -> dict[str, Any]:
        finished, choices = [update async for update in updates], []
        self.results = {update.answer: update.result for update in finished}
        for index, _, result, tokens in sorted(finished, key=lambda update: update.answer):
            reasoning, text = self._parts(self.leads[index] + result.text, is_final=True)
            message = {"role": "assistant", "content": text, "refusal": None} | _reasoning(reasoning)
            content = {"message": message} if self.is_chat else {"text": text}
            # A long answer's take a while to spell, which must not hold up the other streams.
            spelled = None if tokens is None else await asyncio.to_thread(self._spell, tokens, 0)
            choices.append(_choice(index, content, result, spelled))
        return self.head | {"choices": choices, "usage": self._usage()}

    async def events(self, updates: AsyncIterator[Update], include_usage: bool) -> AsyncIterator[str]:
        head = self.head | ({"object": "chat.completion.chunk"} if self.is_chat else {})
        head |= {"usage": None} if include_usage else {}

        def chunk(index: int, delta: dict[str, str], result: Any = None, spelled: Any = None) -> str:
            content = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
            return _event(head | {"choices": [_choice(index, content, result, spelled)]})

        for index, lead in enumerate(self.leads):
            if self.is_chat or lead:
                yield chunk(index, {"role": "assistant", "content": lead})
        # For each answer: characters of reasoning and of content, and tokens with log-probabilities.
        sent = [(0, 0, 0)] * len(self.leads)
        try:
            async for index, text, result, tokens in updates:
                reasoning, text = self._parts(text, is_final=bool(result))
                (thought, characters, count), final = sent[index], (len(reasoning), len(text), len(tokens or ()))
                if final > sent[index]:
                    spelled = None if tokens is None else await asyncio.to_thread(self._spell, tokens, count)
                    yield chunk(
                        index, {"content": text[characters:]} | _reasoning(reasoning[thought:]), spelled=spelled
                    )
                    sent[index] = final
                if result:
                    self.results[index] = result
                    yield chunk(index, {}, result)
        except ApiError as error:  # the status has gone out, so the error travels as an event
            yield _event(error.body)
            return
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _spell(self, tokens: list[Any], start: int) -> dict[str, Any]:
        return (logprobs.for_chat if self.is_chat else logprobs.for_completion)(self.tokenizer, tokens, start)

    def _usage(self) -> dict[str, int]:
        written = sum(len(result.ids) for result in self.results.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
            "passes": sum(result.passes for result in self.results.values()),
        }


def _reasoning(text: str) -> dict[str, str]:
    """Clients look for it under either name."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _choice(index: int, content: dict[str, Any], result: Any, spelled: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": spelled, "finish_reason": result and result.finish_reason}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
