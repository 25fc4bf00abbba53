"""`Prediction`, which a sampler gets back for a request, and the rules that choose which candidates to write."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from acfg.method.mixing import GuidedPasses, logit_chunks
from acfg.models import Model
from acfg.sampling.candidates import propose
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import join, tensor_of, upload
from acfg.util.checks import as_list, check_integer


class Prediction:
    """The guided prediction at t `positions`. All but the logits are on the CPU."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        ids: Tensor,
        positions: Tensor,
        passes: GuidedPasses | None,  # None if the request had no positions
        candidates: Tensor,  # see `propose`
    ) -> None:
        self._model, self._settings, self._ids, self._passes = model, settings, ids, passes
        self._choice: tuple[int, Any, list[int]] | None = None  # the last call of `choose`, and its result
        self.positions, self._candidates, self._rows = positions, candidates, candidates.tolist()

    @cached_property
    def tokens(self) -> Tensor:
        """[t] a candidate for each position, under the run's temperature and filters."""
        return tensor_of([int(row[0]) for row in self._rows])

    @cached_property
    def doubt(self) -> Tensor:
        """[t] log((1 - c) / c) for each confidence c. It still ranks candidates when c rounds to 1."""
        return self._candidates[:, 1].clone()

    @cached_property
    def confidence(self) -> Tensor:
        """[t] each candidate's probability."""
        return self._candidates[:, 1].neg().sigmoid()

    @property
    def entropy(self) -> Tensor:
        """[t] each position's entropy. It needs the setting `entropy_bound`, as does `best`."""
        return self._with_entropy_bound(3).clone()

    @property
    def best(self) -> Tensor:
        """[t] the likeliest token at each position."""
        return self._with_entropy_bound(5).long()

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
            chosen += [i for _, _, i in keys if current[i] not in (mask_id, rows[i][0]) and rows[i][1] < limit]
        self._choice = count, among, chosen
        return tensor_of(sorted(chosen))

    def _redraw(self, row: int, forbidden: Tensor, is_greedy: bool) -> list[float]:
        """Another candidate for this row, without the tokens in `forbidden` [1, V]."""
        assert self._passes
        model, wider = self._model, (lambda: self.logits, lambda: self._uncut, lambda: self.unguided)
        logits = next(own for read in wider if not ((own := read()[row, None]).isneginf() | forbidden).all())
        settings = replace(self._settings, temperature=0) if is_greedy else self._settings
        rng = seeds.generator(seeds.derive(self._passes.query.seed, int(self.positions[row])), "redraw", logits.device)
        return propose(logits, settings, model.mask_id, len(model.tokenizer), [(1, rng)], forbidden=forbidden)[
            0
        ].tolist()

    @cached_property
    def _uncut(self) -> Tensor:
        return self._logits()

    def _sort_keys(self) -> list[tuple[bool, float, int]]:
        """For each candidate: whether it is a deferred end token, its rank, and its index, which breaks ties."""
        deferred = self._model.tokenizer.end_ids if self._settings.defer_eos else ()
        return [(token in deferred, rank, i) for i, (token, _, rank, *_) in enumerate(self._rows)]

    @torch.no_grad()
    def _logits(self, is_guided: bool = True, tokenizer_size: int | None = None) -> Tensor:
        if self._passes is None:
            return torch.empty(0, self._model._vocabulary, device=self._model.device)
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
            return [order[0], *(i for i in order[1:] if rows[i][1] <= limit)]
        confident = [i for i in order if rows[i][1] < limit]
        return confident if len(confident) >= len(scheduled) else scheduled
    if settings.factor is not None:
        # Fast-dLLM's rule: the largest n with (n + 1)(1 - c) < factor, for c the n-th highest confidence.
        order = sorted(order, key=lambda i: rows[i][1])
        misses = torch.tensor([rows[i][1] for i in order], dtype=torch.float64).sigmoid().tolist()  # 1 - c
        return order[: max((n for n, miss in enumerate(misses, 1) if (n + 1) * miss < settings.factor), default=1)]
    # After arXiv 2505.24857: the longest prefix whose entropies, without the largest, sum to at most the bound.
    entropies = [rows[i][3] for i in order]
    runs = enumerate(zip(accumulate(entropies), accumulate(entropies, max), strict=True), 1)
    return order[: max(n for n, (total, largest) in runs if total - largest <= (settings.entropy_bound or 0))]


def _confidence_to_doubt(confidence: float) -> float:
    return torch.tensor(1 - confidence, dtype=torch.float64).logit().item()
