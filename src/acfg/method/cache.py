"""The two KV caches. Both compare a pass's tokens with those of their last pass.

`Cache` is the approximate one, for full attention. A pass recomputes its window, the tokens that changed, and the
positions that it predicts. `BlockCache` is the exact one, for block diffusion. A pass recomputes from the first block
that changed. A block does not depend on later ones, so an empty cache can also copy it from another sequence.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from acfg.models.runner import Grid, Pass, Pool, Runner, Slot

DoubtSource = tuple["BlockCache", int] | None  # a cache to copy doubts from, and for how many tokens


@dataclass(eq=False)
class Cache:
    """The KV cache of one sequence's conditional or unconditional pass. `BlockCache` has the same interface."""

    pool: Pool
    extra_tokens: int = 0  # extra positions to reserve, for a sequence that will grow
    slot: Slot | None = None
    window: slice | None = None  # the positions to recompute, which may start below 0. None asks for an exact pass
    last_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # the last pass's ids
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n]
    layers_run: object = None  # the layers that the last pass ran. A pass that runs others cannot use this cache
    shared_prefix_tokens: int = 0  # tokens copied from other guidances' caches. They count towards this one's cost

    def set_window(self, window: slice | None) -> None:
        self.window = window
        if window is None:  # if this step leaves the pass out, the next one must be exact instead
            self.last_ids = self.last_ids[:0]

    def release(self) -> None:
        if self.slot:
            self.slot.pool.release(self.slot)
        self.slot = None

    def release_if_layers_changed(self, work: Pass) -> None:
        if self.layers_run != (work.start, work.skips):
            self.release()
        self.layers_run = work.start, work.skips

    def plan(self, work: Pass, runner: Runner, offset: int, prefixes: "PrefixTrie") -> None:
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
            work.stale[max(self.window.start + offset, 0) : stop] = True
        work.slot, self.last_ids = self.slot, ids

    def positions_to_measure(self, wanted: Tensor, work: Pass) -> Tensor:
        """Narrow `wanted` ([n] bool) to the positions whose doubts this pass computes. The rest keep cached doubts."""
        if self.window and work.stale is not None:
            wanted = wanted & work.stale
            wanted[: max(self.window.start, 0)] = False
        return wanted

    def after_pass(self) -> None:
        pass


@dataclass(eq=False)
class BlockCache(Cache):
    """Exact unless a window is set. With a window, a pass recomputes only the last block and the changed tokens."""

    guidance: object = None  # in a sweep, the guidance whose unconditional pass uses this cache
    grid: Grid | None = None
    exact_tokens: int = 0  # the length of the prefix whose keys and values are exact
    measured: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n] bool: where the doubts are final
    doubt_source: DoubtSource = None

    def set_window(self, window: slice | None) -> None:
        self.window = window

    def plan(self, work: Pass, runner: Runner, offset: int, prefixes: "PrefixTrie") -> None:
        self.release_if_layers_changed(work)
        pool, length, slot, grid = self.pool.for_runner(runner), len(work.ids), self.slot, work.grid
        assert grid
        # An unconditional pass may change its length, or its model, from one step to the next.
        is_filled = bool(slot and slot.pool is pool and slot.stop - slot.start >= length and grid == self.grid)
        if is_filled:
            kept = self._exact_prefix_length(work.ids, grid)
            self._keep_doubts(self, kept, length)
        else:
            self.release()
            self.slot = pool.take(length + self.extra_tokens)
            work.borrowed, self.doubt_source, self.shared_prefix_tokens = prefixes.find(self, work.ids, grid)
            kept = 0 if work.borrowed is None else len(work.borrowed)
            self._keep_doubts(*(self.doubt_source or (self, 0)), length)

        if self.window and is_filled and len(self.last_ids) == length:
            work.stale = work.ids != self.last_ids
            work.stale[grid.start_of(length - 1) :] = True
            self.exact_tokens = min(kept, grid.start_of(length - 1))
        else:
            work.stale = torch.arange(length) >= kept if kept else None
            self.exact_tokens = length
        work.slot, self.last_ids, self.grid = self.slot, work.ids, grid
        prefixes.add(self)

    def _exact_prefix_length(self, ids: Tensor, grid: Grid) -> int:
        """The length of the prefix of `ids` whose cached keys and values are still exact."""
        common = min(len(ids), self.exact_tokens)
        changed = (ids[:common] != self.last_ids[:common]).nonzero()
        if not len(changed) and common == len(ids) == len(self.last_ids):
            return common
        kept = grid.start_of(int(changed[0]) if len(changed) else common)
        return min(kept, grid.final_tokens(len(ids)), grid.final_tokens(len(self.last_ids)))

    def _keep_doubts(self, source: "BlockCache", count: int, length: int) -> None:
        measured = {measure: torch.zeros(length, dtype=torch.bool) for measure in self.doubts}
        for measure in measured.keys() & source.measured.keys():
            measured[measure][:count] = source.measured[measure][:count]
        self.measured = measured

    def positions_to_measure(self, wanted: Tensor, work: Pass) -> Tensor:
        missing = wanted & ~torch.stack(list(self.measured.values())).all(0)
        for measured in self.measured.values():
            measured |= missing
        return missing

    def after_pass(self) -> None:
        """Copy the doubts of a shared prefix. This comes last, since their source may have run in the same batch."""
        if self.doubt_source:
            (source, count), self.doubt_source = self.doubt_source, None
            for measure in self.doubts.keys() & source.measured.keys():
                own = self.doubts[measure][:count]
                own.copy_(source.doubts[measure][:count].where(source.measured[measure][:count], own))


