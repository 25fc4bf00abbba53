"""The one interface between the engine and a model. native.py and foreign.py implement it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.models.blocks import Blockwise, Grid
from acfg.models.network.skips import NO_SKIPS, Skips
from acfg.models.pool import Pool, Slot
from acfg.util.batching import pack


@dataclass(eq=False)
class Pass:
    """One run of the trunk on one sequence."""

    ids: Tensor  # [n], on the host or the device
    read: Tensor  # [r] on the host: the positions whose predictions are wanted
    slot: Slot | None = None  # where its keys and values are kept
    stale: Tensor | None = None  # [n] bool on the host: what to recompute of a filled slot; None is everything
    grid: Grid | None = None  # for a block diffusion model; None is its trained length, from position 0
    borrowed: Tensor | None = None  # [m] rows of the slot's pool that its first m keys and values are copied from
    skips: Skips = NO_SKIPS
    parent: "Pass | None" = None  # a whole pass on the same ids, just before it: it shares the layers before its skips

    @property
    def start(self) -> int:
        """The first layer that it runs."""
        return self.skips.attention[0] if self.parent else 0


class Piece(NamedTuple):
    """Some rows of one of several groups."""

    group: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, rows: Tensor) -> Tensor:
        return rows if self.size == len(rows) else rows[self.start : self.stop]


class Runner(ABC):
    """A trunk that returns chosen rows of a ragged batch, and a head that turns rows into logits."""

    device: torch.device
    mask_id: int
    shift: bool  # row i - 1 predicts position i
    can_cache: bool
    layers: int | None = None  # None where a pass cannot skip any
    saves_skipped_work = False  # whether a pass may have a parent, and costs only what it does not skip
    blockwise: Blockwise | None = None  # set for a block diffusion model
    attention_radius = 0  # of the layers with a sliding window: how many positions to each side they see
    cache_row_bytes = 0  # of one token's keys and values, over all layers
    lasting_pool: Pool | None = None  # the KV cache pool that all samplers must use, where CUDA graphs are bound to one
    call_tokens: int  # the most tokens in one call of the network
    head_rows: int  # how many rows of logits may exist at once

    @abstractmethod
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        """For each pass, the rows [r, d] that predict its `read` positions."""

    @abstractmethod
    def head(self, rows: Tensor) -> Tensor:
        """Rows [r, d] to float32 logits [r, V], by an affine map."""

    def rows_for(self, positions: Tensor) -> Tensor:
        return (positions - 1).clamp_(min=0) if self.shift else positions

    def chunks(self, sizes: Sequence[int]) -> Iterator[list[Piece]]:
        """Cuts groups of so many rows into pieces, and packs those into chunks whose logits may exist at once.

        A group is cut at the same places whatever its neighbours, which keeps seeded noise independent of them.
        """
        most = self.head_rows
        pieces = (
            Piece(group, start, min(start + most, size))
            for group, size in enumerate(sizes)
            for start in range(0, size, most)
        )
        return pack(pieces, lambda piece: piece.size, most)
