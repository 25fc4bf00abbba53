"""`guided_logits`: one guided prediction, for users who have their own model or denoising loop."""

import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from acfg.errors import NanError, check_integer, check_seed
from acfg.method.algorithm import predict
from acfg.method.guidance import Guidance, check_guidance
from acfg.method.mixing import logit_chunks
from acfg.method.passes import Query, Source
from acfg.models.model import Model
from acfg.models.runner import Runner
from acfg.models.wrapping import CallableRunner, checked_config
from acfg.sampling.prompts import Layout
from acfg.util import seeds


@torch.no_grad()
def guided_logits(
    model: Model | Callable[[Tensor], Any],
    ids: Tensor,
    guidance: Guidance | None,
    mask_id: int | None = None,
    given: Tensor | None = None,
    attention_mask: Tensor | None = None,
    shift: bool = False,
    seed: int = 0,
    *,
    block: int | None = None,
) -> Tensor:
    """Guided float32 logits [b, n, V] for `ids` [b, n]; row j predicts position j.

    `model` is an acfg or transformers model, or a callable from ids [b, n] to logits [b, n, V].
    `given` (bool, [b, n] or [n]) marks the prompt. Positions where `attention_mask` is 0 are removed
    before the model runs, and their logits are 0. `shift` is for a raw Dream model.
    `block` is the block size, as in `Model.logits`.
    """
    check_guidance(guidance)
    check_seed(seed)
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ValueError("ids must be a non-empty integer tensor of shape [batch, length]")
    if given is None and guidance and guidance.scope != "all":
        raise ValueError(f"{guidance!r} needs `given`, the prompt's positions")
    if given is None and guidance and (guidance.interval or guidance.final_scale is not None):
        raise ValueError("interval and final_scale need `given`, to tell how much of the answer is unmasked")
    runner = _as_runner(model, ids, mask_id, shift)
    if runner.has_noise:
        raise ValueError("guided_logits has no self-conditioning for DiffusionGemma: write a sampler instead")
    if runner.is_causal and given is None:
        raise ValueError("a model with a causal prefix needs `given`, the prompt's positions")
    if block is not None and not isinstance(model, Model):
        raise ValueError("block is for a block diffusion model from acfg.load: others make their own attention mask")
    attended = _as_bool_mask("attention_mask", attention_mask, ids, True)
    prompt = _as_bool_mask("given", given, ids, False)
    if not attended.any(-1).all():
        raise ValueError("attention_mask leaves a row with no tokens")

    queries = []
    for padded, keep, is_prompt in zip(ids.cpu().long(), attended, prompt, strict=True):
        row, is_prompt, grid = padded[keep], is_prompt[keep], None
        if isinstance(model, Model):
            model.check_ids(row.tolist())
            grid = model.grid(block, answer_start=int(is_prompt.sum()))
        answer = max(int((~is_prompt).sum()), 1)
        progress = (answer - int((row == runner.mask_id).sum())) / answer
        row_seed = seeds.derive(int(seed), row.tolist())
        source = _source(model, row.tolist())._replace(is_known=given is not None)
        queries.append(Query(row, is_prompt, torch.arange(len(row)), row_seed, max(progress, 0), source, grid))

    predictions = predict(runner, [(query, guidance) for query in queries])
    tokenizer_size = len(model.tokenizer) if isinstance(model, Model) else sys.maxsize
    logits, starts = None, [0, *accumulate(len(query.ids) for query in queries)]
    for chunk, found in logit_chunks(runner, predictions, tokenizer_size):
        logits = found.new_empty(starts[-1], found.shape[1]) if logits is None else logits
        for piece, rows in zip(chunk, found.split([piece.size for piece in chunk]), strict=True):
            logits[starts[piece.group] + piece.start : starts[piece.group] + piece.stop] = rows
    assert logits is not None
    if logits.isnan().any():
        raise NanError
    if attended.all():
        return logits.view(*ids.shape, -1)
    result = logits.new_zeros(*ids.shape, logits.shape[-1])
    result[attended.to(logits.device)] = logits
    return result


def _as_runner(model: Model | Callable[[Tensor], Any], ids: Tensor, mask_id: int | None, shift: bool) -> Runner:
    if isinstance(model, Model):
        if shift:
            raise ValueError("shift is for a raw Dream model: the logits of acfg's models are already aligned")
        if mask_id not in (None, model.mask_id):
            raise ValueError(f"mask_id is {mask_id}, but this model's mask is {model.mask_id}")
        return model.runner
    if not callable(model):
        raise ValueError(f"model must come from acfg.load or be callable, not {model!r}")
    config = checked_config(model, shift)
    if mask_id is None:
        mask_id = getattr(config, "mask_token_id", None)
    if mask_id is None:
        raise ValueError("mask_id is needed: the model does not say which token is its mask")
    check_integer("mask_id", mask_id, low=0)
    # Never use a larger batch than the caller's: the callable may be built for exactly that shape.
    return CallableRunner(model, mask_id, ids.device, shift=shift, call_tokens=ids.numel())


def _source(model: Model | Callable[[Tensor], Any], ids: list[int]) -> Source:
    if isinstance(model, Model):
        return Layout(ids, slice(0)).source(model)
    config = getattr(model, "config", None)
    return Source(lead=int(ids[0] in (getattr(config, f"{role}_token_id", None) for role in ("bos", "cls"))))


def _as_bool_mask(name: str, flags: Tensor | None, ids: Tensor, default: bool) -> Tensor:
    if flags is None:
        return torch.full(ids.shape, default)
    flags = torch.as_tensor(flags).cpu()
    if flags.shape not in (ids.shape, ids.shape[1:]) or not ((flags == 0) | (flags == 1)).all():
        raise ValueError(f"{name} must hold a 0 or 1 for each position of ids {list(ids.shape)}")
    return flags.bool().expand(ids.shape)
