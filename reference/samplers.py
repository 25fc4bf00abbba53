"""Published samplers as plain code. Dream's and Fast-dLLM's are unguided, and return the answer after every step."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from reference.network import PlainNetwork
from reference.plain import Model, Predictor, doubt


def _candidates(logits: Tensor, mask_id: int, known_ids: int) -> Tensor:
    return logits[:, :known_ids].index_fill(1, torch.tensor(mask_id), -torch.inf).argmax(-1)


def dream(
    model: Model,
    prompt: list[int],
    mask_id: int,
    known_ids: int,
    length: int,
    steps: int,
    order: str,
    top_k: int | None = None,
    top_p: float | None = None,
) -> list[list[int]]:
    """Steps that reveal nothing are left out."""
    x, answers = torch.tensor(prompt + [mask_id] * length), []
    times = torch.linspace(1, 0.001, steps + 1, dtype=torch.float64)
    for step in range(steps):
        masked = (x == mask_id).nonzero()[:, 0]
        count = int(len(masked) * (1 - times[step + 1] / times[step])) if step < steps - 1 else len(masked)
        logits = model(x)[masked].double()
        candidates = _candidates(logits, mask_id, known_ids)
        p, tokens = logits.softmax(-1).sort(descending=True)
        if top_p:
            p[p.cumsum(-1) - p > top_p] = 0
        if top_k:
            p[:, top_k:] = 0
        p /= p.sum(-1, keepdim=True)
        confidence = {
            "confidence": p[tokens == candidates[:, None]],
            "margin": p[:, 0] - p[:, 1],
            "entropy": p.xlogy(p).sum(-1),
        }[order]
        chosen = confidence.argsort(descending=True, stable=True)[:count]
        x[masked[chosen]] = candidates[chosen]
        if count:
            answers.append(x[len(prompt) :].tolist())
    return answers


class _Remembering(PlainNetwork):
    """Outside `window`, keys and values are those in `kept`: the first that it computed."""

    window = slice(None)
    kept: dict[str, Tensor]

    def linear(self, x: Tensor, name: str) -> Tensor:
        fresh = super().linear(x, name)
        if not name.endswith(("k_proj", "v_proj")):
            return fresh
        mixed = self.kept.setdefault(name, fresh).clone()
        mixed[:, self.window] = fresh[:, self.window]
        return mixed


def fast_dllm(
    folder: Path,
    prompt: list[int],
    mask_id: int,
    known_ids: int,
    length: int,
    block: int,
    cache: str,
    threshold: float | None,
) -> list[list[int]]:
    """A step reveals the block's most confident token, and every other that reaches the threshold."""
    network, x, answers = _Remembering(folder), torch.tensor(prompt + [mask_id] * length), []
    for start in range(len(prompt), len(x), block):
        network.kept = {}
        network.window = {"none": slice(None), "prefix": slice(start, None), "dual": slice(start, start + block)}[cache]
        while len(masked := start + (x[start : start + block] == mask_id).nonzero()[:, 0]):
            logits = network(x)[masked].double()
            candidates = _candidates(logits, mask_id, known_ids)
            confidence = logits.softmax(-1)[range(len(masked)), candidates]
            chosen = confidence >= (torch.inf if threshold is None else threshold)
            chosen[confidence.argmax()] = True
            x[masked[chosen]] = candidates[chosen]
            answers.append(x[len(prompt) :].tolist())
    return answers


def _best(predict: Predictor, x: Tensor, mask_id: int, known_ids: int) -> tuple[Tensor, Tensor]:
    """The masked positions, most confident first, and their likeliest tokens."""
    masked = (x == mask_id).nonzero()[:, 0]
    logits = predict(x)[masked]
    tokens = _candidates(logits, mask_id, known_ids)
    order = doubt(logits, tokens).argsort(stable=True)
    return masked[order], tokens[order]


