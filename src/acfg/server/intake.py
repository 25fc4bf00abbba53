"""Validates a request and turns it into work for the engine, so that a bad request is never queued."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

from acfg.errors import SettingError, TooLongError
from acfg.method import user_code
from acfg.method.builtin import NegativePrompt
from acfg.method.guidance import Guidance
from acfg.method.options import OPTIONS
from acfg.models import Model, check_chat
from acfg.models.model import capped_length, check_same_vocabulary, with_template_kwargs
from acfg.sampling.choosing import DEFAULT, Sampler, check_applicable, choose, name_of, sampler_of
from acfg.sampling.plan import check_layout, settings_for, weak_length
from acfg.sampling.prompts import Layout, check_size, check_suffix, make_layout
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import Pair, encode_pair
from acfg.scoring.scorer import Scorer
from acfg.server.bodies import ChatBody, CompletionBody, GenerationBody, GuidanceBody, Message, ScoreBody
from acfg.server.config import (
    MAX_ANSWERS,
    MAX_POST_STEPS,
    MAX_SCORED_TOKENS,
    MAX_STEPS_PER_TOKEN,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    Config,
)
from acfg.server.errors import ApiError
from acfg.settings import (
    APPROXIMATIONS,
    BUILT_IN_SAMPLERS,
    CACHES_SUPPORTING,
    EDITING,
    PARALLEL_RULES,
    STEP_COUNT_SETTINGS,
    Settings,
)
from acfg.util.checks import check_choice, check_text, is_ids
from acfg.util.logs import warn_once

SPECIAL_TOKEN_WARNING = (
    "a completion's prompt contains a special token, which is read as plain text. If clients apply the chat template "
    "themselves, start the server with --parse-special-tokens"
)


@contextmanager
def _as_bad_request(body: GuidanceBody, param: str | None = None) -> Iterator[None]:
    """Turn a ValueError into a 400 response about `param`, or else about the request's field that caused it."""
    try:
        yield
    except ValueError as error:
        if param is None and isinstance(error, SettingError) and error.setting in body.model_fields_set:
            param = error.setting
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        raise ApiError(400, str(error), param, code) from None


