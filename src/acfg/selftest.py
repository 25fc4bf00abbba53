"""The tests of `acfg check`, which need a user's own weights and device, and its measurement of speed and memory."""

import gc
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.evals.tasks.planning import PUZZLES, is_held_out
from acfg.method.builtin import Adaptive
from acfg.method.confidence import max_doubt
from acfg.method.guidance import default_mix
from acfg.models.hardware import choose_device
from acfg.models.memory import free_bytes, is_out_of_memory
from acfg.models.model import Model
from acfg.models.native import SHORT_LENGTH, Native
from acfg.models.network.transformer import Batch
from acfg.models.runner import Grid, Noise, Pass, Pool, Runner, Slot
from acfg.sampling.canvas import Canvas
from acfg.sampling.fidelity import kl_by_row
from acfg.sampling.generation import generate, stream
from acfg.sampling.scheduler import default_batch_size

# Each answer repeats earlier words of its prompt, so predicting it requires correct position embeddings.
TEXTS = [
    (
        "The old lighthouse stands on a rock at the mouth of the harbour. Every evening the keeper climbs ninety "
        "steps, cleans the glass and lights the lamp, so that the fishing boats can find their way home.",
        " In winter the wind is cold and the sea is rough, but every evening the keeper climbs ninety steps, cleans "
        "the glass and lights the lamp at the mouth of the harbour.",
    ),
    ("Monday, Tuesday, Wednesday,", " Thursday, Friday, Saturday and Sunday are the seven days of the week."),
]
# The mean KL in nats that rounding may cause. ModernBERT in bfloat16 has a KL of 0.02 from its float32 version.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.25
MIN_REMASK_OVERLAP = 0.8  # below 1, because rounding reorders tokens whose confidences are close
STEPS = 2  # of the check of guided steps
PLEASE_REPORT = "Send us the output of `acfg check --json`"
MAX_RELATIVE_LOSS = 0.4  # the highest acceptable loss, relative to the loss of a uniform guess
# An alternative is clearly better if its loss is below this share of the model's loss, and lower by this many nats.
BETTER_SHARE, BETTER_NATS = 0.7, 0.3
ROPE_FACTORS = (0.02, 0.1, 10, 50)
MAX_MASK_CANDIDATES = 4  # how many other tokens are tried as the mask token
QUESTION, REPLY_LENGTH = "What is the capital of France? Answer in one word.", 64
PROMPT_TOKENS, ANSWER_TOKENS = 192, 64  # of the timed sequences
CACHED_SEQUENCE_TOKENS = 1024
SECONDS = 4  # how long each batch size is timed, but always for at least two steps


class Result(NamedTuple):
    name: str
    status: str  # "ok", "failed" or "skipped"
    found: str
    cause: str | None = None  # the likely cause of a failure

    @classmethod
    def of(cls, name: str, passed: bool, found: str, cause: str) -> "Result":
        return cls(name, "ok", found) if passed else cls(name, "failed", found, cause)


class Sample(NamedTuple):
    ids: Tensor  # [n], with no masks
    targets: Tensor  # [t] the positions in the answer to mask
    start: int  # where the answer starts
    grid: Grid | None = None  # after a causal prefix, the answer is one block

    def masked(self, mask_id: int, slot: Slot | None = None) -> Pass:
        return Pass(self.ids.index_fill(0, self.targets, mask_id), self.targets, slot, grid=self.grid)


def samples_for(model: Model, every: int = 3) -> list[Sample]:
    """Build the samples, with one in `every` answer tokens as a target. A puzzle model gets puzzles instead of text."""
    tokenizer, domain, texts = model.tokenizer, model.domain, TEXTS
    if domain.held_out_puzzles:
        puzzles = (row for row in PUZZLES["countdown"].generate(3, random.Random(0)) if is_held_out(row[0]))
        texts = [(f"Input: {puzzle} Output:", solution) for puzzle, solution in islice(puzzles, 24)]
    samples = []
    for i, (prompt, answer) in enumerate(texts):
        prompt_ids, answer_ids = [*tokenizer.prefix, *tokenizer.encode(prompt)], tokenizer.encode(answer)
        padding = [min(tokenizer.end_ids)] * (domain.answer_length - len(answer_ids)) if domain.answer_length else []
        ids = [*prompt_ids, *answer_ids, *padding, *tokenizer.suffix]
        excess = max(len(ids) - model.max_length, 0)
        start = max(len(prompt_ids) - excess, 1)
        targets = torch.arange(start + 1 + i % every, len(prompt_ids) + len(answer_ids) - excess, every)
        grid = Grid(len(ids), start, True) if model.runner.is_causal else None
        samples.append(Sample(torch.tensor(ids[excess:]), targets, start, grid))
    return samples


