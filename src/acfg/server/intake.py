"""Validates a request and turns it into work for the engine, so that a bad request is never queued."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

from acfg import settings as groups
from acfg.constraints.constraint import is_compiled
from acfg.errors import SettingError, TooLongError, check_choice, check_text, is_ids, warn_once
from acfg.method import user_code
from acfg.method.builtin import NegativePrompt
from acfg.method.guidance import Guidance
from acfg.method.importing import code_name
from acfg.method.options import OPTIONS
from acfg.models.model import Model
from acfg.sampling.choosing import DEFAULT, Sampler, check_applicable, choose, sampler_of
from acfg.sampling.plan import check_layout, settings_for, weak_length
from acfg.sampling.prompts import Layout, check_size, check_suffix, make_layout
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import encode_pair
from acfg.scoring.scorer import Scorer
from acfg.server.bodies import ChatBody, CompletionBody, GenerationBody, GuidanceBody, ScoreBody, plain
from acfg.server.config import MAX_ANSWERS, Config
from acfg.server.replies import ApiError
from acfg.settings import BUILT_IN_SAMPLERS, Settings

MAX_SCORED_TOKENS = 2**22  # the choices' tokens times samples. All of them are planned before scoring starts
MAX_POST_STEPS = 64
MAX_STEPS_PER_TOKEN = 4  # a sampler other than the default may take this many steps times --max-tokens
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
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
        if param is None and isinstance(error, SettingError):
            names = error.setting, *(["response_format"] if error.setting == "json_schema" else [])
            param = next((name for name in names if name in body.model_fields_set), None)
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        raise ApiError(400, str(error), param, code) from None


class Intake:
    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config, self.name = copy(model), config, config.name or model.name
        self.model.weak_prompt_limit = config.max_prompt_tokens
        self.max_answers = min(MAX_ANSWERS, config.max_queue)
        self.weak_models = {weak.name: weak for weak in config.menu.values.get("weak_model", ())}
        for weak in self.weak_models.values():
            model.check_same_vocabulary(weak)
        self.samplers = {name: choose(name, {}) for name in BUILT_IN_SAMPLERS}
        for sampler in reversed(config.samplers):  # if a sampler is listed twice, its first options win
            self.samplers[code_name(sampler.function)] = sampler
        settings_for(model, Settings.of(config.sampler))  # raises at start-up if the defaults are invalid

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has {self.name!r}, not {name!r:.200}", "model", "model_not_found")

    def chat(self, body: ChatBody) -> list[Denoising]:
        variables = body.chat_template_kwargs or {}
        if effort := body.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        with _as_bad_request(body):
            model = self.model.with_template_kwargs(variables)
            guidance, settings = self._guidance(body), self._settings(body, chat=True, prompts=1)
        self._check_chat_fields(body)
        continues, opens_turn, messages = body.continue_final_message, body.add_generation_prompt, plain(body.messages)
        if continues is None and opens_turn is not None:
            continues = False
        with _as_bad_request(body, "messages"):
            model.check_chat(self.config.chat, "use /v1/completions")
            check_size(messages)
            ids = model.tokenizer.encode_chat(
                messages, continue_final_message=continues, add_generation_prompt=opens_turn is not False
            )
            return self._sequences(model, body, ids, guidance, settings)

    def _check_chat_fields(self, body: ChatBody) -> None:
        for tools, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            if getattr(body, choice) not in ("none", "auto"):
                raise ApiError(400, f"{choice}: acfg cannot call tools, so this must be none or auto", choice)
            if getattr(body, tools) and getattr(body, choice) == "auto" and not self.config.ignore_tools:
                advice = f"set {choice} to none, or start the server with --ignore-tools"
                raise ApiError(400, f"{tools}: acfg cannot call tools. For a reply without them, {advice}", tools)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if body.logprobs and not body.include_reasoning:
            raise ApiError(400, "logprobs would show the reasoning, which include_reasoning leaves out", "logprobs")
        if body.continue_final_message and body.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(400, message, "add_generation_prompt")

    def completion(self, body: CompletionBody) -> list[Denoising]:
        prompts = prompts_of(body)
        with _as_bad_request(body):
            guidance, settings = self._guidance(body), self._settings(body, chat=False, prompts=len(prompts))
        if body.echo and body.logprobs is not None:
            cause = "a diffusion model has no left-to-right log-probabilities for a prompt"
            message = f"logprobs cannot be used with echo: {cause}. For likelihoods, use /v1/score"
            raise ApiError(400, message, "logprobs")
        with _as_bad_request(body, "prompt"):
            prompts = [self._parse_special_tokens(prompt) for prompt in prompts]
            return [each for p in prompts for each in self._sequences(self.model, body, p, guidance, settings)]

    def _parse_special_tokens(self, prompt: Any) -> Any:
        """Encode a prompt to which the client has already applied the chat template, if the server allows that."""
        if not isinstance(prompt, str) or not self.model.tokenizer.contains_special_token(prompt):
            return prompt
        if not self.config.parse_special_tokens:
            warn_once(SPECIAL_TOKEN_WARNING)
            return prompt
        check_size(prompt)
        return self.model.tokenizer.encode_with_specials(prompt)

    def score(self, body: ScoreBody, batch_tokens: int) -> tuple[Guidance | None, Iterator[Any]]:
        """The request's guidance, and an iterator that scores one batch at a time."""
        if len(body.choices) > self.max_answers:
            raise ApiError(400, f"a request may score at most {self.max_answers} choices", "choices")
        with _as_bad_request(body):
            model, guidance = self.model.with_template_kwargs(body.chat_template_kwargs), self._guidance(body)
            check_text("suffix", body.suffix)
            check_suffix(model, body.suffix)
        self._check_block_settings(body)
        context, row = (body.context, {}) if body.prompt is None else (body.prompt, {"context": body.context})
        defaults = self.config.sampler if model.block else {}
        pairs, block = [], body.block or defaults.get("block")
        for choice in body.choices:
            with _as_bad_request(body, "choices"):
                pairs.append(pair := encode_pair(model, plain(context), choice, body.chat, body.suffix, row))
                _check_token_limit("a choice", len(pair.answer), self.config.max_tokens)
            with _as_bad_request(body, "context"):
                context_tokens = len(pair.context) + len(model.tokenizer.encode(body.suffix))
                _check_token_limit("the context", context_tokens, self.config.max_prompt_tokens)
                self._longest_pass(model, body, pair.layout(model), guidance, Settings(block=block))
        if sum(len(pair.answer) for pair in pairs) * body.samples > MAX_SCORED_TOKENS:
            raise ApiError(400, f"the choices' tokens times samples may be at most {MAX_SCORED_TOKENS:,}", "samples")
        options = {"batch_tokens": batch_tokens, "block": block, "exact_cache": defaults.get("exact_cache", True)}
        with _as_bad_request(body):
            scorer = Scorer(model, [guidance], body.samples, self._choose_seed(body, is_sampled=False), **options)
        return guidance, scorer.score_batches(enumerate(pairs))

    def _guidance(self, body: GuidanceBody) -> Guidance | None:
        self.check_name(body.model)
        chosen = {name: value for name in OPTIONS if (value := getattr(body, name)) is not None}
        if body.negative_prompt is not None:
            chosen["negative_prompt"] = plain(body.negative_prompt)
        if body.weak_model is not None:
            if body.weak_model not in self.weak_models:
                message = f"weak_model must be one that this server was started with: {[*self.weak_models]}"
                raise ApiError(400, message, "weak_model")
            chosen["weak_model"] = self.weak_models[body.weak_model]
        for name, value in (body.options or {}).items():
            # A string could name a file or a model to load, so only strings given to `acfg serve` are allowed.
            if isinstance(value, str) and value not in self.config.menu.values.get(name, ()):
                raise ApiError(400, f"options.{name:.80} must be a number, or text that this server lists", "options")
        try:
            with user_code.track_call():  # this runs the constructor of a user's class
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

    def _longest_pass(
        self, model: Model, body: GuidanceBody, layout: Layout, guidance: Guidance | None, settings: Settings
    ) -> int:
        """Validate the layout. Of the built-in guidances, only a negative prompt makes a pass that is longer."""
        if not isinstance(guidance, NegativePrompt):
            with _as_bad_request(body, "context" if guidance and guidance.row_fields else None):
                check_layout(model, layout, [guidance], settings)
            return len(layout.ids)
        with _as_bad_request(body, "negative_prompt"):
            check_layout(model, layout, [guidance], settings)
            tokens, rest = weak_length(model, layout, guidance), len(layout.ids) - layout.answer.start
            _check_token_limit("the negative prompt", tokens - rest, self.config.max_prompt_tokens)
        return max(tokens, len(layout.ids))

    def _sequences(
        self, model: Model, body: ChatBody | CompletionBody, prompt: Any, guidance: Guidance | None, settings: Settings
    ) -> list[Denoising]:
        """The sequences for one prompt. A chat's prompt is the ids of its messages."""
        row = body.model_dump(include={"context"}, exclude_none=True)
        shortest = make_layout(model, prompt, replace(settings, length=1), row)
        if isinstance(body, ChatBody):
            shortest = replace(shortest, chat=True, prompt=plain(body.messages))
            top_logprobs = body.top_logprobs if body.logprobs else None
        else:
            top_logprobs = body.logprobs
        _check_token_limit("the prompt", len(shortest.ids) - 1, self.config.max_prompt_tokens)
        unconstrained = replace(settings, json_schema=None, regex=None)  # since no match fits in one token
        longest_pass = self._longest_pass(model, body, shortest, guidance, unconstrained)
        if model.block and longest_pass > len(shortest.ids):  # add the masks that fill the last block
            longest_pass = min(longest_pass + (settings.block or model.block) - 1, model.max_length)
        length = self._choose_length(body, room=model.max_length - longest_pass + 1)
        layout, settings = shortest.with_length(model, length), replace(settings, length=length)
        self._longest_pass(model, body, layout, guidance, settings)
        return [Denoising(model, layout, guidance, settings, k, None, top_logprobs) for k in range(settings.n)]

    def _settings(self, body: GenerationBody, chat: bool, prompts: int) -> Settings:
        if prompts * body.n > self.max_answers:
            raise ApiError(400, f"a request may ask for at most {self.max_answers} answers: prompts times n", "n")
        self._check_block_settings(body)
        requested = body.model_dump(include=body.model_fields_set & Settings.__dataclass_fields__.keys() - {"logprobs"})
        requested |= self._requested_constraint(body)
        if body.ignore_eos:
            requested["stop_at_eos"] = False
        if body.stop is not None:
            requested["stop"] = [body.stop] if isinstance(body.stop, str) else [text for text in body.stop if text]
            if len(requested["stop"]) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in requested["stop"]):
                raise ApiError(400, f"stop allows at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", "stop")
            if chat and self.config.chat:  # keep the server's stop strings, which end a plain-text template's turns
                requested["stop"] += self.config.sampler.get("stop", [])
        options = self._defaults_beside(set(requested)) | requested | {"chat": chat}
        options["seed"] = self._choose_seed(
            body, is_sampled=bool(options.get("temperature")) or self.model.runner.has_noise
        )
        settings = Settings.of(options | {"sampler": self._choose_sampler(body), "sampler_options": None})
        settings_for(self.model, settings)
        # The default sampler skips steps that would unmask nothing. Other samplers may run every step.
        limit = max(MAX_STEPS_PER_TOKEN * self.config.max_tokens, self.config.sampler.get("steps", 0))
        if sampler_of(settings) is not DEFAULT and (settings.steps or 0) > limit:
            raise SettingError(f"steps is above this server's limit of {limit}", "steps")
        return settings

    def _requested_constraint(self, body: GenerationBody) -> dict[str, Any]:
        """The request's schema or pattern, which replaces the server's."""
        schema, wanted = body.json_schema, body.response_format
        if wanted and wanted.type != "text":
            if schema is not None or (wanted.type == "json_schema") != bool(wanted.json_schema):
                raise ApiError(400, "response_format needs one json_schema, and that type", "response_format")
            schema = wanted.json_schema.value if wanted.json_schema else {"type": "object"}
        is_given = wanted or schema is not None or body.regex is not None
        return {"json_schema": schema, "regex": body.regex} if is_given else {}

    def uncompiled(self, body: GenerationBody) -> tuple[str, str] | None:
        """The request's schema or pattern, unless it is compiled already."""
        with _as_bad_request(body):
            source = Settings(**self._requested_constraint(body)).constraint
        return None if source is None or is_compiled(self.model, source) else source

    def _defaults_beside(self, requested: set[str]) -> dict[str, Any]:
        """The server's settings, without those that the requested ones replace."""
        replaced = set(groups.APPROXIMATIONS if "speed" in requested else ())
        if "cache" in requested:
            replaced.update(groups.CACHES_SUPPORTING)
        if requested.intersection(groups.STEP_COUNT_SETTINGS):
            replaced.update(groups.STEP_COUNT_SETTINGS, () if "edit_threshold" in requested else groups.EDITING)
        defaults = {name: value for name, value in self.config.sampler.items() if name not in replaced}
        scheduled, parallel = requested & {"steps", "schedule"}, requested.intersection(groups.PARALLEL_RULES)
        if self.model.block and parallel <= {"threshold"}:  # a block model can combine threshold and steps
            scheduled = set()
        if scheduled and parallel:
            name = min(scheduled)
            raise ApiError(400, f"{name} does not apply with {min(parallel)}, which replaces it", name)
        return defaults | dict.fromkeys(groups.PARALLEL_RULES if scheduled or parallel else ())

    def _choose_sampler(self, body: GenerationBody) -> Sampler:
        """Choose a built-in sampler or one given to `acfg serve`. A request can never load code."""
        name = code_name([*self.config.samplers, DEFAULT][0].function) if body.sampler is None else body.sampler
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
            return self.model.capped_length(min(caps))
        return min(self.config.sampler.get("length", self.model.default_length), limit, room)


def prompts_of(body: CompletionBody) -> list[Any]:
    prompts = [body.prompt] if isinstance(body.prompt, str) or is_ids(body.prompt) else body.prompt
    if body.prompt == [] or not all(isinstance(prompt, str) or is_ids(prompt) for prompt in prompts):
        raise ApiError(400, "prompt must be text, a list of ids, or a list of either", "prompt")
    return prompts


def _check_token_limit(what: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise TooLongError(f"{what} is too long: {tokens} tokens exceed this server's limit of {limit}")
