"""Queues the forward passes that guided steps need, and runs them as one batch with their KV caches."""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field
from math import ceil

import torch
from torch import Tensor

from acfg.method import confidence
from acfg.method.block_cache import BatchCaches, PrefixTrie
from acfg.method.cache import Cache
from acfg.method.guidance import Guidance, Weak, is_built_in
from acfg.method.query import Query, skips_of
from acfg.models import runner_of
from acfg.models.blocks import Grid
from acfg.models.network.architecture import NO_SKIPS, Skips
from acfg.models.runner import Pass, Runner
from acfg.util.batching import join, upload


@dataclass(eq=False)
class QueuedPass:
    query: Query
    runner: Runner
    ids: Tensor  # [n]
    targets: Tensor  # [t]
    cache: Cache | None
    grid: Grid | None = None
    offset: int = 0  # position p of the sequence is p + offset here
    needs_doubt: Tensor | None = None  # [n] bool: the positions whose doubt a guidance reads
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n], on the host
    lags: bool = False  # under `weak_lag`: the doubts are only read at the next step
    skips: Skips = NO_SKIPS
    parent: "QueuedPass | None" = None  # the conditional pass, if this one starts from its hidden states
    work: Pass | None = None  # set by `plan`
    rows: Tensor = field(init=False)  # [t, d] the final hidden states, once the queue has run
    tokens: int = 0  # how many went through the network: fewer than n under a cache, or with skipped layers

    def plan(self, prefixes: PrefixTrie) -> Pass:
        parent = self.parent.work if self.parent else None
        work = Pass(self.ids, self.targets, grid=self.grid, skips=self.skips, parent=parent)
        self.work = work
        layers = self.runner.layers if self.skips else None
        if layers and not self.skips.attending(work.start, layers):
            self.cache = None  # without attention there are no keys and values to cache
        if self.cache:
            self.cache.plan(work, self.runner, self.offset, prefixes)
        if self.needs_doubt is not None:
            measured = self.cache.positions_to_measure(self.needs_doubt, work) if self.cache else self.needs_doubt
            work.read = torch.cat([work.read, measured.nonzero()[:, 0]])
        self.tokens = len(self.ids)
        if self.cache and work.stale is not None:  # each guidance is charged what it would cost alone
            computed = int(work.stale.index_fill(0, work.read, True).sum())
            self.tokens = min(computed + self.cache.shared_prefix_tokens, self.tokens)
        if layers and self.runner.saves_skipped_work:
            self.tokens = ceil(self.skips.tokens(work.start, layers, self.tokens, len(self.targets)))
        return work


class PassQueue:
    def __init__(self, runner: Runner, caches: BatchCaches | None = None) -> None:
        self.runner, self.mask_id, self.device = runner, runner.mask_id, runner.device
        self.caches, self.prefixes = caches, PrefixTrie(caches.held() if caches else ())
        self.queued: list[QueuedPass] = []
        self.shared: dict[Hashable, QueuedPass] = {}

    def conditional_pass(self, x: Query) -> QueuedPass:
        """Queue the query's conditional pass. All of its guidances share that one pass."""
        if x not in self.shared:
            cache = self.caches.take(x) if self.caches else x.cond_cache
            doubts = {} if x.doubts is None else x.doubts
            if cache:
                doubts = cache.doubts
            self.shared[x] = QueuedPass(x, self.runner, x.ids, x.targets, cache, x.grid, doubts=doubts, lags=x.lags)
            self.queued.append(self.shared[x])
        return self.shared[x]

    def doubt(self, cond: QueuedPass, positions: Tensor, measure: str | None) -> Generator[None, None, Tensor]:
        """The doubts at `positions`. This yields until `cond` has run, unless there is no measure or `cond` lags."""
        if measure is None:
            return torch.empty(0)
        if cond.needs_doubt is None:
            cond.needs_doubt = torch.zeros(len(cond.ids), dtype=torch.bool)
        cond.needs_doubt[positions] = True
        if measure not in cond.doubts:
            cond.doubts[measure] = torch.zeros(len(cond.ids))
        if not cond.lags:
            yield
        return cond.doubts[measure][positions]

    def weak_pass(self, x: Query, weak: Weak, guidance: Guidance) -> QueuedPass:
        runner = self.runner if weak.model is None else runner_of(weak.model)
        ids, skips, key = weak.ids, skips_of(weak), None
        if not is_built_in(guidance):
            # We cannot know which options a user's input depends on, so we compare the inputs to share passes.
            key = x, runner, weak.offset, skips, tuple(ids.tolist())
        if key in self.shared:
            return self.shared[key]
        targets = (x.targets + weak.offset).clamp_(0, len(ids) - 1)
        cache = self.caches.take(x, guidance) if self.caches else x.weak_cache
        if cache and not cache.supports(runner):
            cache = None
        grid, cond = x.grid and x.grid.moved(weak.offset), self.shared[x]
        queued = QueuedPass(x, runner, ids, targets, cache, grid, weak.offset, skips=skips)
        # A guidance that waited for the conditional pass comes too late to share its first layers.
        may_share = skips and runner is self.runner and runner.saves_skipped_work and cond.work is None
        if may_share and not weak.offset and ids.equal(x.ids):
            queued.parent = cond
        self.queued.append(queued)
        if key:
            self.shared[key] = queued
        return queued

    def run(self) -> None:
        batch, self.queued = self.queued, []
        for runner in dict.fromkeys(queued.runner for queued in batch):
            self._run_on(runner, [queued for queued in batch if queued.runner is runner])

    def _run_on(self, runner: Runner, batch: list[QueuedPass]) -> None:
        # Empty caches go last, so that they can copy from the others. A pass with a parent comes right after it.
        batch.sort(key=lambda queued: bool(queued.grid and queued.cache and not queued.cache.slot))
        order = {queued: i for i, queued in enumerate(batch)}
        batch.sort(key=lambda queued: (order[queued.parent or queued], bool(queued.parent)))
        plans = [queued.plan(self.prefixes) for queued in batch]
        to_measure = []
        for queued, work, rows in zip(batch, plans, runner.trunk(plans), strict=True):
            count = len(queued.targets)
            queued.rows = rows
            if len(rows) > count:
                queued.rows, doubt_rows = rows.split([count, len(rows) - count])
                to_measure.append((queued, work.read[count:], doubt_rows))
        if to_measure:
            self._measure_doubts(*zip(*to_measure, strict=True))
        for queued in batch:
            if queued.cache:
                queued.cache.after_pass()

    def _measure_doubts(self, batch: Sequence[QueuedPass], positions: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """Compute each pass's doubts at its `positions` [r], from the hidden states `rows` [r, d]."""
        measures = list(dict.fromkeys(measure for queued in batch for measure in queued.doubts))
        tokens = upload(join([queued.ids[where] for queued, where in zip(batch, positions, strict=True)]), self.device)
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
