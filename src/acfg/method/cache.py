"""The KV cache rule: a pass recomputes its window and every token that differs from what its cache last saw."""

from dataclasses import dataclass, field

from torch import Tensor

from acfg.models.pool import Pool, Slot
from acfg.models.runner import Pass, Runner


@dataclass
class Cache:
    """The keys and values that one sequence keeps for its conditional pass, or its weak one."""

    pool: Pool
    slot: Slot | None = None
    window: slice = field(default_factory=lambda: slice(0, 0))  # in the sequence's own positions
    lookback: int = 0  # tokens before the window that are recomputed for their keys and values alone
    seen: Tensor | None = None  # [n] on the host; None makes the next pass a whole one

    def aim(self, window: slice, whole: bool, lookback: int = 0) -> None:
        """Say what the next pass recomputes."""
        self.window, self.lookback = window, lookback
        if whole:
            self.seen = None

    def release(self) -> None:
        if self.slot:
            self.slot.pool.release(self.slot)
        self.slot = self.seen = None

    def plan(self, runner: Runner, ids: Tensor, read: Tensor, offset: int) -> Pass:
        pool = self.pool.for_runner(runner)
        # A weak pass may change its length, or its model, from one step to the next.
        if self.slot is None or self.slot.pool is not pool or self.slot.stop - self.slot.start != len(ids):
            self.release()
            self.slot = pool.take(len(ids))
        ids = ids.clone()  # the sequence writes to its own
        stale = None
        if self.seen is not None:
            stale = ids != self.seen
            stop = None if self.window.stop is None else self.window.stop + offset
            stale[max(self.window.start - self.lookback + offset, 0) : stop] = True
        self.seen = ids
        return Pass(ids, read, self.slot, stale)
