"""Sequential Monte Carlo, after Feynman-Kac steering (arXiv 2501.06848) and github.com/Algolzw/self-rewarding-smc."""

from collections.abc import Callable
from inspect import signature
from math import isfinite

import torch
import torch.nn.functional as F

from acfg.sampling.canvas import Canvas
from acfg.sampling.prediction import Prediction
from acfg.sampling.samplers.default import Loop

REWARD_STRENGTH = 10  # for a reward between 0 and 1, as in Feynman-Kac steering's experiments on text


def smc(
    x: Canvas,
    particles: int = 4,
    reward: Callable[..., float] | None = None,
    strength: float | None = None,
    every: int = 4,
) -> Loop:
    """Denoise `particles` forks side by side, and return the one with the highest score.

    The score is `reward(text)` of the predicted answer. `reward` also gets `prompt` if it has that parameter. Without
    a reward, the score is the log-probability of the fork's own tokens. Every `every` steps, each fork gets the weight
    exp(`strength` times its gain in score). With a reward, `strength` is 10 and the forks are always resampled. Without
    one it is 1, and they are resampled if the effective sample size is below half their number. `every=0` never
    resamples, which is best-of-n.
    """
    if strength is None:
        strength = REWARD_STRENGTH if reward else 1
    forks, steps = [x.fork() for _ in range(particles)], 0
    log_probs, last_scores = torch.zeros(2, particles, dtype=torch.float64)
    for block in x.blocks:
        step = 0
        while active := [i for i, f in enumerate(forks) if len(f.masks_in(block.positions)) and not f.is_finished]:
            step, steps = step + 1, steps + 1
            may_resample = every and steps % every == 0
            # A reward reads the whole predicted answer. A block diffusion model cannot predict beyond its block.
            positions = x.answer if reward and may_resample and not x.is_blockwise else block.positions
            predictions = yield [forks[i].predict(forks[i].masks_in(positions)) for i in active]
            for i, p in zip(active, predictions, strict=True):
                chosen = p.choose(block.count(step - 1), among=forks[i].masks_in(block.positions))
                forks[i].write(p.positions[chosen], p.tokens[chosen])
                log_probs[i] += _log_prob(p, chosen, forks[i].ids[p.positions[chosen]])
            if not may_resample:
                continue

            latest = dict(zip(active, predictions, strict=True))
            scores = _rewards(reward, forks, latest) if reward else log_probs
            weights = (strength * (scores - last_scores)).softmax(0)
            if reward or 1 / weights.square().sum() < particles / 2:
                drawn = torch.multinomial(weights, particles, replacement=True, generator=x.rng)
                forks, log_probs, last_scores = [forks[i].fork() for i in drawn], log_probs[drawn], scores[drawn]
    return forks[(_rewards(reward, forks, {}) if reward else log_probs).argmax()]


def _log_prob(p: Prediction, chosen: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
    if written.equal(p.tokens[chosen]):
        return -F.softplus(p.doubt[chosen]).sum()
    # A constraint replaced a candidate, perhaps by one that the plausibility cut had excluded.
    return p.logits[chosen].cpu().log_softmax(-1).gather(1, written[:, None]).clamp(min=-1e4).sum()


def _rewards(reward: Callable[..., float], forks: list[Canvas], predictions: dict[int, Prediction]) -> torch.Tensor:
    extra = {"prompt": forks[0].prompt} if "prompt" in signature(reward).parameters else {}
    values = []
    for i, fork in enumerate(forks):
        if p := predictions.get(i):
            fork = fork.fork()
            fork.write(p.positions, p.tokens)
        values.append(float(reward(fork.text, **extra)))
        if not isfinite(values[-1]):
            raise ValueError(f"its reward must be a finite number, but is {values[-1]} for {fork.text!r:.80}")
    return torch.tensor(values, dtype=torch.float64)
