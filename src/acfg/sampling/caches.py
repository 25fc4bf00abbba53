"""One sequence's KV caches, and the approximations that let a step reuse the work of earlier ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.method.algorithm import count_passes, is_on
from acfg.method.cache import BlockCache, Cache
from acfg.method.guidance import Guidance, traits
from acfg.method.mixing import GuidedPasses
from acfg.method.passes import Query
from acfg.models.runner import Pool, Runner
from acfg.settings import CONDITIONAL_CACHES, LOOKBACK, Settings


class SequenceCaches:
    def __init__(self, guidance: Guidance | None, settings: Settings, runner: Runner) -> None:
        is_blockwise = runner.blockwise is not None
        self.guidance, self.settings = guidance, settings
        self.cache_class = BlockCache if is_blockwise else Cache
        is_exact = settings.exact_cache and runner.can_cache
        self.caches_cond = is_exact if is_blockwise else settings.cache in CONDITIONAL_CACHES
        self.caches_weak = is_exact if is_blockwise else settings.cache != "none"
        is_cheap = traits(guidance).has_cheap_pass
        self.caches_weak &= count_passes([guidance]) > 1 and not is_cheap
        self.weak_every = None if is_cheap else settings.weak_every
        self.lookback = settings.lookback or 0
        if settings.cache == "near" and settings.lookback is None:
            # Unmasking a token changes every token that has it in its attention window.
            self.lookback = max(LOOKBACK, runner.attention_radius)
        self.pairs: list[tuple[Cache | None, Cache | None]] = []  # (conditional, unconditional) for each query
        self.release()

    def release(self) -> None:
        """Free the caches and forget earlier steps, so that the next step is exact."""
        for cache in (cache for pair in self.pairs for cache in pair if cache):
            cache.release()
        self.pairs = []
        self.prefixes: list[Any] = []  # the caches of a runner that keeps its own
        self.doubts: dict[str, Tensor] = {}  # for `weak_lag`, if no cache keeps them
        self.last: Query | None = None  # the last step's
        self.last_window, self.steps = slice(0), 0  # that step's window, and how many steps the window has had
        self.last_weak_step: GuidedPasses | None = None  # under `weak_every`, the step whose C - U is reused

    def attach(self, index: int, query: Query, length: int, pool: Pool) -> None:
        """Give the step's `index`-th query its caches. `length` is the full length of its canvas.

        A cache is not tied to one fork, since it recomputes any token that differs from its last pass.
        """
        if index == len(self.pairs):
            new = self.cache_class
            self.pairs.append((new(pool) if self.caches_cond else None, new(pool) if self.caches_weak else None))
        query.cond_cache, query.weak_cache = cond, weak = self.pairs[index]
        query.doubts = cond.doubts if cond else self.doubts if self.settings.weak_lag else None
        query.owner = self if cond or weak or self.settings.reuse_setting else None
        for cache in filter(None, (cond, weak)):
            cache.extra_tokens = length - len(query.ids)
        for measure, old in (doubts := query.doubts or {}).items():  # the sequence may have grown
            if len(old) != len(query.ids):
                doubts[measure] = F.pad(old, (0, len(query.ids) - len(old)))

    def apply_approximations(self, query: Query, window: slice) -> None:
        """Set which work the query may skip or reuse. `window` covers the blocks that it predicts."""
        is_same_window = self.last and (len(self.last.ids), self.last_window) == (len(query.ids), window)
        settings, step = self.settings, self.steps if is_same_window else 0
        self.pending = window, step + 1  # they count only if the step finishes, since it may be tried again
        guided = is_on(self.guidance, query.progress)
        # An unguided step keeps no confidences, so the first guided step after it must be exact.
        starts_guidance = guided and self.last is not None and not is_on(self.guidance, self.last.progress)
        is_exact = self._is_exact(step) or starts_guidance
        earlier = self.last_weak_step
        may_reuse = guided and not is_exact and not _is_due(step, self.weak_every)
        if may_reuse and earlier and torch.isin(query.targets, earlier.cond.targets).all():
            query.reused_step = earlier
        query.lags = settings.weak_lag and not is_exact
        if query.lags and self.last:  # until a pass has measured a new token, it counts as the least confident
            for doubt in (query.doubts or {}).values():
                doubt[query.ids != self.last.ids] = doubt.max()

        cond, weak = (None, None) if is_exact else self._windows(step, window)
        if query.weak_cache:
            query.weak_cache.set_window(weak)
        if query.cond_cache and not query.grid:  # a block model's exact cache is as cheap as any approximation
            query.cond_cache.set_window(cond)

    def _is_exact(self, step: int) -> bool:
        return step == 0 or _is_due(step, self.settings.refresh)

    def _windows(self, step: int, block: slice) -> tuple[slice | None, slice | None]:
        """What the conditional and the unconditional pass recompute at a step that is not exact. None is everything."""
        settings = self.settings
        stop = None if settings.cache == "prefix" else block.stop
        # Most of a cache's error arises next to the block. The mix multiplies the conditional pass's error by 1 + w
        # and the unconditional pass's only by w, so the unconditional pass looks back a third as far.
        lookback = self.lookback if _is_due(step, settings.lookback_every or 1) else 0
        cond = None if _is_due(step, settings.refresh_first) else slice(block.start - lookback, stop)
        return cond, None if settings.cache == "none" else slice(block.start - lookback // 3, stop)

    def rows_at(self, step: int, block: slice, length: int, weak_length: int) -> tuple[int, int]:
        """For estimates: the rows that both passes compute at a block's step, without any tokens that changed."""
        if self._is_exact(step) or self.cache_class is BlockCache:
            return length, weak_length

        def count(is_cached: bool, window: slice | None, full: int) -> int:
            if not is_cached or window is None:
                return full
            return min(len(range(length)[max(window.start, 0) : window.stop]), full)

        cond, weak = self._windows(step, block)
        is_reused = self.weak_every and not _is_due(step, self.weak_every)
        return count(self.caches_cond, cond, length), 0 if is_reused else count(self.caches_weak, weak, weak_length)

    def finish_approximate_step(self, passes: GuidedPasses) -> None:
        self.last, (self.last_window, self.steps) = passes.query, self.pending
        if self.weak_every and not passes.reused_step:
            self.last_weak_step = passes


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
