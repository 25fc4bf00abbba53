"""From guided logits to a `Prediction`: a candidate token for each position, and the rules that choose among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any, cast

import torch
from torch import Tensor

from acfg.errors import as_list, check_integer
from acfg.method import confidence
from acfg.method.mixing import GuidedPasses, logit_chunks, valid_logits
from acfg.models.model import Model
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import join, tensor_of, upload

Generators = Sequence[tuple[int, torch.Generator | None]]  # for each request, its number of rows and its generator
# The columns of a table of candidates. It has one row for each position, so that one transfer brings it to the host.
TOKEN, DOUBT = 0, 1
RANK = 2  # by the setting `order`: the lowest is unmasked first
ENTROPY = 3  # of the position; 0 without `entropy_bound`
DRAWN_DOUBT = 4  # the token's doubt in the distribution that it was drawn from; only with `logprobs`
BEST = 5  # the likeliest token; without `entropy_bound`, the drawn one again
NO_CANDIDATES = torch.empty(0, 6)
LOGITS = ("logits", "_uncut", "unguided")  # the large attributes of a prediction, which are computed when they are read
SMALLEST_DRAW = 2**-25  # half the spacing of float32 uniform random numbers


class Prediction:
    """The guided prediction at t `positions`. All but the logits are on the CPU."""

    def __init__(
        self, model: Model, settings: Settings, ids: Tensor, positions: Tensor, seed: int, passes: GuidedPasses | None
    ) -> None:
        self._model, self._settings, self._ids, self._seed = model, settings, ids, seed
        self.positions, self._passes = positions, passes  # no passes if there are no positions
        self._candidates, self._rows = NO_CANDIDATES, list[list[float]]()  # `draw_candidates` sets both to one table
        self._choice: tuple[int, Any, list[int]] | None = None  # the last call of `choose`, and its result

    @cached_property
    def tokens(self) -> Tensor:
        """[t] a candidate for each position, under the run's temperature and filters."""
        return tensor_of([int(row[TOKEN]) for row in self._rows])

    @cached_property
    def doubt(self) -> Tensor:
        """[t] log((1 - c) / c) for each confidence c. It still ranks candidates when c rounds to 1."""
        return self._candidates[:, DOUBT].clone()

    @cached_property
    def confidence(self) -> Tensor:
        """[t] each candidate's probability."""
        return self._candidates[:, DOUBT].neg().sigmoid()

    @property
    def entropy(self) -> Tensor:
        """[t] each position's entropy. It needs the setting `entropy_bound`, as does `best`."""
        return self._with_entropy_bound(ENTROPY).clone()

    @property
    def best(self) -> Tensor:
        """[t] the likeliest token at each position."""
        return self._with_entropy_bound(BEST).long()

    def _with_entropy_bound(self, column: int) -> Tensor:
        if self._settings.entropy_bound is None:
            raise ValueError("p.entropy and p.best are computed only if entropy_bound is set: use p.logits")
        return self._candidates[:, column]

    def _signal(self) -> Callable[[], Tensor]:
        """For self-conditioning. The logits are computed again when they are read, since they are too large to keep."""
        if self._passes and self._passes.query.noise:
            self._passes.query.noise.signal = None  # or each prediction would keep all earlier ones alive
        return lambda: self._logits() / (self._settings.temperature or 1)

    @cached_property
    def logits(self) -> Tensor:
        """[t, V] the guided logits, in float32 on the model's device. They are computed only if read."""
        return self._logits(tokenizer_size=len(self._model.tokenizer))

    @cached_property
    def unguided(self) -> Tensor:
        """[t, V] the same, from the conditional pass alone."""
        return self._logits(is_guided=False)

    @property
    def ranking(self) -> Tensor:
        """[t] indices into this prediction, best first, by the settings `order` and `defer_eos`."""
        return tensor_of([i for _, _, i in sorted(self._sort_keys())])

    def choose(self, count: int, among: Any = None) -> Tensor:
        """The indices that the default sampler would write: the `count` best masks, or those that parallel decoding
        selects, plus any edits under `edit_threshold`. `among` limits the choice to some positions."""
        count = as_list(count)  # a 0-d tensor becomes an int
        check_integer("count", count, low=0)
        settings, mask_id = self._settings, self._model.mask_id
        current, rows = self._ids.take(self.positions).tolist(), self._rows
        keys = self._sort_keys()
        if among is not None:
            allowed = set(as_list(among))
            keys = [key for key, position in zip(keys, self.positions.tolist(), strict=True) if position in allowed]
        masks = sorted(key for key in keys if current[key[2]] == mask_id)
        chosen = [i for _, _, i in masks[:count]]
        if settings.is_parallel and masks:
            order = [i for is_deferred, _, i in masks if is_deferred == masks[0][0]]
            chosen = _choose_in_parallel(order, rows, settings, chosen if self._model.block else None)
        if settings.edit_threshold is not None:
            limit = _confidence_to_doubt(settings.edit_threshold)
            chosen += [i for *_, i in keys if current[i] not in (mask_id, rows[i][TOKEN]) and rows[i][DOUBT] < limit]
        self._choice = count, among, chosen
        return tensor_of(sorted(chosen))

    def _redraw(self, row: int, forbidden: Tensor, is_greedy: bool) -> list[float]:
        """Another candidate for this row, without the tokens in `forbidden` [1, V]."""
        assert self._passes
        for name in LOGITS:  # the constraint wins over a cut, or a `mix`, that leaves it no token
            logits = getattr(self, name)[row, None]
            if not (logits.isneginf() | forbidden).all():
                break
        model, settings = self._model, replace(self._settings, temperature=0) if is_greedy else self._settings
        rng = seeds.generator(seeds.derive(self._passes.query.seed, int(self.positions[row])), "redraw", logits.device)
        return propose(model, logits, settings, [(1, rng)], forbidden)[0].tolist()

    def _drawing_logits(self, row: int) -> Tensor:
        """[V] the logits of the distribution that this row's candidate was drawn from."""
        assert self._passes
        logits, model, x = self.logits[row, None], self._model, self._passes.query
        target = x.targets.tolist().index(int(self.positions[row]))
        if (forbidden := x.forbidden_tokens(slice(target, target + 1), logits.device)) is not None:
            logits = logits.masked_fill(forbidden, -torch.inf)
        if self._settings.temperature:
            logits = _apply_filters(valid_logits(logits, model.mask_id, len(model.tokenizer)), self._settings)
        return logits[0]

    @cached_property
    def _uncut(self) -> Tensor:
        return self._logits()

    def _sort_keys(self) -> list[tuple[bool, float, int]]:
        """For each candidate: whether it is a deferred end token, its rank, and its index, which breaks ties."""
        deferred = self._model.tokenizer.end_ids if self._settings.defer_eos else ()
        return [(row[TOKEN] in deferred, row[RANK], i) for i, row in enumerate(self._rows)]

    @torch.no_grad()
    def _logits(self, is_guided: bool = True, tokenizer_size: int | None = None) -> Tensor:
        if self._passes is None:
            return torch.empty(0, self._model.vocabulary, device=self._model.device)
        passes = self._passes if is_guided else GuidedPasses(self._passes.query, self._passes.cond)
        logits = join([chunk for _, chunk in logit_chunks(passes.cond.runner, [passes], tokenizer_size)])
        # Indexing also makes a copy, with which a sampler can take gradients.
        return logits[upload(torch.searchsorted(passes.cond.targets, self.positions), logits.device)]


