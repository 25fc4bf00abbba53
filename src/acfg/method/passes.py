"""Queues the forward passes that guided steps need, and runs them as one batch with their KV caches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import torch
from torch import Tensor

from acfg.method import confidence
from acfg.method.block_cache import BatchCaches, PrefixTrie
from acfg.method.cache import Cache
from acfg.method.guidance import Guidance, Weak
from acfg.method.query import Query, skips_of
from acfg.models import runner_of
from acfg.models.runner import Pass, Runner
from acfg.util.batching import join, upload


class NotRunYet(BaseException):
    """A guidance read `view.logits` before the conditional pass ran. It is called again afterwards."""


@dataclass(eq=False, kw_only=True)
class QueuedPass(Pass):
    runner: Runner
    targets: Tensor  # [t] the first positions of `read`. The others are read for their doubts
    cache: Cache | None = None
    offset: int = 0  # position p of the sequence is p + offset here
    needs_doubt: Tensor | None = None  # [n] bool: the positions whose doubt a guidance reads
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n], on the host
    rows: Tensor = field(init=False)  # [t, d] the final hidden states, once the queue has run
    tokens: int = 0  # how many went through the network: fewer than n under a cache, or with skipped layers
    has_run: bool = False

    def logits(self) -> Tensor:
        if not self.has_run:
            raise NotRunYet
        return self.runner.head(self.rows)

    def plan(self, prefixes: PrefixTrie) -> None:
        layers = self.runner.layers if self.skips else None
        if layers and not self.skips.attending(self.start, layers):
            self.cache = None  # without attention there are no keys and values to cache
        if self.cache:
            self.cache.plan(self, self.runner, self.offset, prefixes)
        if self.needs_doubt is not None:
            measured = self.cache.positions_to_measure(self.needs_doubt, self) if self.cache else self.needs_doubt
            self.read = torch.cat([self.read, measured.nonzero()[:, 0]])
        self.tokens = len(self.ids)
        if self.cache and self.stale is not None:  # each guidance is charged what it would cost alone
            computed = int(self.stale.index_fill(0, self.read, True).sum())
            self.tokens = min(computed + self.cache.shared_prefix_tokens, self.tokens)
        if layers and self.runner.saves_skipped_work:
            self.tokens = ceil(self.skips.tokens(self.start, layers, self.tokens, len(self.targets)))


class PassQueue:
    """This is the one place that finds equal work: two passes with the same input are one pass."""

    def __init__(self, runner: Runner, caches: BatchCaches | None = None) -> None:
        self.runner, self.caches, self.prefixes = runner, caches, PrefixTrie(caches.held() if caches else ())
        self.queued: list[QueuedPass] = []
        self.known: dict[Hashable, QueuedPass] = {}

    def conditional_pass(self, x: Query) -> QueuedPass:
        owner = x if self.caches or x.noise else x.owner  # then each query has its own cache, or its own noise
        key = owner, x.grid, x.ids.numpy().tobytes(), x.targets.numpy().tobytes()
        if key not in self.known:
            cache = self.caches.take(x) if self.caches else x.cond_cache
            cond = QueuedPass(x.ids, x.targets, grid=x.grid, runner=self.runner, targets=x.targets, cache=cache)
            cond.noise = x.noise
            if (doubts := cache.doubts if cache else x.doubts) is not None:
                cond.doubts = doubts
            self.known[key] = cond
            self.queued.append(cond)
        return self.known[key]

    def ask_for_doubts(self, cond: QueuedPass, x: Query, guidance: Guidance) -> None:
        """Have the pass compute the doubts of the guidance's visible positions."""
        assert guidance.measure
        if cond.needs_doubt is None:
            cond.needs_doubt = torch.zeros(len(cond.ids), dtype=torch.bool)
        cond.needs_doubt[x.visible(self.runner, guidance.scope)] = True
        if guidance.measure not in cond.doubts:
            cond.doubts[guidance.measure] = torch.zeros(len(cond.ids))

    def weak_pass(self, x: Query, cond: QueuedPass, weak: Weak, guidance: Guidance) -> QueuedPass:
        runner = self.runner if weak.model is None else runner_of(weak.model)
        ids, skips = weak.ids, skips_of(weak)
        # A guidance that waited for the conditional pass comes too late to share its first layers.
        may_share = skips and runner is self.runner and runner.saves_skipped_work and not cond.has_run
        parent = cond if may_share and not weak.offset and ids.equal(x.ids) else None
        if (
            key := (cond, runner, weak.offset, skips, parent, weak.self_conditioning, ids.numpy().tobytes())
        ) not in self.known:
            targets, grid = (x.targets + weak.offset).clamp_(0, len(ids) - 1), x.grid and x.grid.moved(weak.offset)
            uncond = QueuedPass(ids, targets, grid=grid, skips=skips, parent=parent, runner=runner, targets=targets)
            cache = self.caches.take(x, guidance) if self.caches else x.weak_cache
            uncond.offset, uncond.cache = weak.offset, cache if cache and cache.supports(runner) else None
            uncond.noise = x.noise if weak.self_conditioning or not x.noise else replace(x.noise, signal=None)
            self.known[key] = uncond
            self.queued.append(uncond)
        return self.known[key]

    def run(self) -> None:
        batch, self.queued = self.queued, []
        for runner in dict.fromkeys(queued.runner for queued in batch):
            self._run_on(runner, [queued for queued in batch if queued.runner is runner])

    def _run_on(self, runner: Runner, batch: list[QueuedPass]) -> None:
        # Empty caches go last, so that they can copy from the others. A pass with a parent comes right after it.
        batch.sort(key=lambda queued: bool(queued.grid and queued.cache and not queued.cache.slot))
        order: dict[Pass, int] = {queued: i for i, queued in enumerate(batch)}
        batch.sort(key=lambda queued: (order[queued.parent or queued], bool(queued.parent)))
        for queued in batch:
            queued.plan(self.prefixes)
        to_measure = []
        for queued, rows in zip(batch, runner.trunk(batch), strict=True):
            count = len(queued.targets)
            queued.rows, queued.has_run = rows, True
            if queued.noise:  # the runner keeps the KV cache
                queued.tokens = len(queued.computed)
            if len(rows) > count:
                queued.rows, doubt_rows = rows.split([count, len(rows) - count])
                to_measure.append((queued, queued.read[count:], doubt_rows))
        if to_measure:
            self._measure_doubts(*zip(*to_measure, strict=True))
        for queued in batch:
            if queued.cache:
                queued.cache.after_pass()

    def _measure_doubts(self, batch: Sequence[QueuedPass], positions: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """Compute each pass's doubts at its `positions` [r], from the hidden states `rows` [r, d]."""
        measures = list(dict.fromkeys(measure for queued in batch for measure in queued.doubts))
        tokens = upload(
            join([queued.ids[where] for queued, where in zip(batch, positions, strict=True)]), self.runner.device
        )
        found, done = [], 0
        for chunk in self.runner.chunks(list(map(len, rows))):
            logits = self.runner.head(join([piece.of(rows[piece.group]) for piece in chunk]))
            own_tokens = tokens[done : done + len(logits)]
            done += len(logits)
            found.append(torch.stack([confidence.doubt(measure, logits, own_tokens) for measure in measures], dim=1))
        fetched = join(found).cpu()  # [all r, measures]. The host waits for the device, once for the batch

        for queued, where, own in zip(batch, positions, fetched.split(list(map(len, rows))), strict=True):
            for measure, doubt in queued.doubts.items():
                doubt[where] = own[:, measures.index(measure)]
                if self.runner.shift and measure != "token" and where[:2].tolist() == [0, 1]:
                    doubt[1] = doubt[0]  # one row predicts both positions, so rounding must not break their tie
                if doubt.isnan().any():  # sorting would hide the NaN, so put it in the output, which is checked
                    queued.rows = torch.full_like(queued.rows, torch.nan)
