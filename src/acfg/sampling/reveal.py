"""From guided logits to a candidate for each mask, and from candidates to the ones that a step reveals."""

import math
from collections.abc import Collection, Sequence
from itertools import islice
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
    """Logits [rows, V] to the fields of `Candidate` [rows, 3], packed so that one transfer fetches them."""
    allowed = writable(logits, mask_id, known_ids)
    if settings.temperature:
        # The Gumbel race, unlike an inverse CDF, gives the same token when rounding moves the logits a little.
        noise = torch.empty_like(allowed).exponential_(generator=rng).clamp_(min=1e-30).log_()
        allowed = _sharpen(allowed, settings).sub_(noise)
    tokens = allowed.argmax(-1)

    if settings.schedule == "dream" and settings.threshold is None:
        logits = _sharpen(logits, settings)
    doubt = confidence.token_doubt(logits, tokens)
    if settings.order == "confidence":
        rank = doubt
    elif settings.order == "random":
        rank = torch.rand(len(doubt), generator=rng, device=doubt.device)
    else:
        rank = confidence.doubt(settings.order, logits, tokens)
    return torch.stack([tokens.float(), doubt, rank], dim=1)  # float32 holds ids up to 2^24 exactly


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
    """The indices of the `count` best candidates, and of every other that reaches the threshold."""
    if any(math.isnan(candidate.doubt) for candidate in candidates):
        raise NanError
    deferred = [settings.defer_eos and candidate.token in end_ids for candidate in candidates]
    order = sorted(range(len(candidates)), key=lambda i: (deferred[i], candidates[i].rank))
    chosen = order[:count]
    if settings.threshold is not None:
        limit = torch.tensor(1 - settings.threshold, dtype=torch.float64).logit().item()
        chosen += [i for i in order[count:] if candidates[i].doubt <= limit and deferred[i] == deferred[order[0]]]
    return sorted(chosen)
