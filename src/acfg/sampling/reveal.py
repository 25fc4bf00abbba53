"""From guided logits to a candidate for each mask, and from candidates to the ones that a step reveals."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.errors import NanError
from acfg.method import confidence
from acfg.method.prediction import Prediction, logit_chunks
from acfg.models import Runner
from acfg.sampling.logprobs import TokenLogprobs, packed
from acfg.sampling.sequence import Denoising
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import join

Generators = Sequence[tuple[int, torch.Generator | None]]  # for each sequence, its number of rows and its generator
SMALLEST_DRAW = 2**-25  # the middle of the lowest step of a float32 uniform number


class Candidate(NamedTuple):
    token: int
    doubt: float  # of the token: log((1 - c) / c)
    rank: float  # by the settings' order; the lowest is revealed first
    entropy: float  # of its position, in nats; 0 unless the settings bound it
    logprobs: TokenLogprobs | None = None  # where the sequence keeps them


def candidates_for(
    runner: Runner, batch: Sequence[Denoising], predictions: Sequence[Prediction], step_seeds: Sequence[int]
) -> list[list[Candidate]]:
    """For each sequence, a candidate for each of its targets."""
    device, known_ids = runner.device, len(batch[0].tokenizer)
    softmax = runner.blockwise.confidence if runner.blockwise else "plain"
    rng_of = cache(lambda i: seeds.generator(step_seeds[i], "sampling", device))
    pieces, proposals, logprobs = [], [], []
    for chunk, logits in logit_chunks(runner, predictions, choosing_among=known_ids):
        # Neighbours that propose alike do so together.
        runs = [list(run) for _, run in groupby(chunk, lambda piece: _proposing(batch[piece.group]))]
        for run, own in zip(runs, logits.split([sum(piece.size for piece in run) for run in runs]), strict=True):
            settings = batch[run[0].group].settings
            is_random = settings.temperature or settings.order == "random"
            rngs = [(piece.size, rng_of(piece.group)) for piece in run] if is_random else []
            proposals.append(propose(own, settings, runner.mask_id, known_ids, rngs, softmax))
            if wanted := batch[run[0].group].logprobs:
                allowed = writable(own, runner.mask_id, known_ids)
                logprobs.append(packed(own, allowed, proposals[-1][:, 0].long(), wanted.top))
        pieces += chunk

    fetched = iter(join(proposals).cpu().tolist())  # the host waits for the device
    candidates: list[list[Candidate]] = [[] for _ in batch]
    fetched_logprobs = (TokenLogprobs.unpacked(row) for rows in logprobs for row in rows.tolist())
    for piece in pieces:
        for token, doubt, rank, entropy in islice(fetched, piece.size):
            own_logprobs = next(fetched_logprobs) if batch[piece.group].logprobs else None
            candidates[piece.group].append(Candidate(int(token), doubt, rank, entropy, own_logprobs))
    return candidates


def _proposing(sequence: Denoising) -> tuple[object, ...]:
    """All that its candidates are made from, but for the logits and the noise."""
    settings = sequence.settings
    rules = settings.is_parallel, settings.entropy_bound is None, sequence.logprobs and sequence.logprobs.top
    return settings.temperature, settings.top_k, settings.top_p, settings.order, settings.schedule, *rules


def propose(
    logits: Tensor, settings: Settings, mask_id: int, known_ids: int, rngs: Generators = (), softmax: str = "plain"
) -> Tensor:
    """Logits [rows, V] to the fields of `Candidate` [rows, 4], packed so that one transfer fetches them."""
    allowed = writable(logits, mask_id, known_ids)
    if settings.temperature:
        # The Gumbel race, unlike an inverse CDF, gives the same token when rounding moves the logits a little.
        noise = _drawn(torch.empty_like(allowed), Tensor.exponential_, rngs)
        noise.masked_fill_(noise == 0, SMALLEST_DRAW)  # on MPS it can be 0, which would win whatever its logit
        allowed = _sharpen(allowed, settings).sub_(noise.log_())
    tokens = allowed.argmax(-1)

    if settings.schedule == "dream" and not settings.is_parallel:
        logits = _sharpen(logits, settings)
    elif settings.temperature and softmax != "plain":
        logits = _sharpen(logits, settings) if softmax == "filtered" else _tempered(logits, settings.temperature)
    doubt = confidence.token_doubt(logits, tokens)
    if settings.order == "confidence":
        rank = doubt
    elif settings.order == "random":
        rank = _drawn(torch.empty_like(doubt), Tensor.uniform_, rngs)
    elif settings.order == "sequential":
        rank = torch.zeros_like(doubt)  # a tie goes to the earlier position
    else:
        rank = confidence.doubt(settings.order, logits, tokens)
    entropy = torch.zeros_like(doubt) if settings.entropy_bound is None else confidence.entropy_doubt(logits)
    return torch.stack([tokens.float(), doubt, rank, entropy], dim=1)  # float32 holds ids up to 2^24 exactly


def _drawn(empty: Tensor, fill: Callable[..., Tensor], rngs: Generators) -> Tensor:
    """Each sequence's rows come from its own generator, so that its result does not depend on the batch."""
    for rows, (_, rng) in zip(empty.split([size for size, _ in rngs]), rngs, strict=True):
        fill(rows, generator=rng)
    return empty


