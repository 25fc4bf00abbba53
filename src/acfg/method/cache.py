"""A KV cache. A pass recomputes its window, and every token that differs from what the cache last saw."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from acfg.models.pool import Pool, Slot
from acfg.models.runner import Pass, Runner


@dataclass(eq=False)
class Cache:
    """What one sequence keeps for its conditional pass, or its weak one. `BlockCache` has the same interface."""

    pool: Pool
    room: int = 0  # for the tokens that the sequence will grow by
    slot: Slot | None = None
    window: slice | None = None  # in the sequence's own positions. None asks for an exact pass
    lookback: int = 0  # tokens before the window that are recomputed too
    seen: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # the last pass's ids
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n]
    variant: object = None  # which layers the last pass ran. Another's keys and values would be wrong, or missing
    shared_prefix_tokens: int = 0  # copied from other guidances' caches, which it would have computed by itself

    def aim(self, window: slice | None, lookback: int = 0) -> None:
        """Say what the next pass recomputes."""
        self.window, self.lookback = window, lookback
        if window is None:
            self.seen = self.seen[:0]

    def release(self) -> None:
        if self.slot:
            self.slot.pool.release(self.slot)
        self.slot = None

    def serves(self, runner: Runner) -> bool:
        return True

    def keep_if_alike(self, work: Pass) -> None:
        if self.variant != (work.start, work.skips):
            self.release()
        self.variant = work.start, work.skips

    def plan(self, work: Pass, runner: Runner, offset: int, prefixes: Any) -> None:
        """Give the pass its slot, and mark what it recomputes."""
        self.keep_if_alike(work)
        pool, ids = self.pool.for_runner(runner), work.ids
        # A weak pass may change its length, or its model, from one step to the next.
        if self.slot is None or self.slot.pool is not pool or self.slot.stop - self.slot.start != len(ids):
            self.release()
            self.slot = pool.take(len(ids))
        elif self.window and len(self.seen):
            work.stale = ids != self.seen
            stop = None if self.window.stop is None else self.window.stop + offset
            work.stale[max(self.window.start - self.lookback + offset, 0) : stop] = True
        work.slot, self.seen = self.slot, ids

    def to_measure(self, ranked: Tensor, work: Pass) -> Tensor:
        """Of the positions [n] whose doubts are wanted, those that the pass measures. The others keep theirs."""
        if self.window and work.stale is not None:
            ranked = ranked & work.stale
            ranked[: max(self.window.start - self.lookback, 0)] = False
        return ranked

    def after_pass(self) -> None:
        pass
