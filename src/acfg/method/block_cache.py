"""The exact KV cache of a block diffusion model: a pass recomputes from the first block that differs.

A block's keys, values and confidences depend on nothing after it. So an empty cache can also copy them from another
sequence that begins with the same blocks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.models.blocks import Grid
from acfg.models.pool import Pool, Slot
from acfg.models.runner import Pass, Runner


@dataclass(eq=False)
class BlockCache:
    """What one sequence keeps for its conditional pass, or its weak one."""

    pool: Pool
    guidance: object = None  # whose weak pass it serves, where a sweep's guidances copy from each other
    room: int = 0  # for the tokens that the sequence will grow by
    is_loose: bool = False  # the approximation: recompute only the last block and the tokens that changed
    slot: Slot | None = None
    grid: Grid | None = None
    seen: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    exact: int = 0  # so many first tokens have exact keys and values
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n]
    measured: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n] bool: where those doubts are final
    lender: "tuple[BlockCache, int] | None" = None  # whose doubts it is to copy, and how many
    spared: int = 0  # the tokens that it copied from other guidances alone, and would by itself have computed

    def release(self) -> None:
        if self.slot:
            self.slot.pool.release(self.slot)
        self.slot, self.exact = None, 0

    def plan(self, runner: Runner, ids: Tensor, read: Tensor, grid: Grid, prefixes: "Prefixes") -> Pass:
        pool, length, slot = self.pool.for_runner(runner), len(ids), self.slot
        work = Pass(ids.clone(), read, slot, grid=grid)  # the sequence writes to its own ids
        # A weak pass may change its length, or its model, from one step to the next.
        is_filled = bool(slot and slot.pool is pool and slot.stop - slot.start >= length and grid == self.grid)
        if is_filled:
            kept = self._unchanged(work.ids, grid)
            self._keep_doubts(self, kept, length)
        else:
            self.release()
            work.slot = self.slot = pool.take(length + self.room)
            work.borrowed, self.lender, self.spared = prefixes.find(pool, work.ids, grid, self.guidance)
            kept = 0 if work.borrowed is None else len(work.borrowed)
            self._keep_doubts(*(self.lender or (self, 0)), length)

        if self.is_loose and is_filled and len(self.seen) == length:
            work.stale = work.ids != self.seen
            work.stale[grid.start_of(length - 1) :] = True
            self.exact = min(kept, grid.start_of(length - 1))
        else:
            work.stale = torch.arange(length) >= kept if kept else None
            self.exact = length
        self.seen, self.grid = work.ids, grid
        prefixes.add(self)
        return work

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

    def to_measure(self, ranked: Tensor) -> Tensor:
        """Of the positions [n] whose doubts are wanted, those that the pass just planned must measure."""
        missing = ranked & ~torch.stack(list(self.measured.values())).all(0)
        for measured in self.measured.values():
            measured |= missing
        return missing

    def copy_lent_doubts(self) -> None:
        """Once the pass has run: its lender's may have run only with it."""
        if self.lender:
            (source, count), self.lender = self.lender, None
            for measure in self.doubts.keys() & source.measured.keys():
                own = self.doubts[measure][:count]
                own.copy_(source.doubts[measure][:count].where(source.measured[measure][:count], own))


class Found(NamedTuple):
    rows: Tensor | None  # of the pool, for as many first blocks as any cache holds
    lender: tuple[BlockCache, int] | None
    spared: int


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
        self.roots: dict[Pool, _Node] = {}

    def add(self, cache: BlockCache) -> None:
        self.unlisted.append(cache)

    def find(self, pool: Pool, ids: Tensor, grid: Grid, guidance: object) -> Found:
        for cache in self.unlisted:
            self._list(cache)
        self.unlisted = []
        node, tokens, rows, lender = self.roots.get(pool), ids.tolist(), list[int](), None
        spared, own = 0, {id(None), id(guidance)}
        for span in grid.spans(0, len(tokens)):
            node = node and node.next.get(tuple(tokens[span.start : span.stop]))
            if node is None:
                break
            rows += node.rows
            spared += len(span) if own.isdisjoint(node.guidances) else 0
            if node.ranker:
                lender = node.ranker, span.stop
        return Found(torch.tensor(rows) if rows else None, lender, spared)

    def _list(self, cache: BlockCache) -> None:
        if not cache.slot or not cache.grid or not cache.exact:
            return
        node, tokens, start = (
            self.roots.setdefault(cache.slot.pool, _Node(range(0))),
            cache.seen.tolist(),
            cache.slot.start,
        )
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
        self.by_owner.setdefault(owner, []).append(cache := BlockCache(self.pool, guidance))
        return cache

    def held(self) -> list[BlockCache]:
        return [cache for caches in self.by_owner.values() for cache in caches]

    def release(self, but: object = None) -> None:
        for owner in self.by_owner.keys() - {but}:
            for cache in self.by_owner.pop(owner):
                cache.release()
