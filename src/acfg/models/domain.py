"""What a model that was trained on one task can read and write. Its config.json says so under the key `acfg`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from acfg.models.tokenizer import Tokenizer
from acfg.util.checks import check_choice, check_integer


@dataclass(frozen=True)
class Domain:
    """The defaults are those of a general model."""

    answer_length: int | None = None  # the longest answer that it was trained on, in tokens
    trained_length: int | None = None  # the longest sequence that it was trained on, where it runs on longer ones
    prompt_pattern: str | None = None  # a regular expression for the prompts that it reads, after tokenizing
    unknown_token_id: int | None = None  # stands for text that it cannot read
    reads: str = "the prompts that it was trained on"  # for the error message
    held_out_puzzles: bool = False  # it was trained on our generated puzzles, so it is tested on the held-out ones

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Domain":
        for key in given:
            check_choice("key under `acfg` in config.json", key, list(cls.__dataclass_fields__))
        for key in ("answer_length", "trained_length"):
            if given.get(key) is not None:
                check_integer(f"config.json's {key}", given[key])
        return cls(**given)

    def can_read(self, tokenizer: Tokenizer, ids: Sequence[int], is_prompt: bool) -> bool:
        if self.unknown_token_id is not None and self.unknown_token_id in ids:
            return False
        if is_prompt and self.prompt_pattern:
            return re.fullmatch(self.prompt_pattern, tokenizer.decode(ids)) is not None
        return True
