"""Our own network as a runner: lays passes out as flat batches and runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.models.blocks import Blockwise, Grid
from acfg.models.network import attention
from acfg.models.network.attention import Spans
from acfg.models.network.compiled import compiled_stages
from acfg.models.network.experts import has_grouped_kernel
from acfg.models.network.graphs import CudaRecorder, Graphs
from acfg.models.network.quantized import Int8GroupedLinear
from acfg.models.network.skips import Skips
from acfg.models.network.transformer import EAGER, Batch, Network
from acfg.models.pool import SCRATCH_ROW, Pool
from acfg.models.runner import Pass, Runner
from acfg.util.batching import join, pack, upload

# The most rows in one call of the network. A CPU gains nothing from more, and loses its caches.
CPU_ROWS = 2048
GPU_ROWS = 32768
# The most logits that exist at once: 32 MiB and 256 MiB of float32.
CPU_LOGITS = 2**23
GPU_LOGITS = 2**26
SHORT = 255  # up to this length, padding costs less than another call


@dataclass(eq=False)
class _Rows:
    """The rows that one pass computes."""

    work: Pass
    positions: Tensor  # ascending
    read: Tensor  # a part of `positions`
    branches: list["_Rows"] = field(default_factory=list)  # of the passes whose parent it is

    @property
    def ids(self) -> Tensor:
        return self.work.ids if self.work.stale is None and not self.work.skips else self.work.ids[self.positions]

    def add_branch(self, branch: "_Rows") -> None:
        """A branch with a cache of its own may need rows that this pass would take from its cache."""
        self.branches.append(branch)
        if self.work.stale is not None:
            self.positions = torch.cat([self.positions, branch.positions]).unique()


def _batch_key(work: Pass) -> tuple[int, Skips, int]:
    """Passes share a batch if they run the same layers, and their keys share a tensor."""
    return work.start, work.skips, id(work.slot.pool) if work.slot else 0


def _length_class(work: Pass) -> int:
    return (max(len(work.ids), SHORT).bit_length() + 1) // 2


def _turns(passes: Sequence[Pass]) -> dict[Pass, int]:
    """A pass that borrows keys runs in the same call as the one that computes them, or in a later turn."""
    turns = dict.fromkeys(passes, 0)
    slots = [(work.slot, work.parent or work) for work in passes if work.slot]
    bounds = torch.tensor([(slot.start, slot.stop) for slot, _ in slots])
    for i, work in enumerate(work for work in passes if work.slot):
        if work.borrowed is None:
            continue
        (own, runs_with), rows = slots[i], work.borrowed.sort().values
        first, last = torch.searchsorted(rows, bounds[:i]).T  # the borrowed rows within each earlier slot
        for slot, lender in (slots[j] for j in (last > first).nonzero()[:, 0].tolist()):
            if slot.pool is own.pool:
                is_apart = _length_class(lender) != _length_class(runs_with)
                turns[runs_with] = max(turns[runs_with], turns[lender] + is_apart)
    return turns


class Native(Runner):
    can_cache = saves_skipped_work = True
    layers: int

    def __init__(
        self, network: Network, mask_id: int, compile: bool = False, blockwise: Blockwise | None = None
    ) -> None:
        self.network, self.mask_id, self.blockwise = network, mask_id, blockwise
        self.device, self.shift = network.embedding.device, network.arch.shift
        self.head_rows = max(1, (CPU_LOGITS if self.device.type == "cpu" else GPU_LOGITS) // network.arch.vocabulary)
        self.call_tokens = CPU_ROWS if self.device.type == "cpu" else GPU_ROWS
        arch, like = network.arch, network.embedding
        self.layers = len(arch.layers)
        self.attention_radius = max(reach.radius or 0 for reach in arch.layers)
        self.cache_row_bytes = 2 * len(arch.layers) * arch.kv_heads * arch.head_size * like.element_size()
        self.forward = partial(network, stages=compiled_stages(arch) if compile else EAGER)
        self.graphs: Graphs | None = None
        may_wait = arch.experts and not (has_grouped_kernel(like) and arch.width % 8 == arch.inner % 8 == 0)
        may_wait = may_wait or any(isinstance(module, Int8GroupedLinear) for module in network.modules())
        if compile and like.is_cuda and not may_wait:
            self.graphs = Graphs(self.forward, partial(CudaRecorder, self.device))
            self.lasting_pool = Pool()

    def __deepcopy__(self, memo: object) -> "Native":
        return self  # its weights never change, and torch cannot copy packed ones

    def head(self, rows: Tensor) -> Tensor:
        return self.network.head.in_float32(rows.to(self.network.embedding.dtype))

    @attention.without_cudnn()
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        masked = bool(self.blockwise) or any(reach.radius for reach in self.network.arch.layers)
        pads = self._kernel(masked) is attention.Padded
        turns = _turns(passes) if pads else {}

        def kind(work: Pass) -> tuple[object, ...]:
            """Where attention pads, the lengths in one call must also be alike."""
            return *_batch_key(work), *((turns[work], _length_class(work)) if pads else ())

        rows = {work: self._select(work) for work in passes}
        for work, own in rows.items():
            if work.parent:
                rows[work.parent].add_branch(own)
        results: dict[Pass, Tensor] = {}
        for _, group in groupby(sorted((work for work in passes if not work.parent), key=kind), kind):
            for call in pack((rows[work] for work in group), lambda part: len(part.positions), self.call_tokens):
                results |= self._run(call)
        return [results[work] for work in passes]

    def _kernel(self, masked: bool) -> Callable[[Spans, int | None, torch.device], attention.Kernel]:
        return attention.choose(self.network.embedding, self.network.arch.head_size, masked, bool(self.graphs))

    def _select(self, work: Pass) -> _Rows:
        read = self.rows_for(work.read)
        if work.skips and not work.skips.attending(work.start, self.layers):
            return _Rows(work, read.unique(), read)
        if work.stale is None:
            return _Rows(work, torch.arange(len(work.ids)), read)
        return _Rows(work, work.stale.index_fill(0, read, True).nonzero()[:, 0], read)

    def _run(self, rows: list[_Rows]) -> dict[Pass, Tensor]:
        """One call of the network, for these passes and their branches."""
        starts = dict(zip(rows, accumulate((len(part.positions) for part in rows), initial=0), strict=False))
        sources = {
            branch: starts[part] + torch.searchsorted(part.positions, branch.positions)
            for part in rows
            for branch in part.branches
        }
        in_order = sorted(sources, key=lambda part: _batch_key(part.work))
        groups = [list(group) for _, group in groupby(in_order, lambda part: _batch_key(part.work))]
        may_replay = self.graphs and all(self._is_cached_step(part.work) for part in (*rows, *sources))
        graphs = self.graphs if may_replay else None

        batch = self._lay_out(rows, [part.ids for part in rows], bool(graphs))
        batch.branches = [self._lay_out(group, [sources[part] for part in group], bool(graphs)) for group in groups]
        output, results = (graphs or self.forward)(batch), dict[Pass, Tensor]()
        outputs = output.split([len(each.read) for each in (batch, *batch.branches)]) if groups else [output]
        for group, padded in zip((rows, *groups), outputs, strict=True):
            sizes = [len(part.read) for part in group]
            results.update(zip((part.work for part in group), padded[: sum(sizes)].split(sizes), strict=True))
        return results

    def _is_cached_step(self, work: Pass) -> bool:
        if work.parent and not work.skips.attending(work.start, self.layers):
            return True  # it needs no cache
        is_in_place = work.slot is not None and work.slot.pool is self.lasting_pool
        return is_in_place and work.stale is not None and work.borrowed is None

    def _block_stops(self, rows: list[_Rows], queries: list[Tensor]) -> list[Tensor] | None:
        """For each query, how many keys it sees. None where all see all, as on a cached step of one block."""
        if self.blockwise is None:
            return None
        stops, is_open = [], True
        for part, positions in zip(rows, queries, strict=True):
            grid, length = part.work.grid or Grid(self.blockwise.size), len(part.work.ids)
            stops.append(grid.stops_of(positions).clamp_(max=length))
            is_open = is_open and int(stops[-1].min()) == length
        return None if is_open else stops

    def _lay_out(self, rows: list[_Rows], ids: list[Tensor], bucketed: bool) -> Batch:
        arch, like, first = self.network.arch, self.network.embedding, rows[0].work
        starts = [0, *accumulate(len(part.positions) for part in rows)]
        slots = [part.work.slot for part in rows if part.work.slot]
        firsts = [slot.start for slot in slots] or starts
        keys = [range(at, at + len(part.work.ids)) for at, part in zip(firsts, rows, strict=False)]
        inner, last = (
            Spans(queries, keys, bucketed, self._block_stops(rows, queries))
            for queries in ([part.positions for part in rows], [part.read for part in rows])
        )

        def flat(pieces: list[Tensor], fill: int = 0) -> Tensor:
            if any(piece.device != pieces[0].device for piece in pieces):
                pieces = [upload(piece, self.device) for piece in pieces]
            whole = upload(join(pieces), self.device)
            return F.pad(whole, (0, inner.size(len(whole)) - len(whole)), value=fill) if bucketed else whole

        def kernel(spans: Spans, radius: int | None) -> attention.Kernel:
            return self._kernel(spans.stops is not None or spans.limiting(radius) is not None)(
                spans, radius, self.device
            )

        attending = first.skips.attending(first.start, self.layers)
        by_radius = {radius: kernel(inner, radius) for radius in {arch.layers[i].radius for i in attending[:-1]}}
        kernels = {i: by_radius[arch.layers[i].radius] for i in attending[:-1]}
        if attending:
            kernels[attending[-1]] = kernel(last, arch.layers[attending[-1]].radius)
        read = [at + torch.searchsorted(part.positions, part.read) for at, part in zip(starts, rows, strict=False)]
        batch = Batch(flat(ids), flat(inner.queries), flat(read), kernels, skips=first.skips, start=first.start)
        if slots:
            batch.cache = slots[0].pool.storage(len(arch.layers), arch.kv_heads, arch.head_size, like)
            written = [slot.start + part.positions for slot, part in zip(slots, rows, strict=True)]
            batch.cache_rows = flat(written, SCRATCH_ROW)
            copies = [
                torch.stack([sources, slot.start + torch.arange(len(sources))])
                for slot, part in zip(slots, rows, strict=True)
                if (sources := part.work.borrowed) is not None
            ]
            if copies:
                batch.copies = upload(torch.cat(copies, dim=1), self.device)
        return batch
