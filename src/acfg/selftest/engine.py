"""The engine against a plain computation on the same weights: one sequence, no cache, attention written out."""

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
from acfg.models.native import SHORT, Native
from acfg.models.network.transformer import Batch
from acfg.models.pool import Pool
from acfg.models.runner import Pass, Runner
from acfg.sampling.canvas import Canvas
from acfg.sampling.fidelity import kl_by_row
from acfg.sampling.generation import generate
from acfg.selftest.samples import Result, Sample

# The mean KL in nats that rounding may cause. ModernBERT in bfloat16 lies 0.02 from itself in float32.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.25
SAME_REMASKED = 0.8  # rounding reorders tokens whose confidences are close
STEPS = 2
REPORT = "Send us the output of `acfg check --json`"


def _attention(is_seen: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Queries [n, H, h], keys and values [n, G, h], and the mask [n, n]."""
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / q.shape[2] ** 0.5
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(q.dtype)


def plain_logits(model: Model, ids: Tensor, grid: Grid | None = None) -> Tensor:
    """[n, V]. A model that is not on our network has only its own way to compute them."""
    if not isinstance(runner := runner_of(model), Native):
        return model.logits(ids)
    positions, kernels = torch.arange(len(ids)), {}
    for i, reach in enumerate(runner.network.arch.layers):
        is_seen = (positions[:, None] - positions).abs() <= (reach.radius or len(ids))
        if model.block:
            is_seen &= positions < (grid or Grid(model.block)).stops_of(positions)[:, None]
        kernels[i] = partial(_attention, is_seen.to(model.device))
    on_device = positions.to(model.device)
    rows = runner.network(Batch(ids.to(model.device), on_device, on_device, dict(kernels)))
    return runner.head(rows[runner.rows_for(positions)])


def at_targets(runner: Runner, samples: list[Sample], mask_id: int, is_batched: bool = True) -> Tensor:
    """The logits [all t, V] of the masked samples."""
    passes = [Pass(sample.masked(mask_id), sample.targets) for sample in samples]
    rows = runner.trunk(passes) if is_batched else [runner.trunk([work])[0] for work in passes]
    return runner.head(torch.cat(rows))


def mean_kl(truth: Tensor, guess: Tensor) -> float:
    return float(kl_by_row(truth.cpu().double(), guess.cpu().double()).mean().clamp(min=0))


def _close(name: str, kl: float, limit: float, cause: str) -> Result:
    if isnan(kl):
        cause = "the model gives NaN: its weights are damaged, or float16 overflowed. Try another --dtype"
    return Result.of(name, kl <= limit, f"KL {kl:.2g}, at most {limit:g}", cause)


def engine_checks(
    model: Model, samples: list[Sample], is_compiled: bool, unquantized: Tensor | None
) -> Iterator[Result]:
    """`unquantized` is `at_targets` of the same weights in floating point, if they could be loaded."""
    runner, mask_id, source = runner_of(model), model.mask_id, source_of(model)
    quantize = source and source.quantize
    # Rounded activations enlarge the smallest differences to the size of their own error.
    limit = QUANTIZED_TOLERANCE if quantize == "w8a8" else TOLERANCES[model.dtype]
    plain = torch.cat([plain_logits(model, sample.masked(mask_id))[sample.targets] for sample in samples])
    if isinstance(runner, Native):
        eager = Native(runner.network, mask_id, blockwise=runner.blockwise)
        cause = f"the fused attention kernel is wrong on this device. Try --dtype float32. {REPORT}"
        yield _close("attention", mean_kl(plain, at_targets(eager, samples, mask_id, False)), limit, cause)
    else:
        yield Result("attention", "skipped", "the model runs on its own code")
    cause = f"sequences in a batch affect each other. Use --batch-size 1. {REPORT}"
    yield _close("batches", mean_kl(plain, at_targets(runner, samples, mask_id)), limit, cause)
    if runner.can_cache:
        cause = f"the KV cache is read wrongly. Use no --cache and no --speed. {REPORT}"
        yield _close("KV cache", mean_kl(plain, _from_caches(runner, samples)), limit, cause)
    else:
        yield Result("KV cache", "skipped", "the model has none")
    if is_compiled:
        cause = "torch.compile changes the results. Leave out --compile"
        yield _close("compilation", mean_kl(plain, at_targets(runner, samples, mask_id, False)), limit, cause)
    if quantize and unquantized is None:
        yield Result("quantization", "skipped", "the weights do not fit without it")
    elif quantize and unquantized is not None:
        cause = f"{quantize} rounds this model too coarsely. Leave out --quantize"
        yield _close("quantization", mean_kl(unquantized, plain), QUANTIZED_TOLERANCE, cause)
    yield from _guided_steps(model, samples[0], limit)


def _from_caches(runner: Runner, samples: list[Sample]) -> Tensor:
    """With no token changed, a pass on a few rows and the cache must give what the whole pass did."""
    pool = runner.lasting_pool or Pool()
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


def _guided_steps(model: Model, sample: Sample, limit: float) -> Iterator[Result]:
    guidance, steps = Adaptive(), []

    def recording(x: Canvas) -> Any:
        while len(x.masks):
            steps.append(p := (yield x.predict()))
            chosen = p.ranking[: ceil(len(x.answer) / STEPS)]
            x.write(p.positions[chosen], p.tokens[chosen])

    prompts = [prompt := sample.ids[: sample.start].tolist()]
    if model.block:  # these copy the keys of their common start from each other, within a call and between calls
        prompts = [list(islice(cycle(prompt), min(SHORT + 1, model.max_length // 2))), prompt, prompt[:-1]]
    generate(model, prompts, guidance, length=4, stop_at_eos=False, sampler=recording)
    kls, shares = [], []
    for p in steps:
        x, weak = p._passes.cond, p._passes.uncond.ids
        cond, uncond = plain_logits(model, x.ids, x.grid), plain_logits(model, weak, x.grid)
        kls.append(mean_kl((uncond + (guidance.scale + 1) * (cond - uncond))[p.positions], p.logits))
        visible, remasked = (x.ids != model.mask_id).nonzero()[:, 0], weak != x.ids
        least_sure = max_doubt(cond).cpu()[visible].argsort(descending=True, stable=True)[: int(remasked.sum())]
        shares.append(float(remasked[visible[least_sure]].float().mean()))
    cause = f"the sampler does not compute Algorithm 1. {REPORT}"
    yield _close("guided steps", sum(kls) / len(kls), 2 * limit, cause)  # the mix enlarges both passes' rounding
    share = sum(shares) / len(shares)
    yield Result.of("re-masking", share >= SAME_REMASKED, f"{share:.0%} of the same tokens", cause)
