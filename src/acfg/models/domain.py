"""The limits of a model that was trained on a single task. They are in its config.json, under the key `acfg`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from acfg.models.tokenizer import Tokenizer
from acfg.util.checks import check_choice, check_integer


@dataclass(frozen=True)
class Domain:
    """The default values describe a general model, which has no such limits."""

    answer_length: int | None = None  # the longest answer that it was trained on, in tokens
    trained_length: int | None = None  # the longest sequence that it was trained on, if it accepts longer ones
    prompt_pattern: str | None = None  # a regular expression that a prompt must match after encoding and decoding
    unknown_token_id: int | None = None  # the token for text that the model cannot read
    reads: str = "the prompts that it was trained on"  # describes the valid prompts in error messages
    held_out_puzzles: bool = False  # it was trained on our generated puzzles, so it is tested on the held-out ones

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Domain":
        for key in fields:
            check_choice("key under `acfg` in config.json", key, list(cls.__dataclass_fields__))
        for key in ("answer_length", "trained_length"):
            if fields.get(key) is not None:
                check_integer(f"config.json's {key}", fields[key])
        return cls(**fields)

    def can_read(self, tokenizer: Tokenizer, ids: Sequence[int], is_prompt: bool) -> bool:
        if self.unknown_token_id is not None and self.unknown_token_id in ids:
            return False
        if is_prompt and self.prompt_pattern:
            return re.fullmatch(self.prompt_pattern, tokenizer.decode(ids)) is not None
        return True
