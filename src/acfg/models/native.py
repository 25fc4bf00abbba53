"""The runner for acfg's own network. It packs forward passes into flat batches and runs them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.models.network import attention
from acfg.models.network.architecture import Skips
from acfg.models.network.attention import Spans
from acfg.models.network.graphs import CudaRecorder, Graphs
from acfg.models.network.quantized import Int8GroupedLinear
from acfg.models.network.transformer import EAGER, Batch, Network, compiled_stages, has_grouped_kernel
from acfg.models.runner import SCRATCH_ROW, BlockDiffusionConfig, Grid, Pass, Pool, Runner
from acfg.util import group_by
from acfg.util.batching import join, pack, upload

# The most rows in one call of the network. On a CPU, larger batches are no faster and overflow its caches.
CPU_ROWS = 2048
GPU_ROWS = 32768
# The most logits that exist at once: 32 MiB and 256 MiB of float32.
CPU_LOGITS = 2**23
GPU_LOGITS = 2**26
SHORT_LENGTH = 255  # sequences up to this length are padded into one batch, which costs less than a second call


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

    def active_parameters(self) -> int:
        used_share = self.network.arch.experts_per_token / max(self.network.arch.experts, 1)
        sizes = {name: weight.numel() for name, weight in self.network.named_parameters() if name != "embedding"}
        return round(sum(size * (used_share if ".experts_" in name else 1) for name, size in sizes.items()))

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

        branches = group_by((work for work in passes if work.parent), lambda work: work.parent)
        for work in passes:
            self._select_rows(work)
            if work.parent and work.parent.stale is not None:  # it must also compute rows that its cache has
                work.parent.computed = torch.cat([work.parent.computed, work.computed]).unique()
        results: dict[Pass, Tensor] = {}
        for _, group in groupby(sorted((work for work in passes if not work.parent), key=group_key), group_key):
            for call in pack(group, lambda work: len(work.computed), self.call_tokens):
                results |= self._run(call, branches)
        return [results[work] for work in passes]

    def _select_rows(self, work: Pass) -> None:
        work.sources = self.rows_for(work)
        if work.skips and not work.skips.attending(work.start, self.layers):
            work.computed = work.sources.unique()
        elif work.stale is None:
            work.computed = torch.arange(len(work.ids))
        else:
            work.computed = work.stale.index_fill(0, work.sources, True).nonzero()[:, 0]

    def _choose_kernel(self, masked: bool) -> Callable[[Spans, int | None, torch.device], attention.Kernel]:
        return attention.choose(self.network.embedding, self.network.arch.head_size, masked, bool(self.graphs))

    def _run(self, passes: list[Pass], branches: dict[Pass, list[Pass]]) -> dict[Pass, Tensor]:
        """Run these passes and their branches in one call of the network."""
        starts = accumulate((len(work.computed) for work in passes), initial=0)
        parent_rows = {
            branch: start + torch.searchsorted(work.computed, branch.computed)
            for work, start in zip(passes, starts, strict=False)
            for branch in branches.get(work, ())
        }
        groups = [list(group) for _, group in groupby(sorted(parent_rows, key=_batch_key), _batch_key)]
        graphs = self.graphs if self.graphs and all(map(self._is_cached_step, (*passes, *parent_rows))) else None

        ids = [work.ids if len(work.computed) == len(work.ids) else work.ids[work.computed] for work in passes]
        batch = self._build_batch(passes, ids, bool(graphs))
        batch.branches += [self._build_batch(own, [parent_rows[work] for work in own], bool(graphs)) for own in groups]
        output, results = (graphs or self.forward)(batch), dict[Pass, Tensor]()
        outputs = output.split([len(each.read) for each in (batch, *batch.branches)]) if groups else [output]
        for group, padded in zip((passes, *groups), outputs, strict=True):
            sizes = [len(work.read) for work in group]
            results.update(zip(group, padded[: sum(sizes)].split(sizes), strict=True))
        return results

    def _is_cached_step(self, work: Pass) -> bool:
        if work.parent and not work.skips.attending(work.start, self.layers):
            return True  # it needs no cache
        is_in_place = work.slot is not None and work.slot.pool is self.persistent_pool
        return is_in_place and work.stale is not None and work.borrowed is None

    def _block_stops(self, passes: list[Pass], queries: list[Tensor]) -> list[Tensor] | None:
        """For each query, the number of keys that it attends to under block attention.

        Returns None if no mask is needed, as in a cached step on a single block.
        """
        if self.blockwise is None:
            return None
        stops, sees_all_keys = [], True
        for work, positions in zip(passes, queries, strict=True):
            grid, length = work.grid or Grid(self.blockwise.size), len(work.ids)
            stops.append(grid.stops_of(positions, length))
            sees_all_keys = sees_all_keys and int(stops[-1].min()) == length
        return None if sees_all_keys else stops

    def _build_batch(self, passes: list[Pass], ids: list[Tensor], bucketed: bool) -> Batch:
        arch, like, first = self.network.arch, self.network.embedding, passes[0]
        starts = [0, *accumulate(len(work.computed) for work in passes)]
        slots = [work.slot for work in passes if work.slot]
        key_starts = [slot.start for slot in slots] or starts
        keys = [range(start, start + len(work.ids)) for start, work in zip(key_starts, passes, strict=False)]
        # The last layer with attention needs queries only at the positions that are read.
        all_queries, read_queries = [work.computed for work in passes], [work.sources for work in passes]
        inner_spans = Spans(all_queries, keys, bucketed, self._block_stops(passes, all_queries))
        last_spans = Spans(read_queries, keys, bucketed, self._block_stops(passes, read_queries))

        def flatten(pieces: list[Tensor], fill: int = 0) -> Tensor:
            if any(piece.device != pieces[0].device for piece in pieces):
                pieces = [upload(piece, self.device) for piece in pieces]
            joined = upload(join(pieces), self.device)
            return F.pad(joined, (0, inner_spans.size(len(joined)) - len(joined)), value=fill) if bucketed else joined

        def kernel(spans: Spans, radius: int | None) -> attention.Kernel:
            return self._choose_kernel(masked=spans.bounds(radius) is not None)(spans, radius, self.device)

        attending = first.skips.attending(first.start, self.layers)
        by_radius = {radius: kernel(inner_spans, radius) for radius in {arch.layers[i].radius for i in attending[:-1]}}
        kernels = {i: by_radius[arch.layers[i].radius] for i in attending[:-1]}
        if attending:
            kernels[attending[-1]] = kernel(last_spans, arch.layers[attending[-1]].radius)
        read = [starts[i] + torch.searchsorted(work.computed, work.sources) for i, work in enumerate(passes)]
        batch = Batch(flatten(ids), flatten(all_queries), flatten(read), kernels, skips=first.skips, start=first.start)
        if slots:
            batch.cache = slots[0].pool.storage(len(arch.layers), arch.kv_heads, arch.head_size, like)
            written = [slot.start + work.computed for slot, work in zip(slots, passes, strict=True)]
            batch.cache_rows = flatten(written, SCRATCH_ROW)
            copies = [
                torch.stack([sources, slot.start + torch.arange(len(sources))])
                for slot, work in zip(slots, passes, strict=True)
                if (sources := work.borrowed) is not None
            ]
            if copies:
                batch.copies = upload(torch.cat(copies, dim=1), self.device)
        return batch