@dataclass
class _Node:
    """A node of the prefix trie: one block, which follows the blocks of its ancestors."""

    rows: range  # the rows of the pool that hold the block's keys and values
    doubt_cache: BlockCache | None = None  # the latest cache that has doubts for this block and all earlier ones
    guidances: set[int] = field(default_factory=set)  # `id(cache.guidance)` of each cache that holds the block
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)


class PrefixTrie:
    """A trie of the blocks that caches hold. It is valid for one step, in which an added cache does not change."""

    def __init__(self, caches: Iterable[BlockCache] = ()) -> None:
        self.pending = list(caches)  # the trie is built lazily, since most steps have no empty cache
        self.roots: dict[tuple[Pool, object], _Node] = {}  # by pool and by `layers_run`

    def add(self, cache: BlockCache) -> None:
        self.pending.append(cache)

    def find(self, target: BlockCache, ids: Tensor, grid: Grid) -> tuple[Tensor | None, DoubtSource, int]:
        """Find the longest cached prefix of `ids`, for the empty cache `target`.

        Returns its rows in the pool, where to copy its doubts from, and how many of its tokens only the caches of
        other guidances hold.
        """
        for cache in self.pending:
            self._insert(cache)
        self.pending = []
        assert target.slot
        node, tokens = self.roots.get((target.slot.pool, target.layers_run)), ids.tolist()
        rows, doubt_source, shared, own = list[int](), None, 0, {id(None), id(target.guidance)}
        for span in grid.final_spans(len(tokens)):
            node = node and node.children.get(tuple(tokens[span.start : span.stop]))
            if node is None:
                break
            rows += node.rows
            shared += len(span) if own.isdisjoint(node.guidances) else 0
            if node.doubt_cache:
                doubt_source = node.doubt_cache, span.stop
        return torch.tensor(rows) if rows else None, doubt_source, shared

    def _insert(self, cache: BlockCache) -> None:
        if not cache.slot or not cache.grid or not cache.exact_tokens:
            return
        node = self.roots.setdefault((cache.slot.pool, cache.layers_run), _Node(range(0)))
        tokens, start = cache.last_ids.tolist(), cache.slot.start
        for span in (span for span in cache.grid.final_spans(len(tokens)) if span.stop <= cache.exact_tokens):
            block = tuple(tokens[span.start : span.stop])
            if block not in node.children:
                node.children[block] = _Node(range(start + span.start, start + span.stop))
            node = node.children[block]
            node.guidances.add(id(cache.guidance))
            if cache.measured:
                node.doubt_cache = cache


class BatchCaches:
    """Caches for passes that run only once, as in scoring. The last sequence's are kept for the next batch to copy."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.by_owner: dict[object, list[BlockCache]] = {}

    def take(self, owner: object, guidance: object = None) -> BlockCache:
        self.by_owner.setdefault(owner, []).append(cache := BlockCache(self.pool, guidance=guidance))
        return cache

    def held(self) -> list[BlockCache]:
        return [cache for caches in self.by_owner.values() for cache in caches]

    def release(self, keep: object = None) -> None:
        for owner in self.by_owner.keys() - {keep}:
            for cache in self.by_owner.pop(owner):
                cache.release()
