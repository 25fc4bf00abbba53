"""Block diffusion as plainly as docs/block-diffusion.md states it: the whole sequence at every pass, and no cache.

`network` maps ids [n] and `sees` [n, n] to logits [n, vocabulary]. The guidances are plain.py's, given `blockwise`.
"""

from collections.abc import Callable
from itertools import combinations
from math import comb

import torch
from torch import Tensor

from reference.plain import Model, Predictor, doubt


def blockwise(network: Callable[[Tensor, Tensor], Tensor], size: int, origin: int = 0) -> Model:
    """A position sees its own block and the earlier ones. One block begins at `origin`."""

    def model(ids: Tensor) -> Tensor:
        block = (torch.arange(len(ids)) - origin) // size
        return network(ids, block[None, :] <= block[:, None])

    return model


def other_input(model: Model, weak_model: Model, w: float, prompt_length: int, other_prompt: Tensor) -> Predictor:
    """The unconditional pass is `weak_model` on the answer after `other_prompt`. The prompt's logits stay unguided."""

    def predict(x: Tensor) -> Tensor:
        cond = model(x)
        weak = weak_model(torch.cat([other_prompt, x[prompt_length:]]))[len(other_prompt) :]
        return torch.cat([cond[:prompt_length], weak + (w + 1) * (cond[prompt_length:] - weak)])

    return predict


@torch.inference_mode()
def generate(
    predict: Predictor,
    prompt: Tensor,
    mask_id: int,
    length: int,
    block: int,
    known_ids: int,
    *,
    per_step: int = 1,
    threshold: float = 1,
    edit_threshold: float = 1,
    post_steps: int = 0,
    from_answer: bool = False,
) -> Tensor:
    """Greedy decoding. A step reveals all that are surer than `threshold`, and at least `per_step` tokens."""
    x, end = prompt, len(prompt) + length
    while len(x) < end:
        new = min(block, end - len(x)) if from_answer else block - len(x) % block
        x, steps_without_masks = torch.cat([x, x.new_full((new,), mask_id)]), 0
        own = x[-new:]  # a view of the block's part of the answer
        while True:
            masked = own == mask_id
            steps_without_masks += not masked.any()
            if steps_without_masks > post_steps:
                break
            logits = predict(x)[-new:]
            allowed = logits[:, :known_ids].clone()
            allowed[:, mask_id] = -torch.inf
            candidates = allowed.argmax(-1)
            doubts = doubt(logits, candidates)
            confidence = doubts.double().neg().sigmoid()
            count = min(max(per_step, int((confidence[masked] > threshold).sum())), int(masked.sum()))
            revealed = doubts.masked_fill(~masked, torch.inf).argsort(stable=True)[:count]
            edited = ~masked & (candidates != own) & (confidence > edit_threshold)
            own[revealed], own[edited] = candidates[revealed], candidates[edited]
            if not masked.any() and not edited.any():
                break
    return x[len(prompt) : end]


@torch.inference_mode()
def exact_bound(predict: Predictor, prompt: Tensor, answer: Tensor, mask_id: int, block: int) -> float:
    """The sum over blocks of each one's bound, after the clean blocks before it. Masks complete the last one."""
    end = len(prompt) + len(answer)
    whole, total = torch.cat([prompt, answer, answer.new_full((-end % block,), mask_id)]), 0.0
    for stop in range(block, len(whole) + 1, block):
        scored = range(max(stop - block, len(prompt)), min(stop, end))
        for k in range(1, len(scored) + 1):
            for hidden in map(list, combinations(scored, k)):
                x = whole[:stop].clone()
                x[hidden] = mask_id
                log_probs = predict(x).float().log_softmax(-1)[hidden, whole[hidden]]
                total += log_probs.sum().item() / (k * comb(len(scored), k))
    return total
