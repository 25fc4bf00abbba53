"""The approximate KV cache of a model with full attention.

A cached pass recomputes its window, the tokens that changed since the last pass, and the positions that it predicts.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from acfg.models.pool import Pool, Slot
from acfg.models.runner import Pass, Runner


@dataclass(eq=False)
class Cache:
    """The KV cache of one sequence's conditional or unconditional pass. `BlockCache` has the same interface."""

    pool: Pool
    extra_tokens: int = 0  # extra positions to reserve, for a sequence that will grow
    slot: Slot | None = None
    window: slice | None = None  # the positions of the sequence to recompute. None asks for an exact pass
    lookback: int = 0  # tokens before the window that are recomputed too
    last_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # the last pass's ids
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n]
    layers_run: object = None  # the layers that the last pass ran. A pass that runs others cannot use this cache
    shared_prefix_tokens: int = 0  # tokens copied from other guidances' caches. They count towards this one's cost

    def set_window(self, window: slice | None, lookback: int = 0) -> None:
        """Set what the next pass recomputes."""
        self.window, self.lookback = window, lookback
        if window is None:
            self.last_ids = self.last_ids[:0]

    def release(self) -> None:
        if self.slot:
            self.slot.pool.release(self.slot)
        self.slot = None

    def supports(self, runner: Runner) -> bool:
        return True

    def release_if_layers_changed(self, work: Pass) -> None:
        if self.layers_run != (work.start, work.skips):
            self.release()
        self.layers_run = work.start, work.skips

    def plan(self, work: Pass, runner: Runner, offset: int, prefixes: Any) -> None:
        """Give the pass a slot in the pool, and mark the tokens that it must recompute."""
        self.release_if_layers_changed(work)
        pool, ids = self.pool.for_runner(runner), work.ids
        # An unconditional pass may change its length, or its model, from one step to the next.
        if self.slot is None or self.slot.pool is not pool or self.slot.stop - self.slot.start != len(ids):
            self.release()
            self.slot = pool.take(len(ids))
        elif self.window and len(self.last_ids):
            work.stale = ids != self.last_ids
            stop = None if self.window.stop is None else self.window.stop + offset
            work.stale[max(self.window.start - self.lookback + offset, 0) : stop] = True
        work.slot, self.last_ids = self.slot, ids

    def positions_to_measure(self, wanted: Tensor, work: Pass) -> Tensor:
        """Narrow `wanted` ([n] bool) to the positions whose doubts this pass computes. The rest keep cached doubts."""
        if self.window and work.stale is not None:
            wanted = wanted & work.stale
            wanted[: max(self.window.start - self.lookback, 0)] = False
        return wanted

    def after_pass(self) -> None:
        pass
