"""Checks that the model was loaded correctly.

Its loss on the sample texts must be low, and no other logit shift, mask id or RoPE base may give a clearly lower loss.
"""

import math
import re
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import torch
import torch.nn.functional as F

from acfg.models import Model, runner_of
from acfg.models.model import domain_of
from acfg.models.native import Native
from acfg.models.runner import Runner
from acfg.sampling.generation import generate
from acfg.selftest.engine import target_logits
from acfg.selftest.samples import Result, Sample

MAX_RELATIVE_LOSS = 0.4  # the highest acceptable loss, relative to the loss of a uniform guess
# An alternative is clearly better if its loss is below this share of the model's loss, and lower by this many nats.
BETTER_SHARE, BETTER_NATS = 0.7, 0.3
ROPE_FACTORS = (0.02, 0.1, 10, 50)
MAX_MASK_CANDIDATES = 4  # how many other tokens are tried as the mask token
QUESTION, REPLY_LENGTH = "What is the capital of France? Answer in one word.", 64


def sanity_checks(model: Model, samples: list[Sample], chat: bool | None = None) -> Iterator[Result]:
    runner, domain = runner_of(model), domain_of(model)
    if domain.prompt_pattern and not domain.held_out_puzzles:
        yield Result("masked words", "skipped", f"the model reads only {domain.reads}")
        return
    target_ids = torch.cat([sample.ids[sample.targets] for sample in samples])

    def loss(runner: Runner, mask_id: int = model.mask_id) -> float:
        return float(F.cross_entropy(target_logits(runner, samples, mask_id).cpu(), target_ids))

    own_loss, uniform_loss = loss(runner), math.log(len(model.tokenizer))

    def compare_with(name: str, alternatives: dict[str, float], advice: str) -> Result:
        if not alternatives:
            return Result(name, "skipped", "there is no alternative to try")
        best = min(alternatives, key=alternatives.__getitem__)
        is_better = alternatives[best] < min(BETTER_SHARE * own_loss, own_loss - BETTER_NATS)
        found = f"loss {own_loss:.2f}, against {alternatives[best]:.2f} with {best}"
        return Result.of(name, not is_better, found, f"the model does better with {best}. {advice}")

    cause = "the weights, config and tokenizer do not match, unless a check below finds another cause"
    found = f"loss {own_loss:.2f}, against {uniform_loss:.2f} for a uniform guess"
    yield Result.of("masked words", own_loss <= MAX_RELATIVE_LOSS * uniform_loss, found, cause)
    shifted = copy(runner)
    shifted.shift = not runner.shift
    name = "row i - 1 predicting position i" if shifted.shift else "no shift"
    advice = "Check `model_type` in config.json"
    yield (shift := compare_with("logit shift", {name: loss(shifted)}, advice))
    if shift.status == "failed":  # with a wrong shift, the remaining checks would be meaningless
        return
    masks = {f"{token} (id {i}) as the mask": loss(runner, i) for i, token in _alternative_mask_tokens(model)}
    yield compare_with("mask id", masks, "Check `mask_token_id` in config.json, and the tokenizer's mask token")
    bases = {f"{factor:g} times its RoPE base": loss(each) for factor, each in _alternative_rope_bases(runner)}
    yield compare_with("RoPE base", bases, "Check `rope_theta` in config.json")
    yield _check_chat_reply(model, chat)


def _alternative_mask_tokens(model: Model) -> list[tuple[int, str]]:
    """Other special tokens to try as the mask token. Tokens with "mask" in their name come first."""
    specials = [(i, token) for token, i in model.tokenizer.special_ids.items() if i != model.mask_id]
    specials.sort(key=lambda each: not re.search("(?i)mask", each[1]))
    return [(i, token) for i, token in specials if i < model._vocabulary][:MAX_MASK_CANDIDATES]


def _alternative_rope_bases(runner: Runner) -> Iterator[tuple[float, Runner]]:
    if not isinstance(runner, Native):
        return
    arch = runner.network.arch
    for factor in ROPE_FACTORS:
        network = copy(runner.network)
        network.arch = replace(arch, layers=tuple(each._replace(theta=each.theta * factor) for each in arch.layers))
        yield factor, Native(network, runner.mask_id, blockwise=runner.blockwise)


def _check_chat_reply(model: Model, chat: bool | None) -> Result:
    if not (model.tokenizer.is_chat if chat is None else chat):
        return Result("chat reply", "skipped", "it is not a chat model")
    (reply,) = generate(model, QUESTION, None, length=REPLY_LENGTH, block=model.block or 32, chat=True)
    if "<think>" in reply.text and reply.finish_reason != "stop":
        return Result("chat reply", "skipped", f"it was still reasoning after {REPLY_LENGTH} tokens")
    cause = "the chat template or the end token is wrong, or this is a base model: then use --no-chat"
    has_ended = reply.finish_reason == "stop" and bool(reply.text.strip())
    return Result.of("chat reply", has_ended, f"{reply.text!r:.60} ({reply.finish_reason})", cause)
