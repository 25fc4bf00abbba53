"""The exact KV cache of a block diffusion model: a pass recomputes from the first block that differs.

A block's keys, values and confidences depend on nothing after it. So an empty cache can also copy them from another
sequence that begins with the same blocks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from acfg.method.cache import Cache
from acfg.models.blocks import Grid
from acfg.models.pool import Pool
from acfg.models.runner import Pass, Runner

Lender = tuple["BlockCache", int] | None  # the cache whose doubts another is to copy, and how many


@dataclass(eq=False)
class BlockCache(Cache):
    """With a window it approximates: it recomputes only the last block and the tokens that changed."""

    guidance: object = None  # whose weak pass it serves, where a sweep's guidances copy from each other
    grid: Grid | None = None
    exact: int = 0  # so many first tokens have exact keys and values
    measured: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n] bool: where the doubts are final
    lender: Lender = None

    def aim(self, window: slice | None, lookback: int = 0) -> None:
        self.window = window

    def serves(self, runner: Runner) -> bool:
        return runner.blockwise is not None  # a weak model may see the whole sequence

    def plan(self, work: Pass, runner: Runner, offset: int, prefixes: "Prefixes") -> None:
        self.keep_if_alike(work)
        pool, length, slot, grid = self.pool.for_runner(runner), len(work.ids), self.slot, work.grid
        assert grid
        # A weak pass may change its length, or its model, from one step to the next.
        is_filled = bool(slot and slot.pool is pool and slot.stop - slot.start >= length and grid == self.grid)
        if is_filled:
            kept = self._unchanged(work.ids, grid)
            self._keep_doubts(self, kept, length)
        else:
            self.release()
            self.slot = pool.take(length + self.room)
            work.borrowed, self.lender, self.shared_prefix_tokens = prefixes.find(self, work.ids, grid)
            kept = 0 if work.borrowed is None else len(work.borrowed)
            self._keep_doubts(*(self.lender or (self, 0)), length)

        if self.window and is_filled and len(self.seen) == length:
            work.stale = work.ids != self.seen
            work.stale[grid.start_of(length - 1) :] = True
            self.exact = min(kept, grid.start_of(length - 1))
        else:
            work.stale = torch.arange(length) >= kept if kept else None
            self.exact = length
        work.slot, self.seen, self.grid = self.slot, work.ids, grid
        prefixes.add(self)

    def _unchanged(self, ids: Tensor, grid: Grid) -> int:
        """How many first tokens have exact keys and values for these ids."""
        common = min(len(ids), self.exact)
        changed = (ids[:common] != self.seen[:common]).nonzero()
        if not len(changed) and common == len(ids) == len(self.seen):
            return common
        return grid.start_of(int(changed[0]) if len(changed) else common)

    def _keep_doubts(self, source: "BlockCache", count: int, length: int) -> None:
        measured = {measure: torch.zeros(length, dtype=torch.bool) for measure in self.doubts}
        for measure in measured.keys() & source.measured.keys():
            measured[measure][:count] = source.measured[measure][:count]
        self.measured = measured

    def to_measure(self, ranked: Tensor, work: Pass) -> Tensor:
        missing = ranked & ~torch.stack(list(self.measured.values())).all(0)
        for measured in self.measured.values():
            measured |= missing
        return missing

    def after_pass(self) -> None:
        """Copy the lender's doubts only now, since its pass may have run in the same call."""
        if self.lender:
            (source, count), self.lender = self.lender, None
            for measure in self.doubts.keys() & source.measured.keys():
                own = self.doubts[measure][:count]
                own.copy_(source.doubts[measure][:count].where(source.measured[measure][:count], own))


@dataclass
class _Node:
    """A block, after the blocks that lead to it."""

    rows: range  # of the pool, where its keys and values were computed
    ranker: BlockCache | None = None  # the last cache that has doubts for it and for all before it
    guidances: set[int] = field(default_factory=set)  # the `id` of each holder's `guidance`
    next: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)


class Prefixes:
    """A trie of the blocks that some caches hold. It serves one step, in which no cache changes after it is added."""

    def __init__(self, caches: Iterable[BlockCache] = ()) -> None:
        self.unlisted = list(caches)  # most steps have no newcomer, and never build the trie
        self.roots: dict[tuple[Pool, object], _Node] = {}  # by pool and variant

    def add(self, cache: BlockCache) -> None:
        self.unlisted.append(cache)

    def find(self, asking: BlockCache, ids: Tensor, grid: Grid) -> tuple[Tensor | None, Lender, int]:
        """The pool's rows for the first blocks that any cache holds, who has their doubts, and how many of those
        tokens only other guidances hold."""
        for cache in self.unlisted:
            self._list(cache)
        self.unlisted = []
        assert asking.slot
        node, tokens = self.roots.get((asking.slot.pool, asking.variant)), ids.tolist()
        rows, lender, shared, own = list[int](), None, 0, {id(None), id(asking.guidance)}
        for span in grid.spans(0, len(tokens)):
            node = node and node.next.get(tuple(tokens[span.start : span.stop]))
            if node is None:
                break
            rows += node.rows
            shared += len(span) if own.isdisjoint(node.guidances) else 0
            if node.ranker:
                lender = node.ranker, span.stop
        return torch.tensor(rows) if rows else None, lender, shared

    def _list(self, cache: BlockCache) -> None:
        if not cache.slot or not cache.grid or not cache.exact:
            return
        node = self.roots.setdefault((cache.slot.pool, cache.variant), _Node(range(0)))
        tokens, start = cache.seen.tolist(), cache.slot.start
        for span in cache.grid.spans(0, cache.exact):
            block = tuple(tokens[span.start : span.stop])
            if block not in node.next:
                node.next[block] = _Node(range(start + span.start, start + span.stop))
            node = node.next[block]
            node.guidances.add(id(cache.guidance))
            if cache.measured:
                node.ranker = cache


class BatchCaches:
    """Caches for passes that run once, as in scoring. The last sequence's stay, for the next batch to copy from."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.by_owner: dict[object, list[BlockCache]] = {}

    def take(self, owner: object, guidance: object = None) -> BlockCache:
        self.by_owner.setdefault(owner, []).append(cache := BlockCache(self.pool, guidance=guidance))
        return cache

    def held(self) -> list[BlockCache]:
        return [cache for caches in self.by_owner.values() for cache in caches]

    def release(self, but: object = None) -> None:
        for owner in self.by_owner.keys() - {but}:
            for cache in self.by_owner.pop(owner):
                cache.release()
