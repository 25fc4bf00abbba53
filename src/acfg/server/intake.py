"""From a request to the work that answers it. Whatever can be wrong with it is found here, before it is queued."""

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
from acfg.server.bodies import ChatBody, CompletionBody, Guided, Message, Sampled, ScoreBody
from acfg.server.config import (
    MAX_ANSWERS,
    MAX_POST_STEPS,
    MAX_SCORED,
    MAX_STEPS_A_TOKEN,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    Config,
)
from acfg.server.errors import ApiError
from acfg.settings import APPROXIMATIONS, BUILT_IN_SAMPLERS, CACHES_TAKING, EDITING, PACES, PARALLEL_RULES, Settings
from acfg.util.checks import check_choice, check_text, is_ids
from acfg.util.logs import warn_once

SPELLS_SPECIAL = (
    "a completion's prompt spells a special token, which is read as plain text. If clients apply the chat template "
    "themselves, start the server with --parse-special-tokens"
)


@contextmanager
def _refusing(body: Guided, param: str | None = None) -> Iterator[None]:
    """A ValueError becomes a 400 about `param`, or else about the request's own setting that is at fault."""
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
        self.most_answers = min(MAX_ANSWERS, config.max_queue)
        for weak in config.menu.values.get("weak_model", ()):
            check_same_vocabulary(model, weak)
        self.samplers = {name: choose(name, {}) for name in BUILT_IN_SAMPLERS}
        for sampler in reversed(config.samplers):  # of several settings of one, the first is its default
            self.samplers[name_of(sampler.function)] = sampler
        settings_for(model, Settings.of(config.sampler))

    def for_request(self, body: ChatBody | ScoreBody) -> "Intake":
        """With the request's variables for the chat template."""
        other = copy(self)
        with _refusing(body):
            other.model = with_template_kwargs(self.model, body.chat_template_kwargs)
        return other

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has {self.name!r}, not {name!r:.200}", "model", "model_not_found")

    def guidance(self, body: Guided) -> Guidance | None:
        self.check_name(body.model)
        chosen = {name: value for name in OPTIONS if (value := getattr(body, name)) is not None}
        if isinstance(body.negative_prompt, list):
            chosen["negative_prompt"] = [x.plain() if isinstance(x, Message) else x for x in body.negative_prompt]
        if body.weak_model is not None:
            chosen["weak_model"] = self._weak_model(body.weak_model)
        for name, value in (body.options or {}).items():
            # Text could be taken for a file or a model to load, so a request may only repeat the operator's.
            if isinstance(value, str) and value not in self.config.menu.values.get(name, ()):
                raise ApiError(400, f"options.{name:.80} must be a number, or text that this server lists", "options")
        try:
            with _refusing(body), user_code.watched():  # this runs the constructor of a user's class
                return self.config.menu.build(body.guidance, (body.options or {}) | chosen)
        except SystemExit:
            raise ApiError(500, "the guidance's constructor raised SystemExit") from None

    def _check_block_settings(self, body: Sampled | ScoreBody) -> None:
        """Masks complete the last block, and editing goes on after it is full: neither is within `--max-tokens`."""
        limits = {"block": max(self.config.max_tokens, self.model.block or 0), "post_steps": MAX_POST_STEPS}
        for name, limit in limits.items() if self.model.block else ():
            limit = max(limit, self.config.sampler.get(name, 0))
            if (getattr(body, name, None) or 0) > limit:
                raise ApiError(400, f"{name} is above this server's limit of {limit}", name)

    def _weak_model(self, name: str) -> Model:
        offered = {model.name: model for model in self.config.menu.values.get("weak_model", ())}
        if name not in offered:
            raise ApiError(400, f"weak_model must be one that this server was started with: {[*offered]}", "weak_model")
        return offered[name]

    def _checked_weak_length(self, body: Guided, layout: Layout, guidance: Guidance | None, settings: Settings) -> int:
        """The tokens in a negative prompt's weak pass. No other built-in's is longer than the canvas."""
        with _refusing(body, "negative_prompt" if body.negative_prompt is not None else None):
            check_layout(self.model, layout, [guidance], settings)
            if not isinstance(guidance, NegativePrompt):
                return 0
            tokens, rest = weak_length(self.model, layout, guidance), len(layout.ids) - layout.answer.start
            _check_size("the negative prompt", tokens - rest, self.config.max_prompt_tokens)
            return tokens

    def chat(self, body: ChatBody) -> list[Denoising]:
        guidance, settings = self.guidance(body), self._settings(body, chat=True, prompts=1)
        self._check_tools(body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        with _refusing(body, "messages"):
            check_chat(self.model, self.config.chat, "use /v1/completions")
            messages = [message.plain() for message in body.messages]
            return self._sequences(body, messages, guidance, settings, body.top_logprobs if body.logprobs else None)

    def _check_tools(self, body: ChatBody) -> None:
        for offer, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            if getattr(body, choice) not in ("none", "auto"):
                raise ApiError(400, f"{choice}: acfg cannot call tools, so this must be none or auto", choice)
            if getattr(body, offer) and getattr(body, choice) == "auto" and not self.config.ignore_tools:
                advice = f"set {choice} to none, or start the server with --ignore-tools"
                raise ApiError(400, f"{offer}: acfg cannot call tools. For a reply without them, {advice}", offer)

    def completion(self, body: CompletionBody) -> list[Denoising]:
        prompts = prompts_of(body)
        guidance, settings = self.guidance(body), self._settings(body, chat=False, prompts=len(prompts))
        if body.echo and body.logprobs is not None:
            cause = "a diffusion model gives a prompt's tokens none from left to right"
            raise ApiError(400, f"logprobs does not go with echo: {cause}. For likelihoods, use /v1/score", "logprobs")
        with _refusing(body, "prompt"):
            prompts = list(map(self._with_special_tokens, prompts))
            return [each for p in prompts for each in self._sequences(body, p, guidance, settings, body.logprobs)]

    def _with_special_tokens(self, prompt: Any) -> Any:
        """Some clients apply the chat template themselves, and send the result as a completion's prompt."""
        if not isinstance(prompt, str) or not self.model.tokenizer.spells_special(prompt):
            return prompt
        if not self.config.parse_special_tokens:
            warn_once(SPELLS_SPECIAL)
            return prompt
        check_size(prompt)
        return self.model.tokenizer.encode_with_specials(prompt)

    def pairs(self, body: ScoreBody, guidance: Guidance | None) -> list[Pair]:
        if len(body.choices) > self.most_answers:
            raise ApiError(400, f"a request may score at most {self.most_answers} choices", "choices")
        context = body.context if isinstance(body.context, str) else [message.plain() for message in body.context]
        with _refusing(body):
            check_text("suffix", body.suffix)
            check_suffix(self.model, body.suffix)
        self._check_block_settings(body)
        pairs, settings = [], Settings(block=body.block or self.config.sampler.get("block"))
        for choice in body.choices:
            with _refusing(body, "choices"):
                pairs.append(pair := encode_pair(self.model, context, choice, body.chat, body.suffix))
                _check_size("a choice", len(pair.answer), self.config.max_tokens)
            with _refusing(body, "context"):
                _check_size(
                    "the context",
                    len(pair.context) + len(self.model.tokenizer.encode(body.suffix)),
                    self.config.max_prompt_tokens,
                )
            self._checked_weak_length(body, pair.layout(self.model), guidance, settings)
        if sum(len(pair.answer) for pair in pairs) * body.samples > MAX_SCORED:
            raise ApiError(400, f"the choices' tokens times samples may be at most {MAX_SCORED:,}", "samples")
        return pairs

    def scorer(self, body: ScoreBody, guidance: Guidance | None, batch_tokens: int) -> Scorer:
        defaults = self.config.sampler if self.model.block else {}
        seed = self._seed(body, is_sampled=False)
        own = {"block": body.block or defaults.get("block"), "exact_cache": defaults.get("exact_cache", True)}
        with _refusing(body):
            return Scorer(self.model, [guidance], body.samples, seed, batch_tokens=batch_tokens, **own)

    def _sequences(
        self, body: Sampled, prompt: Any, guidance: Guidance | None, settings: Settings, top_logprobs: int | None
    ) -> list[Denoising]:
        shortest = make_layout(self.model, prompt, replace(settings, length=1))
        _check_size("the prompt", len(shortest.ids) - 1, self.config.max_prompt_tokens)
        longest_pass = max(len(shortest.ids), self._checked_weak_length(body, shortest, guidance, settings))
        if self.model.block and longest_pass > len(shortest.ids):  # it also has the masks that complete the last block
            longest_pass = min(longest_pass + (settings.block or self.model.block) - 1, self.model.max_length)
        settings = replace(settings, length=self._length(body, room=self.model.max_length - longest_pass + 1))
        layout = shortest.with_length(self.model, settings.length or 0)
        self._checked_weak_length(body, layout, guidance, settings)
        return [Denoising(self.model, layout, guidance, settings, k, None, top_logprobs) for k in range(settings.n)]

    def _settings(self, body: Sampled, chat: bool, prompts: int) -> Settings:
        if prompts * body.n > self.most_answers:
            raise ApiError(400, f"a request may ask for at most {self.most_answers} answers: prompts times n", "n")
        self._check_block_settings(body)
        asked = body.model_dump(include=body.model_fields_set & Settings.__dataclass_fields__.keys())
        if body.stop is not None:
            asked["stop"] = [body.stop] if isinstance(body.stop, str) else [text for text in body.stop if text]
            if len(asked["stop"]) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in asked["stop"]):
                raise ApiError(400, f"stop may hold {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", "stop")
            if chat and self.config.chat:  # the server's own mark the turns of a template in plain text
                asked["stop"] += self.config.sampler.get("stop", [])
        # The server's approximations were meant for its own speed, and its cache's options for its own cache.
        replaced = APPROXIMATIONS if "speed" in asked else CACHES_TAKING if "cache" in asked else ()
        defaults = {name: value for name, value in self.config.sampler.items() if name not in replaced}
        scheduled, parallel = asked.keys() & {"steps", "schedule"}, asked.keys() & set(PARALLEL_RULES)
        if asked.keys() & set(PACES):
            others = PACES if "edit_threshold" in asked else (*PACES, *EDITING)
            defaults = {name: value for name, value in defaults.items() if name not in others}
        if self.model.block and parallel <= {"threshold"}:  # its threshold works together with its steps
            scheduled = set()
        if scheduled and parallel:
            message = f"{min(scheduled)} does not apply with {min(parallel)}, which replaces it"
            raise ApiError(400, message, min(scheduled))
        if scheduled or parallel:
            defaults |= dict.fromkeys(PARALLEL_RULES)
        options = defaults | asked | {"chat": chat}
        options["seed"] = self._seed(body, is_sampled=bool(options.get("temperature")))
        with _refusing(body):
            settings = Settings.of(options | {"sampler": self._sampler(body), "sampler_options": None})
            settings_for(self.model, settings)
            # The default sampler skips the steps that would reveal nothing. Another may take them all.
            limit = max(MAX_STEPS_A_TOKEN * self.config.max_tokens, self.config.sampler.get("steps", 0))
            if sampler_of(settings) is not DEFAULT and (settings.steps or 0) > limit:
                raise SettingError(f"steps is above this server's limit of {limit}", "steps")
        return settings

    def _sampler(self, body: Sampled) -> Sampler:
        """A request chooses among the built-in samplers and the operator's. It can load nothing."""
        name = name_of([*self.config.samplers, DEFAULT][0].function) if body.sampler is None else body.sampler
        check_choice("sampler", name, list(self.samplers))
        sampler, options = self.samplers[name], body.sampler_options or {}
        check_applicable([sampler], options)
        for option, value in options.items():
            listed = [each.options.get(option) for each in self.config.samplers]
            is_safe_text = value in listed or (sampler.is_built_in and option == "variant")
            if isinstance(value, str) and not is_safe_text:  # it could be taken for a file to load
                raise SettingError(f"{option:.80} must be a number, or text that this server lists", "sampler_options")
            if sampler.is_built_in and option in ("particles", "depth") and value * body.n > self.most_answers:  # type: ignore[operator]
                raise SettingError(f"{option} times n may be at most {self.most_answers}", "sampler_options")
        return choose(sampler, options)

    def _seed(self, body: Guided, is_sampled: bool) -> int:
        """As in other servers, -1 asks for a new seed each time."""
        seed = self.config.sampler.get("seed", -1 if is_sampled else 0) if body.seed is None else body.seed
        return secrets.randbits(63) if seed == -1 else seed

    def _length(self, body: Sampled, room: int) -> int:
        """A diffusion model needs its answer's length in advance. `room` is what the prompt leaves of the context."""
        caps = [cap for name in ("max_tokens", "max_completion_tokens") if (cap := getattr(body, name, None))]
        limit = min([self.config.max_tokens, *caps])
        if body.length and body.length > limit:
            whose = "the request's max_tokens" if limit < self.config.max_tokens else "this server's limit"
            raise ApiError(400, f"length is {body.length}, above {whose} of {limit}", "length")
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


def _check_size(what: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise TooLongError(f"{what} is too long: {tokens} tokens exceed this server's limit of {limit}")
