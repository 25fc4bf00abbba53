"""Log-probabilities in the shapes of OpenAI's two routes."""

from typing import Any

from acfg.models.tokenizer import Tokenizer
from acfg.sampling.history import TokenLogprobs

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_chat(tokenizer: Tokenizer, tokens: list[TokenLogprobs], start: int) -> dict[str, Any]:
    """Of the tokens from `start` on."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": tokenizer.piece(token),
            "logprob": max(logprob, LOWEST),
            "bytes": [*tokenizer.piece_bytes(token)],
        }

    content = [
        entry(token, own) | {"top_logprobs": [entry(*each) for each in top]} for token, own, top in tokens[start:]
    ]
    return {"content": content, "refusal": None}


def for_completion(tokenizer: Tokenizer, tokens: list[TokenLogprobs], start: int) -> dict[str, Any]:
    ids, new = [each.token for each in tokens], tokens[start:]
    return {
        "tokens": [tokenizer.piece(each.token) for each in new],
        "token_logprobs": [max(each.logprob, LOWEST) for each in new],
        "top_logprobs": [
            {tokenizer.piece(token): max(logprob, LOWEST) for token, logprob in (*each.top, (each.token, each.logprob))}
            for each in new
        ],
        "text_offset": [len(tokenizer.decode(ids[:i]).rstrip("\ufffd")) for i in range(start, len(ids))],
    }