def _choose_in_parallel(
    order: list[int], rows: list[list[float]], settings: Settings, scheduled: list[int] | None
) -> list[int]:
    """The indices that parallel decoding unmasks, out of `order`, which holds the masks' indices, best first.

    Under `threshold`, a block diffusion model falls back to the `scheduled` ones if too few masks pass it.
    """
    if settings.threshold is not None:
        limit = _confidence_to_doubt(settings.threshold)
        if scheduled is None:
            return [order[0], *(i for i in order[1:] if rows[i][DOUBT] <= limit)]
        confident = [i for i in order if rows[i][DOUBT] < limit]
        return confident if len(confident) >= len(scheduled) else scheduled
    if settings.factor is not None:
        # Fast-dLLM's rule: the largest n with (n + 1)(1 - c) < factor, for c the n-th highest confidence.
        order = sorted(order, key=lambda i: rows[i][DOUBT])
        misses = torch.tensor([rows[i][DOUBT] for i in order], dtype=torch.float64).sigmoid().tolist()  # 1 - c
        return order[: max((n for n, miss in enumerate(misses, 1) if (n + 1) * miss < settings.factor), default=1)]
    # After arXiv 2505.24857: the longest prefix whose entropies, without the largest, sum to at most the bound.
    entropies = [rows[i][ENTROPY] for i in order]
    runs = enumerate(zip(accumulate(entropies), accumulate(entropies, max), strict=True), 1)
    return order[: max(n for n, (total, largest) in runs if total - largest <= (settings.entropy_bound or 0))]


