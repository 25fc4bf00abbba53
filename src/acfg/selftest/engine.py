"""Compares the engine with a plain computation on the same weights: one sequence, no KV cache, no fused attention."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from math import ceil, isnan
from typing import Any

import torch
from torch import Tensor

from acfg.method.builtin import Adaptive
from acfg.method.confidence import max_doubt
from acfg.models import Model, runner_of
from acfg.models.blocks import Grid
from acfg.models.model import source_of
from acfg.models.native import SHORT_LENGTH, Native
from acfg.models.network.transformer import Batch
from acfg.models.pool import Pool
from acfg.models.runner import Pass, Runner
from acfg.sampling.canvas import Canvas
from acfg.sampling.fidelity import kl_by_row
from acfg.sampling.generation import generate
from acfg.selftest.samples import Result, Sample

# The mean KL in nats that rounding may cause. ModernBERT in bfloat16 has a KL of 0.02 from its float32 version.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.25
MIN_REMASK_OVERLAP = 0.8  # below 1, because rounding reorders tokens whose confidences are close
STEPS = 2
PLEASE_REPORT = "Send us the output of `acfg check --json`"


def _plain_attention(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Queries [n, H, h], keys and values [n, G, h], and the mask [n, n]."""
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / q.shape[2] ** 0.5
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(q.dtype)


def plain_logits(model: Model, ids: Tensor, grid: Grid | None = None) -> Tensor:
    """Logits [n, V] with plain attention. A model that does not use our network returns its usual logits."""
    if not isinstance(runner := runner_of(model), Native):
        return model.logits(ids)
    positions, kernels = torch.arange(len(ids)), {}
    for i, layer in enumerate(runner.network.arch.layers):
        mask = (positions[:, None] - positions).abs() <= (layer.radius or len(ids))
        if model.block:
            mask &= positions < (grid or Grid(model.block)).stops_of(positions)[:, None]
        kernels[i] = partial(_plain_attention, mask.to(model.device))
    on_device = positions.to(model.device)
    rows = runner.network(Batch(ids.to(model.device), on_device, on_device, dict(kernels)))
    return runner.head(rows[runner.rows_for(positions)])


def target_logits(runner: Runner, samples: list[Sample], mask_id: int, is_batched: bool = True) -> Tensor:
    """The logits [total targets, V] at the masked positions of all samples."""
    passes = [Pass(sample.masked(mask_id), sample.targets) for sample in samples]
    rows = runner.trunk(passes) if is_batched else [runner.trunk([work])[0] for work in passes]
    return runner.head(torch.cat(rows))


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    return float(kl_by_row(expected.cpu().double(), actual.cpu().double()).mean().clamp(min=0))


def _check_kl(name: str, kl: float, limit: float, cause: str) -> Result:
    if isnan(kl):
        cause = "the model gives NaN: its weights are damaged, or float16 overflowed. Try another --dtype"
    return Result.of(name, kl <= limit, f"KL {kl:.2g}, at most {limit:g}", cause)


def engine_checks(
    model: Model, samples: list[Sample], is_compiled: bool, unquantized: Tensor | None
) -> Iterator[Result]:
    """Run the checks. `unquantized` holds the logits of `target_logits` without quantization, or None."""
    runner, mask_id, source = runner_of(model), model.mask_id, source_of(model)
    quantize = source and source.quantize
    # With int8 activations, even a tiny difference grows to the size of the quantization error.
    limit = QUANTIZED_TOLERANCE if quantize == "w8a8" else TOLERANCES[model.dtype]
    plain = torch.cat([plain_logits(model, sample.masked(mask_id))[sample.targets] for sample in samples])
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
    passes = [Pass(each.masked(runner.mask_id), each.targets, slot) for each, slot in zip(samples, slots, strict=True)]
    runner.trunk(passes)
    for work in passes:
        work.stale = torch.zeros(len(work.ids), dtype=torch.bool)
    for _ in range(3):  # a CUDA graph is warmed up, recorded, and then replayed
        rows = torch.cat(runner.trunk(passes))
    for slot in slots:
        pool.release(slot)
    return runner.head(rows)


def _check_guided_steps(model: Model, sample: Sample, limit: float) -> Iterator[Result]:
    guidance, steps = Adaptive(), []

    def recording(x: Canvas) -> Any:
        while len(x.masks):
            steps.append(p := (yield x.predict()))
            chosen = p.ranking[: ceil(len(x.answer) / STEPS)]
            x.write(p.positions[chosen], p.tokens[chosen])

    prompts = [prompt := sample.ids[: sample.start].tolist()]
    if model.block:  # test that a shared prefix's KV cache is copied, both within a call and between calls
        prompts = [list(islice(cycle(prompt), min(SHORT_LENGTH + 1, model.max_length // 2))), prompt, prompt[:-1]]
    generate(model, prompts, guidance, length=4, stop_at_eos=False, sampler=recording)
    kls, overlaps = [], []
    for p in steps:
        x, weak = p._passes.cond, p._passes.uncond.ids
        cond, uncond = plain_logits(model, x.ids, x.grid), plain_logits(model, weak, x.grid)
        kls.append(mean_kl((uncond + (guidance.scale + 1) * (cond - uncond))[p.positions], p.logits))
        visible, remasked = (x.ids != model.mask_id).nonzero()[:, 0], weak != x.ids
        least_confident = max_doubt(cond).cpu()[visible].argsort(descending=True, stable=True)[: int(remasked.sum())]
        overlaps.append(float(remasked[visible[least_confident]].float().mean()))
    cause = f"the sampler does not compute Algorithm 1. {PLEASE_REPORT}"
    yield _check_kl("guided steps", sum(kls) / len(kls), 2 * limit, cause)  # guidance amplifies rounding errors
    overlap = sum(overlaps) / len(overlaps)
    yield Result.of("re-masking", overlap >= MIN_REMASK_OVERLAP, f"{overlap:.0%} of the same tokens", cause)
