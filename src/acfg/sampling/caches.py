"""One sequence's KV caches, and the approximations that let a step reuse the work of earlier ones."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.method.block_cache import BlockCache
from acfg.method.builtin import Shallow
from acfg.method.cache import Cache
from acfg.method.guidance import Guidance, scale_at
from acfg.method.mixing import GuidedPasses
from acfg.method.planner import count_passes, weak_pass_key
from acfg.method.query import Query
from acfg.models.pool import Pool
from acfg.models.runner import Runner
from acfg.settings import CONDITIONAL_CACHES, LOOKBACK, Settings


class SequenceCaches:
    def __init__(self, guidance: Guidance | None, settings: Settings, runner: Runner) -> None:
        is_blockwise = runner.blockwise is not None
        self.guidance, self.settings, self.kind = guidance, settings, BlockCache if is_blockwise else Cache
        self.caches_cond = settings.exact_cache if is_blockwise else settings.cache in CONDITIONAL_CACHES
        self.caches_weak = settings.exact_cache if is_blockwise else settings.cache != "none"
        is_shallow = type(guidance) is Shallow  # its weak pass has no attention, and costs too little to leave out
        self.caches_weak &= count_passes([guidance]) > 1 and not is_shallow
        self.weak_every = None if is_shallow else settings.weak_every
        self.lookback = settings.lookback or 0
        if settings.cache == "near" and settings.lookback is None:
            # A revealed token changes all that have it in their attention window.
            self.lookback = max(LOOKBACK, runner.attention_radius)
        self.pairs: list[tuple[Cache | None, Cache | None]] = []  # conditional and weak, for each query of a step
        self.release()

    def release(self) -> None:
        """The next step starts afresh."""
        for cache in (cache for pair in self.pairs for cache in pair if cache):
            cache.release()
        self.pairs = []
        self.doubts: dict[str, Tensor] = {}  # for `weak_lag`, where no cache keeps them
        self.last: tuple[Query, slice] | None = None  # the last step's query and window
        self.step = 0  # how many steps that window has had
        self.last_weak_step: GuidedPasses | None = None  # kept only where its C - U is reused

    def attach(self, queries: dict[Query, int], pool: Pool) -> None:
        """Give each query its caches, with room for its canvas's length.

        Forks need none of their own: a cache recomputes whatever differs.
        """
        while len(self.pairs) < len(queries):
            self.pairs.append(tuple(self.kind(pool) if on else None for on in (self.caches_cond, self.caches_weak)))  # type: ignore[arg-type]
        for (query, length), (cond, weak) in zip(queries.items(), self.pairs, strict=False):
            query.cond_cache, query.weak_cache = cond, weak
            if cond:
                query.doubts = cond.doubts
            elif self.settings.weak_lag:
                query.doubts = self.doubts
            for cache in filter(None, (cond, weak)):
                cache.room = length - len(query.ids)
            for name, old in (query.doubts or {}).items():  # the sequence may have grown
                if len(old) != len(query.ids):
                    query.doubts[name] = F.pad(old, (0, len(query.ids) - len(old)))  # type: ignore[index]

    def approximate(self, query: Query, window: slice) -> None:
        """Say what the query may leave out. `window` covers the blocks that it asks about."""
        settings, step, self.window = self.settings, self._step_in(query, window), window
        guided = self._is_guided(query)
        # An unguided step keeps no confidences, so the first guided step after it runs whole.
        is_exact = not step or _is_due(step, settings.refresh) or (guided and not self._is_guided(self.last[0]))  # type: ignore[index]
        earlier = self.last_weak_step
        may_reuse = guided and not is_exact and not _is_due(step, self.weak_every)
        if may_reuse and earlier and torch.isin(query.targets, earlier.cond.targets).all():
            query.guidances = [None]
        query.lags = settings.weak_lag and not is_exact
        if query.lags and self.last:  # until a pass has measured a new token, it counts as the least sure
            for doubt in (query.doubts or {}).values():
                doubt[query.ids != self.last[0].ids] = doubt.max()

        rows = slice(window.start, None) if settings.cache == "prefix" else window
        # Most of a cache's error arises next to the block. The mix multiplies the conditional pass's by 1 + w and the
        # weak pass's only by w, so the weak pass looks back a third as far.
        lookback = self.lookback if _is_due(step, settings.lookback_every or 1) else 0
        if query.weak_cache:
            query.weak_cache.aim(None if is_exact or settings.cache == "none" else rows, lookback // 3)
        if query.cond_cache and not query.grid:  # a block model's exact cache is as cheap as any approximation
            query.cond_cache.aim(None if is_exact or _is_due(step, settings.refresh_first) else rows, lookback)

    def complete(self, query: Query, passes: GuidedPasses) -> GuidedPasses:
        """After an approximate step has run. Without a weak pass of its own, it gets an earlier step's C - U."""
        self.step, self.last = self._step_in(query, self.window) + 1, (query, self.window)
        if query.guidances[0] is not self.guidance:
            scale = scale_at(self.guidance, query.progress)
            return replace(passes, guidance=self.guidance, scale=scale, earlier=self.last_weak_step)
        if self.weak_every:
            self.last_weak_step = passes
        return passes

    def _step_in(self, query: Query, window: slice) -> int:
        return self.step if self.last and (len(self.last[0].ids), self.last[1]) == (len(query.ids), window) else 0

    def _is_guided(self, query: Query) -> bool:
        return weak_pass_key(self.guidance, query.progress) is not None


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
