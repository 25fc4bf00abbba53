"""The requests' fields and their types. acfg's own checks judge the values."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from acfg.method.options import OPTIONS
from acfg.server import idle
from acfg.server.config import MAX_ANSWERS, MAX_SAMPLES, MAX_TOP_LOGPROBS
from acfg.settings import PLAIN_KEYWORDS, SAMPLES

Count = Annotated[int, Field(ge=1)]
Ceiling = Annotated[Count | None, Field(description="The answer's length if that fits, and otherwise a ceiling.")]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, description="How many of the likeliest tokens go with each.")]
TemplateKwargs = Annotated[dict[str, Any] | None, Field(description="Variables for the chat template.")]
Tools = Annotated[list[dict[str, Any]], Field(description="Never called. Offering any needs --ignore-tools.")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    IDLE: ClassVar[idle.Idle] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        dropped = {name for name, values in cls.IDLE.items() if values is idle.ANY or fields.get(name) in values}
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}


class TextPart(Strict):
    IDLE: ClassVar = idle.TEXT_PART
    type: Literal["text"]
    text: str


class Message(Strict):
    IDLE: ClassVar = idle.MESSAGE
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def keep_a_replys_text(cls, fields: Any) -> Any:
        """Clients send an earlier reply back with its reasoning, and an empty one with no content."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        content = fields.get("content")
        if isinstance(content, list):
            content = [x for x in content if not isinstance(x, dict) or x.get("type") not in idle.REASONING_PARTS]
        return fields | {"content": "" if content is None else content}

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class StreamOptions(Strict):
    IDLE: ClassVar = idle.STREAM_OPTIONS
    include_usage: bool = False


def _optional(name: str, annotations: dict[str, Any]) -> Any:
    """From settings that are declared as Annotated[type, help]."""
    described = {key: get_args(annotation)[:2] for key, annotation in annotations.items()}
    fields: dict[str, Any] = {
        key: (kind | None, Field(None, description=help)) for key, (kind, help) in described.items()
    }
    return create_model(name, __base__=Strict, **fields)


GuidanceOptions: Any = _optional(
    "GuidanceOptions",
    {name: option.annotation for name, option in OPTIONS.items() if option.default is not option.empty},
)
SamplerOptions: Any = _optional("SamplerOptions", PLAIN_KEYWORDS)


class Guided(GuidanceOptions):
    model: str | None = None
    seed: int | None = None
    guidance: str | None = Field(None, description="A built-in's name, none, or a class that the operator named.")
    negative_prompt: str | list[int] | list[Message] | None = Field(None, description="The prompt to steer away from.")
    weak_model: str | None = Field(None, description="One that the operator named.")
    options: dict[str, bool | int | float | str] | None = Field(None, description="Of a class that the operator named.")


class Sampled(Guided, SamplerOptions):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Ceiling = None
    length: Count | None = Field(None, description="The answer's length, which a diffusion model needs in advance.")
    stop: str | list[str] | None = None
    sampler: str | None = Field(None, description="A built-in's name, or a function that the operator named.")
    sampler_options: dict[str, bool | int | float | str] | None = Field(None, description="Its keyword arguments.")

    @model_validator(mode="before")
    @classmethod
    def drop_what_no_list_of_values_can_name(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        stop = fields.get("stop")
        is_idle = {
            "best_of": fields.get("best_of") == fields.get("n"),
            "logprobs": fields.get("logprobs") is False,  # on /v1/completions 0 asks for some, and equals False
            "stop": isinstance(stop, list) and bool(stop) and all(text == "" for text in stop),
        }
        return {name: value for name, value in fields.items() if not is_idle.get(name)}


class ChatBody(Sampled):
    IDLE: ClassVar = idle.CHAT
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Ceiling = None
    logprobs: bool = Field(False, description="Each token's guided log-probability, at the step that wrote it.")
    top_logprobs: Top = 0
    chat_template_kwargs: TemplateKwargs = None
    separate_reasoning: bool = Field(
        False, description="Return the reasoning as `reasoning_content`, not in `content`."
    )
    tools: Tools = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    functions: Tools = Field([])  # the older names of those two
    function_call: str | dict[str, Any] = "auto"


class CompletionBody(Sampled):
    IDLE: ClassVar = idle.COMPLETION
    prompt: str | list[Any]
    echo: bool = False
    logprobs: Top | None = None


class ScoreBody(Guided):
    context: str | list[Message]
    choices: Annotated[list[str], Field(min_length=1, max_length=MAX_ANSWERS)]
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = SAMPLES
    chat: bool = False
    chat_template_kwargs: TemplateKwargs = None
    suffix: str = ""
    block: Count | None = None
