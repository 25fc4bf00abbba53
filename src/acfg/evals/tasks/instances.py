"""Converts the harness's request objects to ours, and our answers to its responses."""

from typing import Any

from acfg.evals.spec import Spec
from acfg.evals.tasks.task import Request
from acfg.settings import DIFFUSION_LENGTH

LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens", "max_length")
# Spec of autoregressive decoding, with the values at which they have no effect.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "skip_special_tokens": True}


def to_request(instance: Any, spec: Spec, chats: dict[str, Any], greedy: bool, sample: int = 0) -> Request:
    """`chats` maps the contexts that came from a chat template back to their messages."""
    context, *rest = instance.args
    if instance.request_type == "loglikelihood_rolling":
        return Request("rolling", context, spec.scoring())
    prompt = chats.get(context, context)
    if instance.request_type == "loglikelihood":
        return Request("likelihood", prompt, spec.scoring(), answer=rest[0], greedy=greedy)
    return Request("generation", prompt, _sampler_settings(dict(rest[0])) | {"seed": spec.seed}, sample=sample)


def to_response(request_type: str, answer: dict[str, Any]) -> Any:
    if request_type == "loglikelihood":
        return answer.get("value", 0.0), answer.get("greedy", False)
    return answer["text" if request_type == "generate_until" else "value"]


def _sampler_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    until = arguments.pop("until", None) or []
    lengths = [int(length) for key in LENGTH_KEYS if (length := arguments.pop(key, None))]
    settings: dict[str, Any] = {
        "length": [*lengths, DIFFUSION_LENGTH][0],
        "stop": [until] if isinstance(until, str) else [s for s in until if s],
    }
    do_sample = arguments.pop("do_sample", None)
    temperature = float(arguments.pop("temperature", 1 if do_sample else 0))
    filters = {name: value for name in ("top_k", "top_p") if (value := arguments.pop(name, None)) and value > 0}
    if temperature and do_sample is not False:
        settings |= {"temperature": temperature, **filters}
    for name, value in arguments.items():
        if value not in (None, NEUTRAL.get(name)):
            raise ValueError(f"the task asks for generation with {name}={value!r}, which acfg does not support")
    return settings
