"""Request fields from OpenAI, vLLM and their clients that acfg does not implement.

Each field is listed with the values at which it has no effect. With such a value the field is ignored. With any other
value the request is rejected, and the error names the field.
"""

from typing import Any

IgnoredFields = dict[str, list[Any] | None]
ANY = None


def _always_ignored(names: str) -> IgnoredFields:
    """Fields that never change a reply, whatever their value."""
    return dict.fromkeys(names.split(), ANY)


TEXT_PART: IgnoredFields = _always_ignored("id index cache_control") | {"annotations": [[]]}
# Clients send earlier replies back with extra metadata. Chat templates drop the reasoning of earlier turns anyway.
MESSAGE: IgnoredFields = (
    _always_ignored("type id status timestamp cache_control provider_specific_fields")
    | _always_ignored("additional_kwargs response_metadata usage_metadata reasoning reasoning_content thinking_blocks")
    | {name: [[]] for name in ("annotations", "tool_calls", "invalid_tool_calls", "images", "files")}
    | {"refusal": [""]}
)
REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
STREAM_OPTIONS: IgnoredFields = _always_ignored("include_obfuscation") | {"continuous_usage_stats": [False]}
GENERATION = (
    _always_ignored("user metadata request_id cache_salt keep_alive spaces_between_special_tokens")
    | {name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "mirostat", "priority")}
    | {name: [1] for name in ("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p", "tfs_z")}
    | {name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "return_token_ids")}
    | {name: [[]] for name in ("stop_token_ids", "bad_words")}
    | {name: [{}] for name in ("logit_bias", "extra_body")}
    | {"best_of": [1], "skip_special_tokens": [True], "response_format": [{"type": "text"}]}
    | {"top_k": [0, -1], "max_tokens": [-1], "stop": [""]}  # supported fields; these values mean the default
)
COMPLETION = GENERATION | {"add_special_tokens": [True]}
CHAT = (
    GENERATION
    | _always_ignored("parallel_tool_calls safety_identifier prompt_cache_key prompt_cache_retention")
    | _always_ignored("prompt_cache_options")
    | {name: [False] for name in ("store", "echo", "add_special_tokens")}
    | {"logprobs": [False], "max_completion_tokens": [-1]}
    | {"modalities": [["text"]], "service_tier": ["auto", "default"], "verbosity": ["medium"]}
)
