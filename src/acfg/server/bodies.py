"""The requests' fields and their types. acfg's own checks judge the values."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from acfg.method.options import OPTIONS
from acfg.server.config import MAX_ANSWERS, MAX_SAMPLES
from acfg.settings import SAMPLES, SamplerKeywords

ANY = None
Count = Annotated[int, Field(ge=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    # OpenAI's fields that acfg lacks, with the values at which they ask for nothing. At another, they are refused.
    IDLE: ClassVar[dict[str, list[Any] | None]] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        idle = {name for name, values in cls.IDLE.items() if values is ANY or fields.get(name) in values}
        return {name: value for name, value in fields.items() if value is not None and name not in idle}


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    IDLE: ClassVar = {"annotations": [[]], "tool_calls": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class StreamOptions(Strict):
    IDLE: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


def _optional(name: str, annotations: dict[str, Any]) -> Any:
    fields: dict[str, Any] = {key: (annotation | None, None) for key, annotation in annotations.items()}
    return create_model(name, __base__=Strict, **fields)


GuidanceOptions: Any = _optional(
    "GuidanceOptions",
    {name: option.annotation for name, option in OPTIONS.items() if option.default is not option.empty},
)
SamplerOptions: Any = _optional("SamplerOptions", SamplerKeywords.__annotations__)


class Guided(GuidanceOptions):
    model: str | None = None
    seed: int | None = None
    guidance: str | None = None
    negative_prompt: str | list[int] | list[Message] | None = None
    weak_model: str | None = None
    options: dict[str, bool | int | float | str] | None = None  # of a class that the operator named


class Sampled(Guided, SamplerOptions):
    IDLE: ClassVar = {"frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}], "user": ANY}
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Count | None = None
    length: Count | None = None
    stop: str | list[str] | None = None


class ChatBody(Sampled):
    IDLE: ClassVar = Sampled.IDLE | {
        "logprobs": [False],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "store": [False],
        "service_tier": ["auto", "default"],
        **dict.fromkeys(["parallel_tool_calls", "metadata", "safety_identifier", "prompt_cache_key"], ANY),
    }
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None


class CompletionBody(Sampled):
    IDLE: ClassVar = Sampled.IDLE | {"best_of": [1]}
    prompt: str | list[Any]
    echo: bool = False


class ScoreBody(Guided):
    context: str | list[Message]
    choices: Annotated[list[str], Field(min_length=1, max_length=MAX_ANSWERS)]
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = SAMPLES
    chat: bool = False
    suffix: str = ""
    block: Count | None = None
