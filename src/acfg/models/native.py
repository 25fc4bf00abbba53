"""The runner for acfg's own network. It packs forward passes into flat batches and runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.models.blocks import BlockDiffusionConfig, Grid
from acfg.models.network import attention
from acfg.models.network.architecture import Skips
from acfg.models.network.attention import Spans
from acfg.models.network.feed_forward import has_grouped_kernel
from acfg.models.network.graphs import CudaRecorder, Graphs
from acfg.models.network.quantized import Int8GroupedLinear
from acfg.models.network.transformer import EAGER, Batch, Network, compiled_stages
from acfg.models.pool import SCRATCH_ROW, Pool
from acfg.models.runner import Pass, Runner
from acfg.util.batching import join, pack, upload

# The most rows in one call of the network. On a CPU, larger batches are no faster and overflow its caches.
CPU_ROWS = 2048
GPU_ROWS = 32768
# The most logits that exist at once: 32 MiB and 256 MiB of float32.
CPU_LOGITS = 2**23
GPU_LOGITS = 2**26
SHORT_LENGTH = 255  # sequences up to this length are padded into one batch, which costs less than a second call


@dataclass(eq=False)
class _PassRows:
    """The rows that one pass computes."""

    work: Pass
    positions: Tensor  # ascending
    read: Tensor  # a subset of `positions`
    branches: list["_PassRows"] = field(default_factory=list)  # the passes that have this one as their parent

    @property
    def ids(self) -> Tensor:
        return self.work.ids if self.work.stale is None and not self.work.skips else self.work.ids[self.positions]

    def add_branch(self, branch: "_PassRows") -> None:
        """Attach a branch, and also compute the rows that it needs and that this pass would read from its cache."""
        self.branches.append(branch)
        if self.work.stale is not None:
            self.positions = torch.cat([self.positions, branch.positions]).unique()


def _batch_key(work: Pass) -> tuple[int, Skips, int]:
    """Passes can share a batch if they run the same layers and use the same KV cache pool."""
    return work.start, work.skips, id(work.slot.pool) if work.slot else 0


def _length_bucket(work: Pass) -> int:
    """The lengths in one bucket differ by at most a factor of 4, which limits padding. Short ones share a bucket."""
    return (max(len(work.ids), SHORT_LENGTH).bit_length() + 1) // 2


def _schedule_rounds(passes: Sequence[Pass]) -> dict[Pass, int]:
    """Give each pass a round, so that it runs with or after the passes whose cached keys it copies."""
    rounds = dict.fromkeys(passes, 0)
    slots = [(work.slot, work.parent or work) for work in passes if work.slot]
    bounds = torch.tensor([(slot.start, slot.stop) for slot, _ in slots])
    for i, work in enumerate(work for work in passes if work.slot):
        if work.borrowed is None:
            continue
        (own_slot, borrower), rows = slots[i], work.borrowed.sort().values
        first, last = torch.searchsorted(rows, bounds[:i]).T  # the borrowed rows within each earlier slot
        for slot, lender in (slots[j] for j in (last > first).nonzero()[:, 0].tolist()):
            if slot.pool is own_slot.pool:
                is_other_bucket = _length_bucket(lender) != _length_bucket(borrower)
                rounds[borrower] = max(rounds[borrower], rounds[lender] + is_other_bucket)
    return rounds


class Native(Runner):
    can_cache = saves_skipped_work = True
    layers: int

    def __init__(
        self, network: Network, mask_id: int, compile: bool = False, blockwise: BlockDiffusionConfig | None = None
    ) -> None:
        self.network, self.mask_id, self.blockwise = network, mask_id, blockwise
        self.device, self.shift = network.embedding.device, network.arch.shift
        self.head_rows = max(1, (CPU_LOGITS if self.device.type == "cpu" else GPU_LOGITS) // network.arch.vocabulary)
        self.call_tokens = CPU_ROWS if self.device.type == "cpu" else GPU_ROWS
        arch, like = network.arch, network.embedding
        self.layers = len(arch.layers)
        self.attention_radius = max(layer.radius or 0 for layer in arch.layers)
        self.cache_row_bytes = 2 * len(arch.layers) * arch.kv_heads * arch.head_size * like.element_size()
        self.forward = partial(network, stages=compiled_stages(arch) if compile else EAGER)
        self.graphs: Graphs | None = None
        # A CUDA graph cannot contain a host sync.
        needs_host_sync = arch.experts and not (has_grouped_kernel(like) and arch.width % 8 == arch.inner % 8 == 0)
        needs_host_sync = needs_host_sync or any(isinstance(module, Int8GroupedLinear) for module in network.modules())
        if compile and like.is_cuda and not needs_host_sync:
            self.graphs = Graphs(self.forward, partial(CudaRecorder, self.device))
            self.persistent_pool = Pool()

    def __deepcopy__(self, memo: object) -> "Native":
        return self  # its weights never change, and torch cannot copy packed ones

    def head(self, rows: Tensor) -> Tensor:
        return self.network.head.in_float32(rows.to(self.network.embedding.dtype))

    @attention.without_cudnn()
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        masked = bool(self.blockwise) or any(layer.radius for layer in self.network.arch.layers)
        is_padded = self._choose_kernel(masked) is attention.Padded
        rounds = _schedule_rounds(passes) if is_padded else {}

        def group_key(work: Pass) -> tuple[object, ...]:
            """If attention pads, the sequences in one call must also have similar lengths."""
            if is_padded:
                return *_batch_key(work), rounds[work], _length_bucket(work)
            return _batch_key(work)

        rows = {work: self._select_rows(work) for work in passes}
        for work, pass_rows in rows.items():
            if work.parent:
                rows[work.parent].add_branch(pass_rows)
        results: dict[Pass, Tensor] = {}
        for _, group in groupby(sorted((work for work in passes if not work.parent), key=group_key), group_key):
            for call in pack((rows[work] for work in group), lambda part: len(part.positions), self.call_tokens):
                results |= self._run(call)
        return [results[work] for work in passes]

    def _choose_kernel(self, masked: bool) -> Callable[[Spans, int | None, torch.device], attention.Kernel]:
        return attention.choose(self.network.embedding, self.network.arch.head_size, masked, bool(self.graphs))

    def _select_rows(self, work: Pass) -> _PassRows:
        read = self.rows_for(work.read)
        if work.skips and not work.skips.attending(work.start, self.layers):
            return _PassRows(work, read.unique(), read)
        if work.stale is None:
            return _PassRows(work, torch.arange(len(work.ids)), read)
        return _PassRows(work, work.stale.index_fill(0, read, True).nonzero()[:, 0], read)

    def _run(self, rows: list[_PassRows]) -> dict[Pass, Tensor]:
        """Run these passes and their branches in one call of the network."""
        starts = dict(zip(rows, accumulate((len(part.positions) for part in rows), initial=0), strict=False))
        parent_rows = {
            branch: starts[part] + torch.searchsorted(part.positions, branch.positions)
            for part in rows
            for branch in part.branches
        }
        branches = sorted(parent_rows, key=lambda part: _batch_key(part.work))
        groups = [list(group) for _, group in groupby(branches, lambda part: _batch_key(part.work))]
        may_replay = self.graphs and all(self._is_cached_step(part.work) for part in (*rows, *parent_rows))
        graphs = self.graphs if may_replay else None

        batch = self._build_batch(rows, [part.ids for part in rows], bool(graphs))
        for group in groups:
            batch.branches.append(self._build_batch(group, [parent_rows[part] for part in group], bool(graphs)))
        output, results = (graphs or self.forward)(batch), dict[Pass, Tensor]()
        outputs = output.split([len(each.read) for each in (batch, *batch.branches)]) if groups else [output]
        for group, padded in zip((rows, *groups), outputs, strict=True):
            sizes = [len(part.read) for part in group]
            results.update(zip((part.work for part in group), padded[: sum(sizes)].split(sizes), strict=True))
        return results

    def _is_cached_step(self, work: Pass) -> bool:
        if work.parent and not work.skips.attending(work.start, self.layers):
            return True  # it needs no cache
        is_in_place = work.slot is not None and work.slot.pool is self.persistent_pool
        return is_in_place and work.stale is not None and work.borrowed is None

    def _block_stops(self, rows: list[_PassRows], queries: list[Tensor]) -> list[Tensor] | None:
        """For each query, the number of keys that it attends to under block attention.

        Returns None if no mask is needed, as in a cached step on a single block.
        """
        if self.blockwise is None:
            return None
        stops, sees_all_keys = [], True
        for part, positions in zip(rows, queries, strict=True):
            grid, length = part.work.grid or Grid(self.blockwise.size), len(part.work.ids)
            stops.append(grid.stops_of(positions).clamp_(max=length))
            sees_all_keys = sees_all_keys and int(stops[-1].min()) == length
        return None if sees_all_keys else stops

    def _build_batch(self, rows: list[_PassRows], ids: list[Tensor], bucketed: bool) -> Batch:
        arch, like, first = self.network.arch, self.network.embedding, rows[0].work
        starts = [0, *accumulate(len(part.positions) for part in rows)]
        slots = [part.work.slot for part in rows if part.work.slot]
        key_starts = [slot.start for slot in slots] or starts
        keys = [range(start, start + len(part.work.ids)) for start, part in zip(key_starts, rows, strict=False)]
        # The last layer with attention needs queries only at the positions that are read.
        all_queries, read_queries = [part.positions for part in rows], [part.read for part in rows]
        inner_spans = Spans(all_queries, keys, bucketed, self._block_stops(rows, all_queries))
        last_spans = Spans(read_queries, keys, bucketed, self._block_stops(rows, read_queries))

        def flatten(pieces: list[Tensor], fill: int = 0) -> Tensor:
            if any(piece.device != pieces[0].device for piece in pieces):
                pieces = [upload(piece, self.device) for piece in pieces]
            joined = upload(join(pieces), self.device)
            return F.pad(joined, (0, inner_spans.size(len(joined)) - len(joined)), value=fill) if bucketed else joined

        def kernel(spans: Spans, radius: int | None) -> attention.Kernel:
            masked = spans.stops is not None or spans.effective_radius(radius) is not None
            return self._choose_kernel(masked)(spans, radius, self.device)

        attending = first.skips.attending(first.start, self.layers)
        by_radius = {radius: kernel(inner_spans, radius) for radius in {arch.layers[i].radius for i in attending[:-1]}}
        kernels = {i: by_radius[arch.layers[i].radius] for i in attending[:-1]}
        if attending:
            kernels[attending[-1]] = kernel(last_spans, arch.layers[attending[-1]].radius)
        read = [starts[i] + torch.searchsorted(part.positions, part.read) for i, part in enumerate(rows)]
        batch = Batch(flatten(ids), flatten(all_queries), flatten(read), kernels, skips=first.skips, start=first.start)
        if slots:
            batch.cache = slots[0].pool.storage(len(arch.layers), arch.kv_heads, arch.head_size, like)
            written = [slot.start + part.positions for slot, part in zip(slots, rows, strict=True)]
            batch.cache_rows = flatten(written, SCRATCH_ROW)
            copies = [
                torch.stack([sources, slot.start + torch.arange(len(sources))])
                for slot, part in zip(slots, rows, strict=True)
                if (sources := part.work.borrowed) is not None
            ]
            if copies:
                batch.copies = upload(torch.cat(copies, dim=1), self.device)
        return batch