def remdm_rates(t: float, dt: float, eta: float, variant: str) -> tuple[float, float]:
    """The ReMDM posterior for one step back from time t: P(a token becomes a mask), and P(a mask stays one)."""
    t_on, t_off, alpha_on = 0.55, 0.05, 0.9

    def alpha(t: float) -> float:
        if variant != "loop":
            return 1 - t
        return float(np.interp(t, [0, t_off, t_on, 1], [1, alpha_on, alpha_on, 0]))

    alpha_t, alpha_s = alpha(t), alpha(t - dt)
    sigma_max = 1.0 if alpha_t == 0 else min(1.0, (1 - alpha_s) / alpha_t)
    sigma = {
        "cap": min(eta, sigma_max),
        "rescale": eta * sigma_max,
        "loop": min(eta, sigma_max) if t_off < t <= t_on else 0.0,
    }[variant]
    return sigma, (1 - alpha_s - sigma * alpha_t) / (1 - alpha_t)


def remdm(
    predict: Predictor,
    prompt: list[int],
    mask_id: int,
    known_ids: int,
    length: int,
    steps: int,
    eta: float,
    variant: str,
    rng: torch.Generator,
) -> list[int]:
    """Greedy tokens. As many masks are revealed as the posterior draws, but the most confident ones."""
    x = torch.tensor(prompt + [mask_id] * length)
    for step in range(steps):
        sigma, stay = remdm_rates(1 - step / steps, 1 / steps, eta, variant)
        draws, was_mask = torch.rand(length, generator=rng, dtype=torch.float64), x[len(prompt) :] == mask_id
        if count := int((was_mask & (draws < 1 - stay)).sum()):
            positions, tokens = _best(predict, x, mask_id, known_ids)
            x[positions[:count]] = tokens[:count]
        x[len(prompt) :][~was_mask & (draws < sigma)] = mask_id
    return x[len(prompt) :].tolist()


def smc(
    predict: Predictor,
    draw: Callable[[Tensor], Tensor],
    prompt: list[int],
    mask_id: int,
    length: int,
    particles: int,
    reward: Callable[[list[int]], float] | None,
    strength: float,
    every: int,
    rng: torch.Generator,
) -> list[int]:
    """One token a step. `draw` maps a particle's ids to a sampled token for each of its masks."""
    xs = torch.tensor([prompt + [mask_id] * length] * particles)
    log_probs, scores, resampled_at = torch.zeros(3, particles, dtype=torch.float64)
    for step in range(1, length + 1):
        for i, x in enumerate(xs):
            masked, tokens = (x == mask_id).nonzero()[:, 0], draw(x)
            own = predict(x)[masked].double().log_softmax(-1)[range(len(masked)), tokens]
            guess = x.index_put((masked,), tokens)
            x[masked[own.argmax()]] = tokens[own.argmax()]
            log_probs[i] += own.max()
            scores[i] = reward(guess[len(prompt) :].tolist()) if reward else log_probs[i]
        weights = (strength * (scores - resampled_at)).softmax(0)
        if every and step % every == 0 and (reward or 1 / (weights**2).sum() < particles / 2):
            parents = torch.multinomial(weights, particles, replacement=True, generator=rng)
            xs, log_probs, scores, resampled_at = xs[parents], log_probs[parents], scores[parents], scores[parents]
    return xs[scores.argmax(), len(prompt) :].tolist()


def speculative(
    predict: Predictor, prompt: list[int], mask_id: int, known_ids: int, length: int, depth: int
) -> tuple[list[int], int]:
    """The answer, and the number of steps. All of a step's drafts would run as one batch."""
    x, steps = torch.tensor(prompt + [mask_id] * length), 1
    positions, tokens = _best(predict, x, mask_id, known_ids)
    while len(positions) > 1:
        counts = range(1, min(depth, len(positions) - 1) + 1)  # a draft without masks needs no prediction
        drafts = [x.index_put((positions[:k],), tokens[:k]) for k in counts]
        steps += 1
        for x, following in zip(drafts, [*drafts[1:], None], strict=True):
            positions, tokens = _best(predict, x, mask_id, known_ids)
            if following is None or not x.index_put((positions[:1],), tokens[:1]).equal(following):
                break
    return x.index_put((positions,), tokens)[len(prompt) :].tolist(), steps
