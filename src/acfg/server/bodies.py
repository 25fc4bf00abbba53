"""The fields of each request, and their types. The values are validated later, in intake.py."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from acfg.method.options import OPTIONS
from acfg.server import ignored_fields
from acfg.server.config import MAX_ANSWERS, MAX_SAMPLES, MAX_TOP_LOGPROBS
from acfg.settings import DECLARED, SAMPLES

Count = Annotated[int, Field(ge=1)]
MaxTokens = Annotated[Count | None, Field(description="The answer's length if it fits, else an upper limit.")]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, description="How many top tokens to list per token.")]
TemplateKwargs = Annotated[dict[str, Any] | None, Field(description="Variables for the chat template.")]
Tools = Annotated[list[dict[str, Any]], Field(description="Tools are never called. Needs --ignore-tools.")]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    IGNORED: ClassVar[ignored_fields.IgnoredFields] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_ignored_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        dropped = {
            name for name, values in cls.IGNORED.items() if values is ignored_fields.ANY or fields.get(name) in values
        }
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}


class TextPart(StrictModel):
    IGNORED: ClassVar = ignored_fields.TEXT_PART
    type: Literal["text"]
    text: str


class Message(StrictModel):
    IGNORED: ClassVar = ignored_fields.MESSAGE
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def normalize_assistant_content(cls, fields: Any) -> Any:
        """Remove the reasoning from an earlier reply, and treat missing content as empty text."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        content = fields.get("content")
        if isinstance(content, list):
            content = [
                x for x in content if not isinstance(x, dict) or x.get("type") not in ignored_fields.REASONING_PARTS
            ]
        return fields | {"content": "" if content is None else content}

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class StreamOptions(StrictModel):
    IGNORED: ClassVar = ignored_fields.STREAM_OPTIONS
    include_usage: bool = False


def _model_with_optional_fields(name: str, described: dict[str, Any]) -> Any:
    """Build a pydantic model from each field's type and help."""
    fields: dict[str, Any] = {
        key: (kind | None, Field(None, description=help)) for key, (kind, help) in described.items()
    }
    return create_model(name, __base__=StrictModel, **fields)


GuidanceOptions: Any = _model_with_optional_fields(
    "GuidanceOptions",
    {
        name: get_args(each.annotation)[:2]
        for name, each in OPTIONS.items()
        if name not in ("negative_prompt", "weak_model")
    },
)
SamplerOptions: Any = _model_with_optional_fields(
    "SamplerOptions", {name: (each.kind, each.help) for name, each in DECLARED.items()}
)


class GuidanceBody(GuidanceOptions):
    model: str | None = None
    seed: int | None = None
    guidance: str | None = Field(None, description="A built-in guidance, none, or a class given to `acfg serve`.")
    negative_prompt: str | list[int] | list[Message] | None = Field(None, description="The prompt to steer away from.")
    weak_model: str | None = Field(None, description="A weak model given to `acfg serve`.")
    options: dict[str, bool | int | float | str] | None = Field(None, description="A guidance class's options.")


class GenerationBody(GuidanceBody, SamplerOptions):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: MaxTokens = None
    length: Count | None = Field(None, description="The answer's length, which a diffusion model needs in advance.")
    stop: str | list[str] | None = None
    ignore_eos: bool = Field(False, description="If true, the same as stop_at_eos: false.")
    context: str | list[str] | None = Field(None, description="For guidance `context`: passages in the prompt.")
    sampler: str | None = Field(None, description="A built-in sampler, or a function given to `acfg serve`.")
    sampler_options: dict[str, bool | int | float | str] | None = Field(None, description="The sampler's options.")

    @model_validator(mode="before")
    @classmethod
    def drop_ignored_special_cases(cls, fields: Any) -> Any:
        """Drop the ignored values that a list in `IGNORED` cannot express."""
        if not isinstance(fields, dict):
            return fields
        stop = fields.get("stop")
        is_ignored = {
            "best_of": fields.get("best_of") == fields.get("n"),
            "logprobs": fields.get("logprobs") is False,  # not `==`: on /v1/completions, 0 asks for logprobs
            "stop": isinstance(stop, list) and bool(stop) and all(text == "" for text in stop),
        }
        return {name: value for name, value in fields.items() if not is_ignored.get(name)}


class ChatBody(GenerationBody):
    IGNORED: ClassVar = ignored_fields.CHAT
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: MaxTokens = None
    logprobs: bool = Field(False, description="Each token's guided log-probability, at the step that wrote it.")
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: TemplateKwargs = None
    separate_reasoning: bool = Field(
        False, description="Return the reasoning as `reasoning_content`, not in `content`."
    )
    include_reasoning: bool = Field(True, description="If false, the reasoning is left out of the reply.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = Field(
        None, description="Sets the chat template's `reasoning_effort` and `enable_thinking`."
    )
    continue_final_message: bool | None = Field(None, description="By default, true for an assistant's message.")
    add_generation_prompt: bool | None = Field(None, description="Whether to open the assistant's turn.")
    tools: Tools = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    functions: Tools = Field([])  # the older names of tools and tool_choice
    function_call: str | dict[str, Any] = "auto"


class CompletionBody(GenerationBody):
    IGNORED: ClassVar = ignored_fields.COMPLETION
    prompt: str | list[Any]
    echo: bool = False
    logprobs: TopLogprobs | None = None


class ScoreBody(GuidanceBody):
    context: str | list[Message] | list[str]
    prompt: str | list[Message] | None = Field(None, description="If given, `context` is the passages in it.")
    choices: Annotated[list[str], Field(min_length=1, max_length=MAX_ANSWERS)]
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = SAMPLES
    chat: bool = False
    chat_template_kwargs: TemplateKwargs = None
    suffix: str = ""
    block: Count | None = None
