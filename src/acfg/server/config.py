"""A server's defaults and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from acfg.errors import check_integer
from acfg.method.options import Menu

if TYPE_CHECKING:
    from acfg.sampling.choosing import Sampler

MAX_ANSWERS = 128  # per request: prompts times n, or the number of choices to score
MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Config:
    name: str | None = None  # None means the model's own name
    menu: Menu = field(default_factory=Menu)
    sampler: dict[str, Any] = field(default_factory=dict)
    api_key: str | None = None
    max_tokens: int = 4096
    max_prompt_tokens: int = 32768
    max_body_bytes: int = 2**21
    max_queue: int = 512
    chat: bool | None = None  # whether to use the chat template; None means only for a chat model
    ignore_tools: bool = False
    samplers: Sequence["Sampler"] = ()  # the samplers given to `acfg serve`; the first is the default
    parse_special_tokens: bool = False

    def __post_init__(self) -> None:
        for name in ("max_tokens", "max_prompt_tokens", "max_body_bytes", "max_queue"):
            check_integer(name, getattr(self, name))
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty")
        if self.sampler.get("length", 0) > self.max_tokens:
            raise ValueError(f"--length is above --max-tokens, which is {self.max_tokens}")
