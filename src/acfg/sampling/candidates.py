"""From guided logits to a candidate token for each position, for all the requests of a step at once."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from acfg.method import confidence
from acfg.method.mixing import GuidedPasses, logit_chunks
from acfg.models import Model, runner_of
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import join

Generators = Sequence[tuple[int, torch.Generator | None]]  # for each request, its number of rows and its generator
COLUMNS = 6
SMALLEST_DRAW = 2**-25  # half the spacing of float32 uniform random numbers


class CandidateRequest(NamedTuple):
    """What is needed to sample the candidate tokens for one request."""

    passes: GuidedPasses
    positions: Tensor  # [t] among the passes' targets, in any order
    settings: Settings
    seed: int


def candidates_for(model: Model, requests: Sequence[CandidateRequest]) -> list[Tensor]:
    """Sample each request's candidates, as a tensor [t, COLUMNS] on the host. See `propose`."""
    runner, tokenizer_size = runner_of(model), len(model.tokenizer)
    softmax = runner.blockwise.confidence if runner.blockwise else "plain"
    rng_of = cache(lambda i: seeds.generator(requests[i].seed, "sampling", runner.device))
    pieces, proposals = [], []
    for chunk, logits in logit_chunks(runner, [each.passes for each in requests], tokenizer_size):
        # Batch adjacent requests that have the same sampling settings.
        runs = [list(run) for _, run in groupby(chunk, lambda piece: _sampling_key(requests[piece.group].settings))]
        for run, own in zip(runs, logits.split([sum(piece.size for piece in run) for run in runs]), strict=True):
            settings = requests[run[0].group].settings
            rngs = [(piece.size, rng_of(piece.group)) for piece in run] if settings.is_random else []
            forbidden = None
            if settings.constraint:
                queries = [(requests[piece.group].passes.query, slice(piece.start, piece.stop)) for piece in run]
                forbidden = join([cast(Tensor, x.forbidden_tokens(rows, own.device)) for x, rows in queries])
            proposals.append(propose(own, settings, runner.mask_id, tokenizer_size, rngs, softmax, forbidden))
        pieces += chunk

    fetched = join(proposals).cpu() if proposals else torch.empty(0, COLUMNS)  # the host waits for the device
    parts: list[list[Tensor]] = [[] for _ in requests]
    for piece, rows in zip(pieces, fetched.split([piece.size for piece in pieces]), strict=True):
        parts[piece.group].append(rows)
    pairs = zip(requests, parts, strict=True)
    return [_select_rows(each.positions, each.passes.cond.targets, join(own)) for each, own in pairs]


def _select_rows(positions: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
    return rows if positions is targets else rows[torch.searchsorted(targets, positions)]


def _sampling_key(settings: Settings) -> tuple[object, ...]:
    rules = settings.is_parallel, settings.entropy_bound is None, settings.logprobs, settings.constraint is None
    return settings.temperature, settings.top_k, settings.top_p, settings.order, settings.schedule, *rules


def propose(
    logits: Tensor,
    settings: Settings,
    mask_id: int,
    tokenizer_size: int,
    rngs: Generators = (),
    softmax: str = "plain",
    forbidden: Tensor | None = None,
) -> Tensor:
    """Sample a token for each row of `logits` [rows, V]. The result is one tensor, for a single transfer.

    Its columns are the token, its doubt, its rank by `order` (the lowest is unmasked first), the position's entropy
    (0 without `entropy_bound`), and its doubt in the distribution that it was drawn from (only with `logprobs`).
    The last is the likeliest token, with `entropy_bound`, and otherwise the drawn one again.
    `forbidden` [rows, V] has the tokens that a constraint excludes.
    """
    if forbidden is not None:
        logits = logits.masked_fill(forbidden, -torch.inf)
    drawn_from, allowed = logits, valid_logits(logits, mask_id, tokenizer_size)
    best = None if settings.entropy_bound is None else allowed.argmax(-1)
    if settings.temperature:
        # The Gumbel-max trick, unlike an inverse CDF, gives the same token when rounding moves the logits a little.
        noise = _fill_random(torch.empty_like(allowed), Tensor.exponential_, rngs)
        noise.masked_fill_(noise == 0, SMALLEST_DRAW)  # on MPS it can be 0, which would win whatever its logit
        drawn_from = _apply_filters(allowed, settings)
        allowed = torch.sub(drawn_from, noise.log_(), out=noise)
    tokens = allowed.argmax(-1)

    if (settings.schedule == "dream" and not settings.is_parallel) or (settings.temperature and softmax == "filtered"):
        logits = _apply_filters(logits, settings)
    elif settings.temperature and softmax == "tempered":
        logits = _apply_temperature(logits, settings.temperature)
    doubt = confidence.token_doubt(logits, tokens)
    if settings.order == "confidence":
        rank = doubt
    elif settings.order == "random":
        rank = _fill_random(torch.empty_like(doubt), Tensor.uniform_, rngs)
    elif settings.order == "sequential":
        rank = torch.zeros_like(doubt)  # a tie goes to the earlier position
    else:
        rank = confidence.doubt(settings.order, logits, tokens)
    entropy = torch.zeros_like(doubt)
    if settings.entropy_bound is not None:
        entropy = rank if settings.order == "entropy" else confidence.entropy_doubt(logits)
    drawn = confidence.token_doubt(drawn_from, tokens) if settings.logprobs and drawn_from is not logits else doubt
    best = tokens if best is None else best
    return torch.stack([tokens.float(), doubt, rank, entropy, drawn, best.float()], dim=1)  # exact for ids up to 2^24


def drawing_logits(logits: Tensor, settings: Settings, model: Model) -> Tensor:
    """The logits of the distribution that `propose` draws from."""
    if not settings.temperature:
        return logits
    return _apply_filters(valid_logits(logits, model.mask_id, len(model.tokenizer)), settings)


def _fill_random(empty: Tensor, fill: Callable[..., Tensor], rngs: Generators) -> Tensor:
    """Each sequence's rows come from its own generator, so that its result does not depend on the batch."""
    for rows, (_, rng) in zip(empty.split([size for size, _ in rngs]), rngs, strict=True):
        fill(rows, generator=rng)
    return empty


def valid_logits(logits: Tensor, mask_id: int, tokenizer_size: int) -> Tensor:
    """A copy of the logits that excludes the mask token and any ids beyond the tokenizer's vocabulary."""
    allowed = logits[:, :tokenizer_size].clone()
    allowed[:, mask_id] = -torch.inf
    return allowed


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, 1e-20))


def _apply_filters(logits: Tensor, settings: Settings) -> Tensor:
    """Apply temperature, top-p and top-k. Top-p keeps a token if the mass ranked above it is at most top_p."""
    if settings.temperature:
        logits = _apply_temperature(logits, settings.temperature)
    top_p = 1 if settings.top_p is None else settings.top_p
    if settings.top_k is None and top_p == 1:
        return logits
    best, tokens = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    if top_p < 1:
        mass = (best - logits.logsumexp(-1, keepdim=True)).exp_().cumsum_(-1)
        best[:, 1:].masked_fill_(mass[:, :-1] > top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, best)
