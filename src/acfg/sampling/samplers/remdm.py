"""ReMDM: remasking diffusion (Wang, Schiff, Sahoo and Kuleshov, arXiv 2503.00307)."""

import torch

from acfg.sampling.canvas import Canvas
from acfg.sampling.samplers.default import Loop

STEPS_PER_TOKEN = 2  # the default if `steps` is not set
# The authors' eta times their 1,024 steps, so that a token is masked again about as often at any number of steps.
ETA_TIMES_STEPS = {"cap": 8, "rescale": 15, "loop": 20}
LOOP_FROM, LOOP_TO, LOOP_ALPHA = 0.55, 0.05, 0.9  # their t_on, t_off and alpha_on


def remdm(x: Canvas, eta: float | None = None, variant: str = "cap") -> Loop:
    """Each step re-masks some tokens at random, and unmasks more to make up for it.

    The probability of re-masking a token depends on `variant`. With `cap` it is `eta`, or the largest valid value if
    that is lower. With `rescale` it is `eta` times that largest value. `loop` is like `cap`, but only in a middle phase
    that keeps 90% of the block unmasked. The authors sample with `order="random"`, `temperature=1` and `top_p=0.9`.
    """
    total = x.settings.steps or STEPS_PER_TOKEN * len(x.answer)
    for block in x.blocks:
        steps = max(total * len(block.positions) // len(x.answer), 1)
        rate = min(ETA_TIMES_STEPS[variant] / steps, 1) if eta is None else eta
        for step in range(steps):
            sigma, reveal = _probabilities(1 - step / steps, 1 - (step + 1) / steps, rate, variant)
            is_mask = x.ids[block.positions] == x.mask_id
            draws = torch.rand(len(block.positions), generator=x.rng, dtype=torch.float64)
            if is_mask.any():
                p = yield x.predict(block.positions[is_mask])
                chosen = p.ranking[: int((draws[is_mask] < reveal).sum())]
                x.write(p.positions[chosen], p.tokens[chosen])
            x.write(block.positions[~is_mask & (draws < sigma)], x.mask_id)
        x.commit()
        if x.is_finished:
            break
    return x


def _probabilities(t: float, s: float, eta: float, variant: str) -> tuple[float, float]:
    """From time t to the earlier time s: the probability that a token is re-masked, and that a mask is filled."""
    alpha_t, alpha_s = _alpha(t, variant), _alpha(s, variant)
    sigma_max = min((1 - alpha_s) / alpha_t, 1) if alpha_t else 1
    sigma = eta * sigma_max if variant == "rescale" else min(eta, sigma_max)
    if variant == "loop" and not LOOP_TO < t <= LOOP_FROM:
        sigma = 0
    return sigma, (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)


def _alpha(t: float, variant: str) -> float:
    """The share of tokens that are unmasked at time t, which runs from 1 to 0."""
    if variant != "loop":
        return 1 - t
    if t > LOOP_FROM:
        return LOOP_ALPHA * (1 - t) / (1 - LOOP_FROM)
    return LOOP_ALPHA if t > LOOP_TO else 1 - (1 - LOOP_ALPHA) * t / LOOP_TO
