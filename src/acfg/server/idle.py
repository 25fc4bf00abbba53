"""Fields of OpenAI's, vLLM's and their clients' that acfg lacks, each with the values at which it asks for nothing.

At those a field is dropped. At any other it is refused, by name.
"""

from typing import Any

Idle = dict[str, list[Any] | None]
ANY = None


def _labels(names: str) -> Idle:
    """These never change a reply."""
    return dict.fromkeys(names.split(), ANY)


TEXT_PART: Idle = _labels("id index cache_control") | {"annotations": [[]]}
# Clients send back what they were given, and what they noted on it. Chat templates drop earlier turns' reasoning.
MESSAGE: Idle = (
    _labels("type id status timestamp cache_control provider_specific_fields")
    | _labels("additional_kwargs response_metadata usage_metadata reasoning reasoning_content thinking_blocks")
    | {name: [[]] for name in ("annotations", "tool_calls", "invalid_tool_calls", "images", "files")}
    | {"refusal": [""]}
)
REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
STREAM_OPTIONS: Idle = _labels("include_obfuscation") | {"continuous_usage_stats": [False]}
SAMPLED = (
    _labels("user metadata request_id cache_salt keep_alive spaces_between_special_tokens")
    | {name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "mirostat", "priority")}
    | {name: [1] for name in ("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p", "tfs_z")}
    | {name: [False] for name in ("use_beam_search", "ignore_eos", "include_stop_str_in_output", "return_token_ids")}
    | {name: [[]] for name in ("stop_token_ids", "bad_words")}
    | {name: [{}] for name in ("logit_bias", "extra_body")}
    | {"best_of": [1], "skip_special_tokens": [True], "response_format": [{"type": "text"}]}
    | {"top_k": [0, -1], "max_tokens": [-1], "stop": [""]}  # acfg has these: the server's default then holds
)
COMPLETION = SAMPLED | {"add_special_tokens": [True]}
CHAT = (
    SAMPLED
    | _labels("parallel_tool_calls safety_identifier prompt_cache_key prompt_cache_retention include_reasoning")
    | _labels("prompt_cache_options")
    | {name: [False] for name in ("store", "echo", "add_special_tokens", "continue_final_message")}
    | {"logprobs": [False], "max_completion_tokens": [-1]}
    | {"modalities": [["text"]], "service_tier": ["auto", "default"], "verbosity": ["medium"]}
    | {"reasoning_effort": ["none"], "add_generation_prompt": [True]}
)