class Intake:
    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config, self.name = copy(model), config, config.name or model.name
        self.model._weak_prompt_limit = config.max_prompt_tokens
        self.max_answers = min(MAX_ANSWERS, config.max_queue)
        for weak in config.menu.values.get("weak_model", ()):
            check_same_vocabulary(model, weak)
        self.samplers = {name: choose(name, {}) for name in BUILT_IN_SAMPLERS}
        for sampler in reversed(config.samplers):  # if a sampler is listed twice, its first options win
            self.samplers[name_of(sampler.function)] = sampler
        settings_for(model, Settings.of(config.sampler))  # raises at start-up if the defaults are invalid

    def for_request(self, body: ChatBody | ScoreBody) -> "Intake":
        """A copy whose model uses the request's chat template variables."""
        other, variables = copy(self), body.chat_template_kwargs or {}
        if isinstance(body, ChatBody) and (effort := body.reasoning_effort):
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        with _as_bad_request(body):
            other.model = with_template_kwargs(self.model, variables)
        return other

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has {self.name!r}, not {name!r:.200}", "model", "model_not_found")

    def guidance(self, body: GuidanceBody) -> Guidance | None:
        self.check_name(body.model)
        chosen = {name: value for name in OPTIONS if (value := getattr(body, name)) is not None}
        if isinstance(body.negative_prompt, list):
            chosen["negative_prompt"] = [x.plain() if isinstance(x, Message) else x for x in body.negative_prompt]
        if body.weak_model is not None:
            chosen["weak_model"] = self._find_weak_model(body.weak_model)
        for name, value in (body.options or {}).items():
            # A string could name a file or a model to load, so only strings given to `acfg serve` are allowed.
            if isinstance(value, str) and value not in self.config.menu.values.get(name, ()):
                raise ApiError(400, f"options.{name:.80} must be a number, or text that this server lists", "options")
        try:
            with _as_bad_request(body), user_code.track_call():  # this runs the constructor of a user's class
                return self.config.menu.build(body.guidance, (body.options or {}) | chosen)
        except SystemExit:
            raise ApiError(500, "the guidance's constructor raised SystemExit") from None

    def _check_block_settings(self, body: GenerationBody | ScoreBody) -> None:
        """Limit `block` and `post_steps`, which add work that `--max-tokens` does not limit."""
        if not self.model.block:
            return
        limits = {"block": max(self.config.max_tokens, self.model.block), "post_steps": MAX_POST_STEPS}
        for name, limit in limits.items():
            limit = max(limit, self.config.sampler.get(name, 0))
            if (getattr(body, name, None) or 0) > limit:
                raise ApiError(400, f"{name} is above this server's limit of {limit}", name)

    def _find_weak_model(self, name: str) -> Model:
        offered = {model.name: model for model in self.config.menu.values.get("weak_model", ())}
        if name not in offered:
            raise ApiError(400, f"weak_model must be one that this server was started with: {[*offered]}", "weak_model")
        return offered[name]

    def _checked_weak_length(
        self, body: GuidanceBody, layout: Layout, guidance: Guidance | None, settings: Settings
    ) -> int:
        """Validate the layout, and return the length of a negative prompt's unconditional pass.

        Return 0 for other guidances: no other built-in one has an unconditional pass that is longer than the canvas.
        """
        at_fault = (
            "negative_prompt"
            if isinstance(guidance, NegativePrompt)
            else "context"
            if guidance and guidance.row_fields
            else None
        )
        with _as_bad_request(body, at_fault):
            check_layout(self.model, layout, [guidance], settings)
            if not isinstance(guidance, NegativePrompt):
                return 0
            tokens, rest = weak_length(self.model, layout, guidance), len(layout.ids) - layout.answer.start
            _check_token_limit("the negative prompt", tokens - rest, self.config.max_prompt_tokens)
            return tokens

    def chat(self, body: ChatBody) -> list[Denoising]:
        guidance, settings = self.guidance(body), self._build_settings(body, chat=True, prompts=1)
        self._check_tools(body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if body.logprobs and not body.include_reasoning:
            raise ApiError(400, "logprobs would show the reasoning, which include_reasoning leaves out", "logprobs")
        with _as_bad_request(body, "messages"):
            check_chat(self.model, self.config.chat, "use /v1/completions")
            top_logprobs = body.top_logprobs if body.logprobs else None
            messages = [message.plain() for message in body.messages]
            return self._build_sequences(body, self._encode_messages(body), messages, guidance, settings, top_logprobs)

    def _encode_messages(self, body: ChatBody) -> list[int]:
        continues, opens_turn = body.continue_final_message, body.add_generation_prompt
        if continues and opens_turn:
            raise ApiError(
                400, "continue_final_message and add_generation_prompt cannot both be true", "add_generation_prompt"
            )
        if continues is None and opens_turn is not None:
            continues = False
        check_size(messages := [message.plain() for message in body.messages])
        return self.model.tokenizer.encode_chat(
            messages, continue_final_message=continues, add_generation_prompt=opens_turn is not False
        )

    def _check_tools(self, body: ChatBody) -> None:
        for tools_field, choice_field in (("tools", "tool_choice"), ("functions", "function_call")):
            if getattr(body, choice_field) not in ("none", "auto"):
                message = f"{choice_field}: acfg cannot call tools, so this must be none or auto"
                raise ApiError(400, message, choice_field)
            if getattr(body, tools_field) and getattr(body, choice_field) == "auto" and not self.config.ignore_tools:
                advice = f"set {choice_field} to none, or start the server with --ignore-tools"
                message = f"{tools_field}: acfg cannot call tools. For a reply without them, {advice}"
                raise ApiError(400, message, tools_field)

    def completion(self, body: CompletionBody) -> list[Denoising]:
        prompts = prompts_of(body)
        guidance, settings = self.guidance(body), self._build_settings(body, chat=False, prompts=len(prompts))
        if body.echo and body.logprobs is not None:
            cause = "a diffusion model has no left-to-right log-probabilities for a prompt"
            message = f"logprobs cannot be used with echo: {cause}. For likelihoods, use /v1/score"
            raise ApiError(400, message, "logprobs")
        with _as_bad_request(body, "prompt"):
            pairs = [(p, p if isinstance(p, str) else None) for p in map(self._parse_special_tokens, prompts)]
            return [each for p in pairs for each in self._build_sequences(body, *p, guidance, settings, body.logprobs)]

    def _parse_special_tokens(self, prompt: Any) -> Any:
        """Encode a prompt to which the client has already applied the chat template, if the server allows that."""
        if not isinstance(prompt, str) or not self.model.tokenizer.contains_special_token(prompt):
            return prompt
        if not self.config.parse_special_tokens:
            warn_once(SPECIAL_TOKEN_WARNING)
            return prompt
        check_size(prompt)
        return self.model.tokenizer.encode_with_specials(prompt)

    def pairs(self, body: ScoreBody, guidance: Guidance | None) -> list[Pair]:
        if len(body.choices) > self.max_answers:
            raise ApiError(400, f"a request may score at most {self.max_answers} choices", "choices")
        given, row = (body.context, {}) if body.prompt is None else (body.prompt, {"context": body.context})
        context = given if isinstance(given, str) else [x.plain() if isinstance(x, Message) else x for x in given]
        with _as_bad_request(body):
            check_text("suffix", body.suffix)
            check_suffix(self.model, body.suffix)
        self._check_block_settings(body)
        pairs, settings = [], Settings(block=body.block or self.config.sampler.get("block"))
        for choice in body.choices:
            with _as_bad_request(body, "choices"):
                pairs.append(pair := encode_pair(self.model, context, choice, body.chat, body.suffix, row))
                _check_token_limit("a choice", len(pair.answer), self.config.max_tokens)
            with _as_bad_request(body, "context"):
                context_tokens = len(pair.context) + len(self.model.tokenizer.encode(body.suffix))
                _check_token_limit("the context", context_tokens, self.config.max_prompt_tokens)
            self._checked_weak_length(body, pair.layout(self.model), guidance, settings)
        if sum(len(pair.answer) for pair in pairs) * body.samples > MAX_SCORED_TOKENS:
            raise ApiError(400, f"the choices' tokens times samples may be at most {MAX_SCORED_TOKENS:,}", "samples")
        return pairs

    def scorer(self, body: ScoreBody, guidance: Guidance | None, batch_tokens: int) -> Scorer:
        defaults = self.config.sampler if self.model.block else {}
        seed = self._choose_seed(body, is_sampled=False)
        options = {"block": body.block or defaults.get("block"), "exact_cache": defaults.get("exact_cache", True)}
        with _as_bad_request(body):
            return Scorer(self.model, [guidance], body.samples, seed, batch_tokens=batch_tokens, **options)

    def _build_sequences(
        self,
        body: GenerationBody,
        prompt: Any,
        text: Any,
        guidance: Guidance | None,
        settings: Settings,
        top_logprobs: int | None,
    ) -> list[Denoising]:
        shortest = make_layout(
            self.model, prompt, replace(settings, length=1), body.model_dump(include={"context"}, exclude_none=True)
        )
        shortest = replace(shortest, chat=bool(settings.chat), prompt=text)
        _check_token_limit("the prompt", len(shortest.ids) - 1, self.config.max_prompt_tokens)
        longest_pass = max(len(shortest.ids), self._checked_weak_length(body, shortest, guidance, settings))
        if self.model.block and longest_pass > len(shortest.ids):  # add the masks that fill the last block
            longest_pass = min(longest_pass + (settings.block or self.model.block) - 1, self.model.max_length)
        settings = replace(settings, length=self._choose_length(body, room=self.model.max_length - longest_pass + 1))
        layout = shortest.with_length(self.model, settings.length or 0)
        self._checked_weak_length(body, layout, guidance, settings)
        return [Denoising(self.model, layout, guidance, settings, k, None, top_logprobs) for k in range(settings.n)]

    def _build_settings(self, body: GenerationBody, chat: bool, prompts: int) -> Settings:
        if prompts * body.n > self.max_answers:
            raise ApiError(400, f"a request may ask for at most {self.max_answers} answers: prompts times n", "n")
        self._check_block_settings(body)
        requested = body.model_dump(include=body.model_fields_set & Settings.__dataclass_fields__.keys() - {"logprobs"})
        if body.ignore_eos:
            requested["stop_at_eos"] = False
        if body.stop is not None:
            requested["stop"] = [body.stop] if isinstance(body.stop, str) else [text for text in body.stop if text]
            if len(requested["stop"]) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in requested["stop"]):
                raise ApiError(400, f"stop allows at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", "stop")
            if chat and self.config.chat:  # keep the server's stop strings, which end a plain-text template's turns
                requested["stop"] += self.config.sampler.get("stop", [])
        # A request's `speed` overrides the server's approximations, and its `cache` the server's cache options.
        overridden = APPROXIMATIONS if "speed" in requested else CACHES_SUPPORTING if "cache" in requested else ()
        defaults = {name: value for name, value in self.config.sampler.items() if name not in overridden}
        scheduled, parallel = requested.keys() & {"steps", "schedule"}, requested.keys() & set(PARALLEL_RULES)
        if requested.keys() & set(STEP_COUNT_SETTINGS):
            others = STEP_COUNT_SETTINGS if "edit_threshold" in requested else (*STEP_COUNT_SETTINGS, *EDITING)
            defaults = {name: value for name, value in defaults.items() if name not in others}
        if self.model.block and parallel <= {"threshold"}:  # a block model can combine threshold and steps
            scheduled = set()
        if scheduled and parallel:
            message = f"{min(scheduled)} does not apply with {min(parallel)}, which replaces it"
            raise ApiError(400, message, min(scheduled))
        if scheduled or parallel:
            defaults |= dict.fromkeys(PARALLEL_RULES)
        options = defaults | requested | {"chat": chat}
        options["seed"] = self._choose_seed(body, is_sampled=bool(options.get("temperature")))
        with _as_bad_request(body):
            settings = Settings.of(options | {"sampler": self._choose_sampler(body), "sampler_options": None})
            settings_for(self.model, settings)
            # The default sampler skips steps that would unmask nothing. Other samplers may run every step.
            limit = max(MAX_STEPS_PER_TOKEN * self.config.max_tokens, self.config.sampler.get("steps", 0))
            if sampler_of(settings) is not DEFAULT and (settings.steps or 0) > limit:
                raise SettingError(f"steps is above this server's limit of {limit}", "steps")
        return settings

    def _choose_sampler(self, body: GenerationBody) -> Sampler:
        """Choose a built-in sampler or one given to `acfg serve`. A request can never load code."""
        name = name_of([*self.config.samplers, DEFAULT][0].function) if body.sampler is None else body.sampler
        check_choice("sampler", name, list(self.samplers))
        sampler, options = self.samplers[name], body.sampler_options or {}
        check_applicable([sampler], options)
        for option, value in options.items():
            listed = [each.options.get(option) for each in self.config.samplers]
            is_safe_text = value in listed or (sampler.is_built_in and option == "variant")
            if isinstance(value, str) and not is_safe_text:  # a string could name a file to load
                raise SettingError(f"{option:.80} must be a number, or text that this server lists", "sampler_options")
            if sampler.is_built_in and option in ("particles", "depth") and value * body.n > self.max_answers:  # type: ignore[operator]
                raise SettingError(f"{option} times n may be at most {self.max_answers}", "sampler_options")
        return choose(sampler, options)

    def _choose_seed(self, body: GuidanceBody, is_sampled: bool) -> int:
        """As in other servers, -1 asks for a new seed each time."""
        seed = self.config.sampler.get("seed", -1 if is_sampled else 0) if body.seed is None else body.seed
        return secrets.randbits(63) if seed == -1 else seed

    def _choose_length(self, body: GenerationBody, room: int) -> int:
        """Choose the answer's length, which must be known in advance. `room` is the context left after the prompt."""
        caps = [cap for name in ("max_tokens", "max_completion_tokens") if (cap := getattr(body, name, None))]
        limit = min([self.config.max_tokens, *caps])
        if body.length and body.length > limit:
            limit_name = "the request's max_tokens" if limit < self.config.max_tokens else "this server's limit"
            raise ApiError(400, f"length is {body.length}, above {limit_name} of {limit}", "length")
        if body.length:
            return body.length
        if caps and min(caps) <= min(limit, room):
            return capped_length(self.model, min(caps))
        return min(self.config.sampler.get("length", self.model.default_length), limit, room)


def prompts_of(body: CompletionBody) -> list[Any]:
    prompts = [body.prompt] if isinstance(body.prompt, str) or is_ids(body.prompt) else body.prompt
    if body.prompt == [] or not all(isinstance(prompt, str) or is_ids(prompt) for prompt in prompts):
        raise ApiError(400, "prompt must be text, a list of ids, or a list of either", "prompt")
    return prompts


def _check_token_limit(what: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise TooLongError(f"{what} is too long: {tokens} tokens exceed this server's limit of {limit}")
