"""The fields of each request, and their types. The values are validated later, in intake.py.

`IGNORED` lists the fields from OpenAI, vLLM and their clients that acfg does not implement, each with the values at
which it has no effect. With such a value the field is ignored. With any other, the error names the field.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from acfg.method.options import OPTIONS, TEXT_OPTIONS
from acfg.server.config import MAX_ANSWERS, MAX_SAMPLES, MAX_TOP_LOGPROBS
from acfg.settings import DECLARED, SAMPLES

Ignored = dict[str, tuple[Any, ...]]
Count = Annotated[int, Field(ge=1)]
MaxTokens = Annotated[Count | None, Field(description="The answer's length if it fits, else an upper limit.")]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, description="How many top tokens to list per token.")]
TemplateKwargs = Annotated[dict[str, Any] | None, Field(description="Variables for the chat template.")]
Tools = Annotated[list[dict[str, Any]], Field(description="Tools are never called. Needs --ignore-tools.")]
Options = dict[str, bool | int | float | str]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")


def ignored(names: str, *values: Any) -> Ignored:
    """Fields that have no effect at these values. Without values, they never have one."""
    return dict.fromkeys(names.split(), values)


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    IGNORED: ClassVar[Ignored] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_ignored_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if not cls.is_ignored(name, value, fields)}

    @classmethod
    def is_ignored(cls, name: str, value: Any, fields: dict[str, Any]) -> bool:
        return value is None or (name in cls.IGNORED and (not cls.IGNORED[name] or value in cls.IGNORED[name]))


class TextPart(StrictModel):
    IGNORED: ClassVar = ignored("id index cache_control") | ignored("annotations", [])
    type: Literal["text"]
    text: str


class Message(StrictModel):
    # Clients send earlier replies back with extra metadata. Chat templates drop the reasoning of earlier turns anyway.
    IGNORED: ClassVar = (
        ignored("type id status timestamp cache_control provider_specific_fields additional_kwargs")
        | ignored("response_metadata usage_metadata reasoning reasoning_content thinking_blocks")
        | ignored("annotations tool_calls invalid_tool_calls images files", [])
        | ignored("refusal", "")
    )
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
            content = [x for x in content if not isinstance(x, dict) or x.get("type") not in REASONING_PARTS]
        return fields | {"content": "" if content is None else content}

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


def plain(prompt: Any) -> Any:
    """The prompt, with a dict in place of each `Message`."""
    return [x.plain() if isinstance(x, Message) else x for x in prompt] if isinstance(prompt, list) else prompt


class StreamOptions(StrictModel):
    IGNORED: ClassVar = ignored("include_obfuscation") | ignored("continuous_usage_stats", False)
    include_usage: bool = False


def _body_with(title: str, declared: dict[str, Any]) -> Any:
    """A body with an optional field for each declared option or setting."""
    fields: Any = {name: (each.kind | None, Field(None, description=each.help)) for name, each in declared.items()}
    return create_model(title, __base__=StrictModel, **fields)


GuidanceOptions: Any = _body_with("GuidanceOptions", {n: o for n, o in OPTIONS.items() if n not in TEXT_OPTIONS})
SamplerOptions: Any = _body_with("SamplerOptions", DECLARED)


class GuidanceBody(GuidanceOptions):
    model: str | None = None
    seed: int | None = None
    guidance: str | None = Field(None, description="A built-in guidance, none, or a class given to `acfg serve`.")
    negative_prompt: str | list[int] | list[Message] | None = Field(None, description="The prompt to steer away from.")
    weak_model: str | None = Field(None, description="A weak model given to `acfg serve`.")
    options: Options | None = Field(None, description="A guidance class's options.")


class NamedSchema(StrictModel):
    IGNORED: ClassVar = ignored("name description strict")  # the schema is always enforced
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(GuidanceBody, SamplerOptions):
    IGNORED: ClassVar = (
        ignored("user metadata request_id cache_salt keep_alive spaces_between_special_tokens")
        | ignored("frequency_penalty presence_penalty min_p min_tokens mirostat priority", 0)
        | ignored("repetition_penalty repeat_penalty length_penalty typical_p tfs_z best_of", 1)
        | ignored("use_beam_search include_stop_str_in_output return_token_ids", False)
        | ignored("stop_token_ids bad_words", [])
        | ignored("logit_bias extra_body", {})
        | ignored("skip_special_tokens", True)
        | {"top_k": (0, -1), "max_tokens": (-1,), "stop": ("",)}  # supported fields; these values mean the default
    )
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: MaxTokens = None
    length: Count | None = Field(None, description="The answer's length, which a diffusion model needs in advance.")
    stop: str | list[str] | None = None
    ignore_eos: bool = Field(False, description="If true, the same as stop_at_eos: false.")
    context: str | list[str] | None = Field(None, description="For guidance `context`: passages in the prompt.")
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = Field(None, description="A JSON schema, which every answer matches.")
    sampler: str | None = Field(None, description="A built-in sampler, or a function given to `acfg serve`.")
    sampler_options: Options | None = Field(None, description="The sampler's options.")

    @classmethod
    def is_ignored(cls, name: str, value: Any, fields: dict[str, Any]) -> bool:
        special_cases = {
            "best_of": value == fields.get("n"),
            "logprobs": value is False,  # not `==`: on /v1/completions, 0 asks for logprobs
            "stop": isinstance(value, list) and bool(value) and all(text == "" for text in value),
        }
        return special_cases.get(name) or super().is_ignored(name, value, fields)


class ChatBody(GenerationBody):
    IGNORED: ClassVar = GenerationBody.IGNORED | (
        ignored("parallel_tool_calls safety_identifier prompt_cache_key prompt_cache_retention prompt_cache_options")
        | ignored("store echo add_special_tokens logprobs", False)
        | {"max_completion_tokens": (-1,), "modalities": (["text"],), "verbosity": ("medium",)}
        | ignored("service_tier", "auto", "default")
    )
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: MaxTokens = None
    logprobs: bool = Field(False, description="Each token's guided log-probability, at the step that wrote it.")
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: TemplateKwargs = None
    separate_reasoning: bool = Field(False, description="Return the reasoning apart, as `reasoning_content`.")
    include_reasoning: bool = Field(True, description="If false, the reasoning is left out of the reply.")
    reasoning_effort: Effort | None = Field(None, description="For the chat template. Also sets `enable_thinking`.")
    continue_final_message: bool | None = Field(None, description="By default, true for an assistant's message.")
    add_generation_prompt: bool | None = Field(None, description="Whether to open the assistant's turn.")
    tools: Tools = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    functions: Tools = Field([])  # the older names of tools and tool_choice
    function_call: str | dict[str, Any] = "auto"


class CompletionBody(GenerationBody):
    IGNORED: ClassVar = GenerationBody.IGNORED | ignored("add_special_tokens", True)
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