def writable(logits: Tensor, mask_id: int, known_ids: int) -> Tensor:
    """A copy, without the mask and the ids that the tokenizer lacks."""
    allowed = logits[:, :known_ids].clone()
    allowed[:, mask_id] = -torch.inf
    return allowed


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, 1e-20))


def _sharpen(logits: Tensor, settings: Settings) -> Tensor:
    """Temperature, top-p and top-k. Top-p keeps a token if the mass ranked above it is at most top_p."""
    if settings.temperature:
        logits = _tempered(logits, settings.temperature)
    top_p = 1 if settings.top_p is None else settings.top_p
    if settings.top_k is None and top_p == 1:
        return logits
    best, tokens = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    if top_p < 1:
        mass = (best - logits.logsumexp(-1, keepdim=True)).exp_().cumsum_(-1)
        best[:, 1:].masked_fill_(mass[:, :-1] > top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, best)


def written(sequence: Denoising, candidates: list[Candidate]) -> dict[int, int]:
    """What the sequence's step writes, given a candidate for each of its targets: position -> id."""
    if any(math.isnan(candidate.doubt) for candidate in candidates):
        raise NanError
    settings, at, tokens = sequence.settings, dict(zip(sequence.targets, candidates, strict=True)), {}
    if holes := sequence.holes:
        rule = sequence.quota, settings, sequence.tokenizer.end_ids, sequence.grid is not None
        tokens = {holes[i]: at[holes[i]].token for i in choose([at[hole] for hole in holes], *rule)}
    if settings.edit_threshold is not None:
        limit, standing = _doubt_at(settings.edit_threshold), sequence.ids[sequence.targets].tolist()
        for (position, candidate), token in zip(at.items(), standing, strict=True):
            if token not in (sequence.tokenizer.mask_id, candidate.token) and candidate.doubt < limit:
                tokens[position] = candidate.token
    return tokens


def choose(
    candidates: list[Candidate], count: int, settings: Settings, end_ids: Collection[int], is_blockwise: bool = False
) -> list[int]:
    """The indices of the `count` best candidates, or of those that the settings' parallel rule takes."""
    deferred = [settings.defer_eos and candidate.token in end_ids for candidate in candidates]
    order = sorted(range(len(candidates)), key=lambda i: (deferred[i], candidates[i].rank))
    if not settings.is_parallel:
        return sorted(order[:count])

    best, *others = (i for i in order if deferred[i] == deferred[order[0]])
    if settings.threshold is not None:
        limit = _doubt_at(settings.threshold)
        if is_blockwise:  # those strictly above the threshold, unless the schedule asks for more
            sure = [i for i in (best, *others) if candidates[i].doubt < limit]
            return sorted(sure if len(sure) >= count else order[:count])
        return sorted([best, *(i for i in others if candidates[i].doubt <= limit)])
    if settings.factor is not None:
        surest = sorted([best, *others], key=lambda i: candidates[i].doubt)
        return sorted(surest[: _count_by_factor([candidates[i].doubt for i in surest], settings.factor)])
    assert settings.entropy_bound is not None
    entropies = [candidates[i].entropy for i in (best, *others)]
    return sorted([best, *others][: _count_by_entropy(entropies, settings.entropy_bound)])


def _doubt_at(confidence: float) -> float:
    return torch.tensor(1 - confidence, dtype=torch.float64).logit().item()


def _count_by_factor(doubts: list[float], factor: float) -> int:
    """Fast-dLLM's rule: the largest n with (n + 1)(1 - c) < factor, for c the n-th highest confidence."""
    misses = torch.tensor(doubts, dtype=torch.float64).sigmoid().tolist()  # 1 - c
    return max((n for n, miss in enumerate(misses, 1) if (n + 1) * miss < factor), default=1)


def _count_by_entropy(entropies: list[float], bound: float) -> int:
    """After arXiv 2505.24857: the longest run whose entropies, less their largest, sum to at most the bound."""
    runs = zip(accumulate(entropies), accumulate(entropies, max), strict=True)
    return max(n for n, (total, largest) in enumerate(runs, 1) if total - largest <= bound)
