"""From guided logits to a candidate for each mask, and from candidates to the ones that a step reveals."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.errors import NanError
from acfg.method import confidence
from acfg.method.prediction import Prediction, logit_chunks
from acfg.models import Runner
from acfg.sampling.sequence import Denoising
from acfg.settings import Settings
from acfg.util import seeds


class Candidate(NamedTuple):
    token: int
    doubt: float  # of the token: log((1 - c) / c)
    rank: float  # by the settings' order; the lowest is revealed first
    entropy: float  # of its position, in nats; 0 unless the settings bound it


def candidates_for(
    runner: Runner, batch: Sequence[Denoising], predictions: Sequence[Prediction], step_seeds: Sequence[int]
) -> list[list[Candidate]]:
    """For each sequence, a candidate for each mask of its current block."""
    rngs = [seeds.generator(seed, "sampling", runner.device) for seed in step_seeds]
    proposals: list[list[Tensor]] = [[] for _ in batch]
    known_ids = len(batch[0].tokenizer)
    for i, _, logits in logit_chunks(runner, predictions, choosing_among=known_ids):
        proposals[i].append(propose(logits, batch[i].settings, runner.mask_id, known_ids, rngs[i]))
    # The one point where an exact step waits for the device.
    fetched = iter(torch.cat([part for parts in proposals for part in parts]).tolist())
    return [[Candidate(int(token), *scores) for token, *scores in islice(fetched, len(each.holes))] for each in batch]


def propose(logits: Tensor, settings: Settings, mask_id: int, known_ids: int, rng: torch.Generator | None) -> Tensor:
    """Logits [rows, V] to the fields of `Candidate` [rows, 4], packed so that one transfer fetches them."""
    allowed = writable(logits, mask_id, known_ids)
    if settings.temperature:
        # The Gumbel race, unlike an inverse CDF, gives the same token when rounding moves the logits a little.
        noise = torch.empty_like(allowed).exponential_(generator=rng).clamp_(min=1e-30).log_()
        allowed = _sharpen(allowed, settings).sub_(noise)
    tokens = allowed.argmax(-1)

    if settings.schedule == "dream" and not settings.is_parallel:
        logits = _sharpen(logits, settings)
    doubt = confidence.token_doubt(logits, tokens)
    if settings.order == "confidence":
        rank = doubt
    elif settings.order == "random":
        rank = torch.rand(len(doubt), generator=rng, device=doubt.device)
    else:
        rank = confidence.doubt(settings.order, logits, tokens)
    entropy = torch.zeros_like(doubt) if settings.entropy_bound is None else confidence.entropy_doubt(logits)
    return torch.stack([tokens.float(), doubt, rank, entropy], dim=1)  # float32 holds ids up to 2^24 exactly


def writable(logits: Tensor, mask_id: int, known_ids: int) -> Tensor:
    """A copy, without the mask and the ids that the tokenizer lacks."""
    allowed = logits[:, :known_ids].clone()
    allowed[:, mask_id] = -torch.inf
    return allowed


def _sharpen(logits: Tensor, settings: Settings) -> Tensor:
    """Temperature, top-p and top-k. Top-p keeps a token if the mass ranked above it is at most top_p."""
    if settings.temperature:
        logits = (logits - logits.amax(-1, keepdim=True)).div_(max(settings.temperature, 1e-20))
    top_p = 1 if settings.top_p is None else settings.top_p
    if settings.top_k is None and top_p == 1:
        return logits
    best, tokens = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    if top_p < 1:
        mass = (best - logits.logsumexp(-1, keepdim=True)).exp_().cumsum_(-1)
        best[:, 1:].masked_fill_(mass[:, :-1] > top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, best)


def choose(candidates: list[Candidate], count: int, settings: Settings, end_ids: Collection[int]) -> list[int]:
    """The indices of the `count` best candidates, or of those that the settings' parallel rule takes."""
    if any(math.isnan(candidate.doubt) for candidate in candidates):
        raise NanError
    deferred = [settings.defer_eos and candidate.token in end_ids for candidate in candidates]
    order = sorted(range(len(candidates)), key=lambda i: (deferred[i], candidates[i].rank))
    if not settings.is_parallel:
        return sorted(order[:count])

    best, *others = (i for i in order if deferred[i] == deferred[order[0]])
    if settings.threshold is not None:
        limit = torch.tensor(1 - settings.threshold, dtype=torch.float64).logit().item()
        return sorted([best, *(i for i in others if candidates[i].doubt <= limit)])
    if settings.factor is not None:
        surest = sorted([best, *others], key=lambda i: candidates[i].doubt)
        return sorted(surest[: _count_by_factor([candidates[i].doubt for i in surest], settings.factor)])
    assert settings.entropy_bound is not None
    entropies = [candidates[i].entropy for i in (best, *others)]
    return sorted([best, *others][: _count_by_entropy(entropies, settings.entropy_bound)])


def _count_by_factor(doubts: list[float], factor: float) -> int:
    """Fast-dLLM's rule: the largest n with (n + 1)(1 - c) < factor, for c the n-th highest confidence."""
    misses = torch.tensor(doubts, dtype=torch.float64).sigmoid().tolist()  # 1 - c
    return max((n for n, miss in enumerate(misses, 1) if (n + 1) * miss < factor), default=1)


def _count_by_entropy(entropies: list[float], bound: float) -> int:
    """After arXiv 2505.24857: the longest run whose entropies, less their largest, sum to at most the bound."""
    runs = zip(accumulate(entropies), accumulate(entropies, max), strict=True)
    return max(n for n, (total, largest) in enumerate(runs, 1) if total - largest <= bound)