def _confidence_to_doubt(confidence: float) -> float:
    return torch.tensor(1 - confidence, dtype=torch.float64).logit().item()


def draw_candidates(model: Model, predictions: Sequence[Prediction]) -> None:
    """Sample the candidates of all the predictions of a step at once."""
    runner, tokenizer_size = model.runner, len(model.tokenizer)
    predictions, passes = [p for p in predictions if p._passes], [p._passes for p in predictions if p._passes]
    rng_of = cache(lambda i: seeds.generator(predictions[i]._seed, "sampling", runner.device))
    pieces, tables = [], []
    for chunk, logits in logit_chunks(runner, passes, tokenizer_size):
        # Batch adjacent predictions that have the same sampling settings.
        runs = [list(run) for _, run in groupby(chunk, lambda piece: _sampling_key(predictions[piece.group]._settings))]
        for run, own in zip(runs, logits.split([sum(piece.size for piece in run) for run in runs]), strict=True):
            settings = predictions[run[0].group]._settings
            rngs = [(piece.size, rng_of(piece.group)) for piece in run] if settings.is_random else []
            forbidden = None
            if settings.constraint:
                queries = [(passes[piece.group].query, slice(piece.start, piece.stop)) for piece in run]
                forbidden = join([cast(Tensor, x.forbidden_tokens(rows, own.device)) for x, rows in queries])
            tables.append(propose(model, own, settings, rngs, forbidden))
        pieces += chunk

    fetched = join(tables or [NO_CANDIDATES]).cpu()  # the host waits for the device
    parts: list[list[Tensor]] = [[] for _ in predictions]
    for piece, rows in zip(pieces, fetched.split([piece.size for piece in pieces]), strict=True):
        parts[piece.group].append(rows)
    for p, step, part in zip(predictions, passes, parts, strict=True):
        table, targets = join(part), step.cond.targets
        p._candidates = table if p.positions is targets else table[torch.searchsorted(targets, p.positions)]
        p._rows = p._candidates.tolist()


def _sampling_key(settings: Settings) -> tuple[object, ...]:
    rules = settings.is_parallel, settings.entropy_bound is None, settings.logprobs, settings.constraint is None
    return settings.temperature, settings.top_k, settings.top_p, settings.order, settings.schedule, *rules


def propose(
    model: Model, logits: Tensor, settings: Settings, rngs: Generators = (), forbidden: Tensor | None = None
) -> Tensor:
    """Sample a candidate for each row of `logits` [rows, V], but none of the tokens in `forbidden` [rows, V]."""
    softmax = model.runner.blockwise.confidence if model.runner.blockwise else "plain"
    if forbidden is not None:
        logits = logits.masked_fill(forbidden, -torch.inf)
    drawn_from, allowed = logits, valid_logits(logits, model.mask_id, len(model.tokenizer))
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


def _fill_random(empty: Tensor, fill: Callable[..., Tensor], rngs: Generators) -> Tensor:
    """Each sequence's rows come from its own generator, so that its result does not depend on the batch."""
    for rows, (_, rng) in zip(empty.split([size for size, _ in rngs]), rngs, strict=True):
        fill(rows, generator=rng)
    return empty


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