@torch.inference_mode()
def all_checks(
    model: Model, chat: bool | None, is_compiled: bool, unquantized: Tensor | None, measured: dict[str, Any]
) -> Iterator[Result]:
    """Run the checks, and then put the speed and memory into `measured`."""
    groups: dict[str, Callable[[], Any]] = {
        # The engine checks mask whole answers, because a confident prediction would hide small errors.
        "engine": lambda: engine_checks(model, samples_for(model, every=1), is_compiled, unquantized),
        "sense": lambda: sanity_checks(model, samples_for(model), chat),
        "speed": lambda: measured.update(capacity(model)),
    }
    for name, run in groups.items():
        try:
            yield from run() or ()
        except Exception as error:  # the other groups still run
            cause = f"this device, or this version of torch, cannot run a part of acfg. {PLEASE_REPORT}"
            yield Result(name, "failed", f"{type(error).__name__}: {error!s:.300}", cause)


def _plain_attention(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Queries [n, H, h], keys and values [n, G, h], and the mask [n, n]."""
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / q.shape[2] ** 0.5
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(q.dtype)


def plain_logits(model: Model, ids: Tensor, grid: Grid | None = None, noise: Noise | None = None) -> Tensor:
    """Logits [n, V] with plain attention. A model that does not use our network returns its uncached logits."""
    work = Pass(ids, torch.arange(len(ids)), grid=grid, noise=noise and replace(noise, prefixes=[]))
    if not isinstance(runner := model.runner, Native):
        return runner.head(runner.trunk([work])[0])
    positions, kernels = torch.arange(len(ids)), {}
    for i, layer in enumerate(runner.network.arch.layers):
        mask = (positions[:, None] - positions).abs() <= (layer.radius or len(ids))
        if model.block:
            mask &= positions < (grid or Grid(model.block)).stops_of(positions, len(ids))[:, None]
        kernels[i] = partial(_plain_attention, mask.to(model.device))
    on_device = positions.to(model.device)
    rows = runner.network(Batch(ids.to(model.device), on_device, on_device, dict(kernels)))
    return runner.head(rows[runner.rows_for(work)])


def target_logits(runner: Runner, samples: list[Sample], mask_id: int, is_batched: bool = True) -> Tensor:
    """The logits [total targets, V] at the masked positions of all samples."""
    passes = [sample.masked(mask_id) for sample in samples]
    rows = runner.trunk(passes) if is_batched else [runner.trunk([work])[0] for work in passes]
    return runner.head(torch.cat(rows))


@torch.inference_mode()
def unquantized_logits(load: Callable[[], Model], device: str) -> Tensor | None:
    """Logits of the unquantized model, or None if it does not fit. It is freed before the quantized model loads."""
    logits = model = None
    try:
        logits = target_logits((model := load()).runner, samples_for(model, every=1), model.mask_id).cpu()
    except (ValueError, RuntimeError, MemoryError) as error:  # other errors appear again at the next load
        if not isinstance(error, ValueError) and not is_out_of_memory(error):
            raise
    del model
    gc.collect()
    if (chosen := choose_device(device)).type == "cuda":
        torch.cuda.reset_peak_memory_stats(chosen)
    return logits


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    return float(kl_by_row(expected.cpu().double(), actual.cpu().double()).mean().clamp(min=0))


def _check_kl(name: str, kl: float, limit: float, cause: str) -> Result:
    if math.isnan(kl):
        cause = "the model gives NaN: its weights are damaged, or float16 overflowed. Try another --dtype"
    return Result.of(name, kl <= limit, f"KL {kl:.2g}, at most {limit:g}", cause)


def engine_checks(
    model: Model, samples: list[Sample], is_compiled: bool, unquantized: Tensor | None
) -> Iterator[Result]:
    """Compare the engine with a plain computation on the same weights: one sequence, no KV cache, no fused attention.

    `unquantized` holds the logits of `target_logits` without quantization, or None.
    """
    runner, mask_id, source = model.runner, model.mask_id, model.source
    quantize = source and source.quantize
    # With int8 activations, even a tiny difference grows to the size of the quantization error.
    limit = QUANTIZED_TOLERANCE if quantize == "w8a8" else TOLERANCES[model.dtype]
    plain = torch.cat([plain_logits(model, each.masked(mask_id).ids, each.grid)[each.targets] for each in samples])
    if isinstance(runner, Native):
        eager = Native(runner.network, mask_id, blockwise=runner.blockwise)
        cause = f"the fused attention kernel is wrong on this device. Try --dtype float32. {PLEASE_REPORT}"
        yield _check_kl("attention", mean_kl(plain, target_logits(eager, samples, mask_id, False)), limit, cause)
    else:
        yield Result("attention", "skipped", "the model runs on its own code")
    cause = f"sequences in a batch affect each other. Use --batch-size 1. {PLEASE_REPORT}"
    yield _check_kl("batches", mean_kl(plain, target_logits(runner, samples, mask_id)), limit, cause)
    if runner.can_cache:
        cause = f"the KV cache gives wrong results. Leave out --cache and --speed. {PLEASE_REPORT}"
        yield _check_kl("KV cache", mean_kl(plain, _cached_logits(runner, samples)), limit, cause)
    else:
        yield Result("KV cache", "skipped", "the model has no KV cache")
    if is_compiled:
        cause = "torch.compile changes the results. Leave out --compile"
        yield _check_kl("compilation", mean_kl(plain, target_logits(runner, samples, mask_id, False)), limit, cause)
    if quantize and unquantized is None:
        yield Result("quantization", "skipped", "the unquantized weights do not fit in memory")
    elif quantize and unquantized is not None:
        cause = f"{quantize} is too inaccurate for this model. Leave out --quantize"
        yield _check_kl("quantization", mean_kl(unquantized, plain), QUANTIZED_TOLERANCE, cause)
    yield from _check_guided_steps(model, samples[0], limit)


def _cached_logits(runner: Runner, samples: list[Sample]) -> Tensor:
    """The logits of a cached pass in which no token has changed. They must equal those of the full pass."""
    pool = runner.persistent_pool or Pool()
    slots = [pool.take(len(sample.ids)) for sample in samples]
    passes = [sample.masked(runner.mask_id, slot) for sample, slot in zip(samples, slots, strict=True)]
    runner.trunk(passes)
    for work in passes:
        work.stale = torch.zeros(len(work.ids), dtype=torch.bool)
    for _ in range(3):  # a CUDA graph is warmed up, recorded, and then replayed
        rows = torch.cat(runner.trunk(passes))
    for slot in slots:
        pool.release(slot)
    return runner.head(rows)


def _check_guided_steps(model: Model, sample: Sample, limit: float) -> Iterator[Result]:
    guidance, runner, steps = Adaptive(), model.runner, []

    def recording(x: Canvas) -> Any:
        for positions in [block.positions for block in x.blocks] if runner.is_causal else [x.answer]:
            while len(masks := x.masks_in(positions)):
                steps.append(p := (yield x.predict(masks)))
                chosen = p.ranking[: math.ceil(len(positions) / STEPS)]
                x.write(p.positions[chosen], p.tokens[chosen])

    prompts = [prompt := sample.ids[: sample.start].tolist()]
    if model.block:  # test that a shared prefix's KV cache is copied, both within a call and between calls
        prompts = [list(islice(cycle(prompt), min(SHORT_LENGTH + 1, model.max_length // 2))), prompt, prompt[:-1]]
    generate(model, prompts, guidance, length=4, stop_at_eos=False, sampler=recording)
    kls, overlaps = [], []
    for p in (p for p in steps if p._passes.uncond):
        x, weak = p._passes.cond, p._passes.uncond.ids
        cond, uncond = plain_logits(model, x.ids, x.grid, x.noise), plain_logits(model, weak, x.grid, x.noise)
        kls.append(mean_kl(default_mix(cond, uncond, guidance.scale)[p.positions], p.logits))
        visible, remasked = p._passes.query.visible(runner, "all"), weak != x.ids
        least_confident = max_doubt(cond).cpu()[visible].argsort(descending=True, stable=True)[: int(remasked.sum())]
        overlaps.append(float(remasked[visible[least_confident]].float().mean()))
    cause = f"the sampler does not compute Algorithm 1. {PLEASE_REPORT}"
    yield _check_kl("guided steps", sum(kls) / len(kls), 2 * limit, cause)  # guidance amplifies rounding errors
    overlap = sum(overlaps) / len(overlaps)
    yield Result.of("re-masking", overlap >= MIN_REMASK_OVERLAP, f"{overlap:.0%} of the same tokens", cause)


def sanity_checks(model: Model, samples: list[Sample], chat: bool | None = None) -> Iterator[Result]:
    """Check how the model was loaded. Its loss must be low, and no other shift, mask id or RoPE base may beat it."""
    runner, domain = model.runner, model.domain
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

    losses = {"masked words": own_loss}
    if runner.is_causal:  # the prefix is read in another way than the blocks, so it has its own test
        next_logits = torch.cat([model.logits(sample.ids).cpu()[sample.targets] for sample in samples])
        losses["next words"] = float(F.cross_entropy(next_logits, target_ids))
    cause = "the weights, config and tokenizer do not match, unless a check below finds another cause"
    for name, value in losses.items():
        found = f"loss {value:.2f}, against {uniform_loss:.2f} for a uniform guess"
        yield Result.of(name, value <= MAX_RELATIVE_LOSS * uniform_loss, found, cause)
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
    count = 0 if model.runner.has_noise else MAX_MASK_CANDIDATES
    return [(i, token) for i, token in specials if i < model.vocabulary][:count]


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


def capacity(model: Model) -> dict[str, Any]:
    """Measure the speed, the memory and the largest batch."""
    sample = samples_for(model)[0]
    answer = min(ANSWER_TOKENS, model.default_length, model.max_length // 2)
    prompt = list(islice(cycle(sample.ids[: sample.start].tolist()), min(PROMPT_TOKENS, model.max_length - answer)))
    batch = default_batch_size(model) if model.device.type == "cuda" else 2  # a CPU gains little from more
    single_speed, batch_speed = (_measure_steps_per_second(model, prompt, answer, size) for size in (1, batch))
    free, row_bytes = free_bytes(model.device), model.runner.cache_row_bytes
    return {
        "sequence_tokens": len(prompt) + answer,
        "tokens_a_second": single_speed,
        "batch": batch,
        "batch_tokens_a_second": batch_speed * batch,
        "network_tokens_a_second": batch_speed * batch * 2 * (len(prompt) + (model.block or answer)),
        "peak_bytes": torch.cuda.max_memory_allocated(model.device) if model.device.type == "cuda" else None,
        "free_bytes": free,
        # The scheduler gives KV caches half of the free memory, and a guided sequence has two.
        "largest_cached_batch": free // 2 // (2 * row_bytes * CACHED_SEQUENCE_TOKENS) if free and row_bytes else None,
    }


def _measure_steps_per_second(model: Model, prompt: list[int], answer: int, batch: int) -> float:
    """Time exact A-CFG at one token per denoising step. The first step is a warm-up."""
    options: dict[str, Any] = {"length": answer, "stop_at_eos": False, "batch_size": batch, "exact_cache": False}
    times = []
    # Identical sequences would share their forward passes, so sample in random order to make them differ.
    order = "entropy" if model.runner.has_noise else "random"
    for step in stream(model, [prompt], n=batch, order=order, temperature=1, **options):
        if step.index == 0:
            times.append(time.perf_counter())
            if len(times) > 2 and times[-1] - times[0] > SECONDS:
                break
    return (len(times) - 1) / (times[-1] - times[0])
