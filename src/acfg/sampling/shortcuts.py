"""What one sequence carries from step to step, and what each step may therefore leave out."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from acfg.method.block_cache import BlockCache
from acfg.method.cache import Cache
from acfg.method.guidance import Guidance, scale_at
from acfg.method.planner import count_passes
from acfg.method.prediction import Prediction
from acfg.method.query import Query
from acfg.models.blocks import Grid
from acfg.models.pool import Pool
from acfg.settings import CONDITIONAL_CACHES, LOOKBACK, Settings


def caches_wanted(guidance: Guidance | None, settings: Settings, grid: Grid | None) -> tuple[bool, bool]:
    """Whether the conditional pass is cached, and whether the weak one is."""
    is_guided = count_passes([guidance]) > 1
    if grid:
        return settings.exact_cache, settings.exact_cache and is_guided
    return settings.cache in CONDITIONAL_CACHES, settings.cache != "none" and is_guided


class Shortcuts:
    def __init__(
        self, guidance: Guidance | None, settings: Settings, pool: Pool, grid: Grid | None, length: int
    ) -> None:
        self.guidance, self.settings, self.length = guidance, settings, length
        caches_cond, caches_weak = caches_wanted(guidance, settings, grid)
        kind = BlockCache if grid else Cache
        self.cond_cache = kind(pool) if caches_cond else None
        self.weak_cache = kind(pool) if caches_weak else None
        self.doubts: dict[str, Tensor] | None = {} if caches_cond or settings.weak_lag else None
        if isinstance(self.cond_cache, BlockCache):
            self.doubts = self.cond_cache.doubts
        self.was_guided = False  # at the last step
        self.last_weak_step: Prediction | None = None  # kept only where its C - U is reused
        self.reuses = False  # at this step

    def release(self) -> None:
        for cache in filter(None, (self.cond_cache, self.weak_cache)):
            cache.release()

    def shorten(self, query: Query, block: list[int], step: int) -> Query:
        """The exact query of a block's `step`, as the settings approximate it."""
        settings = self.settings
        guided = count_passes([self.guidance], query.progress) > 1
        # An unguided step keeps no confidences, so the first guided step after it runs whole.
        is_exact = step == 0 or _is_due(step, settings.refresh) or (guided and not self.was_guided)
        self.reuses = guided and not is_exact and not _is_due(step, settings.weak_every or 1)

        if self.doubts and step == 0:  # a block diffusion model's sequence grows with each block
            self.doubts |= {name: F.pad(old, (0, len(query.ids) - len(old))) for name, old in self.doubts.items()}

        window = slice(block[0], None if settings.cache == "prefix" else block[-1] + 1)
        if isinstance(self.weak_cache, BlockCache):
            self.weak_cache.room = self.length - len(query.ids)
            self.weak_cache.is_loose = settings.cache != "none" and not is_exact
        elif self.weak_cache:
            self.weak_cache.aim(window, whole=is_exact)
        if isinstance(self.cond_cache, BlockCache):  # exact, and as cheap as any approximation
            self.cond_cache.room = self.length - len(query.ids)
        elif self.cond_cache:
            # The mix multiplies this pass's error by 1 + w, and most of that error arises next to the block.
            lookback = 0
            if settings.cache == "near" and _is_due(step, settings.lookback_every or 1):
                lookback = LOOKBACK if settings.lookback is None else settings.lookback
            self.cond_cache.aim(window, is_exact or _is_due(step, settings.refresh_first), lookback)
        return replace(
            query,
            guidances=[None] if self.reuses else query.guidances,
            cond_cache=self.cond_cache,
            weak_cache=self.weak_cache,
            doubts=self.doubts,
            lags=settings.weak_lag and not is_exact,
        )

    def complete(self, query: Query, prediction: Prediction) -> Prediction:
        """The prediction for that query, with an earlier step's C - U if it had no weak pass."""
        self.was_guided = count_passes([self.guidance], query.progress) > 1  # only now: a failed step is tried again
        if self.reuses:
            scale = scale_at(self.guidance, query.progress)
            return replace(prediction, guidance=self.guidance, scale=scale, earlier=self.last_weak_step)
        if self.settings.weak_every:
            self.last_weak_step = prediction
        return prediction

    def note_revealed(self, positions: list[int]) -> None:
        """Until a pass has measured a new token, it counts as the least sure."""
        if self.doubts and self.settings.weak_lag:
            for doubt in self.doubts.values():
                doubt[positions] = doubt.max()


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
