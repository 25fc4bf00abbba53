"""The interface between the engine and a model. native.py and foreign.py implement it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.errors import log
from acfg.models.blocks import BlockDiffusionConfig, Grid, Noise
from acfg.models.memory import is_out_of_memory
from acfg.models.network.architecture import NO_SKIPS, Skips
from acfg.models.pool import Pool, Slot
from acfg.util.batching import pack

FEWEST_HEAD_ROWS = 16


@dataclass(eq=False)
class Pass:
    """One forward pass of the trunk (the network without its LM head) on one sequence."""

    ids: Tensor  # [n], on the host or the device
    read: Tensor  # [r] on the host: the positions whose predictions are wanted
    slot: Slot | None = None  # its place in the KV cache
    stale: Tensor | None = None  # [n] bool on the host: the cached positions to recompute; None means all
    grid: Grid | None = None  # for a block diffusion model; None means its trained block length, from position 0
    borrowed: Tensor | None = None  # [m] the pool rows from which the first m keys and values are copied
    skips: Skips = NO_SKIPS
    parent: "Pass | None" = None  # an earlier full pass on the same ids, which computes the layers before the skips
    noise: Noise | None = None
    computed: Tensor = field(init=False)  # set by the runner: the positions that it computes, ascending
    sources: Tensor = field(init=False)  # and [r] the ones among them that predict `read`

    @property
    def start(self) -> int:
        """The first layer that this pass runs."""
        return self.skips.attention[0] if self.parent else 0


class Piece(NamedTuple):
    """A range of rows within one group. See `Runner.chunks`."""

    group: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, rows: Tensor) -> Tensor:
        return rows if self.size == len(rows) else rows[self.start : self.stop]


class Runner(ABC):
    """Runs a network in two parts: the trunk gives hidden states for a ragged batch, and the LM head gives logits."""

    device: torch.device
    mask_id: int
    shift: bool  # row i - 1 predicts position i
    can_cache: bool
    layers: int | None = None  # the number of layers, or None if layers cannot be skipped
    saves_skipped_work = False  # whether skipped layers cost nothing, and a pass may have a parent
    blockwise: BlockDiffusionConfig | None = None  # set for a block diffusion model
    has_affine_head = True
    attention_radius = 0  # how many positions to each side the sliding-window layers attend to
    cache_row_bytes = 0  # the size of one token's keys and values in all layers
    persistent_pool: Pool | None = None  # the pool that all samplers must use, because CUDA graphs hold its addresses
    call_tokens: int  # the most tokens in one call of the network
    head_rows: int  # how many rows of logits may exist at once
    full_head_rows = 0  # and how many that was, before memory ran out

    @abstractmethod
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        """For each pass, return the hidden states [r, d] that predict its `read` positions."""

    @abstractmethod
    def head(self, rows: Tensor) -> Tensor:
        """Map hidden states [r, d] to float32 logits [r, V]."""

    def active_parameters(self) -> int:
        """How many weights each token is multiplied by, or 0 if that is unknown."""
        return 0

    def should_retry_smaller(self, error: Exception, batch: int) -> bool:
        """Whether `error` is an out-of-memory error that half the batch, or else fewer logits at once, may avoid."""
        if not is_out_of_memory(error):
            return False
        if batch < 2:
            self.full_head_rows = self.full_head_rows or self.head_rows
            if self.head_rows <= FEWEST_HEAD_ROWS:  # the logits were not the cause, so later work gets all rows again
                self.head_rows = self.full_head_rows
                return False
            self.head_rows = max(min(self.head_rows, 256) // 4, FEWEST_HEAD_ROWS)
        error.__traceback__ = None  # the traceback keeps the batch's tensors alive
        smaller = "half the batch" if batch > 1 else f"logits for {self.head_rows} positions at a time"
        log.warning("%s ran out of memory on a batch of %d: retrying with %s", self.device, batch, smaller)
        return True

    @property
    def is_causal(self) -> bool:
        return bool(self.blockwise and self.blockwise.is_causal)

    @property
    def has_noise(self) -> bool:
        return bool(self.blockwise and self.blockwise.has_noise)

    def rows_for(self, work: Pass) -> Tensor:
        """The rows that predict the positions that the pass reads."""
        if work.grid and work.grid.is_causal and not self.shift:
            is_next_token = work.read < work.grid.final_tokens(len(work.ids)) + (not self.has_noise)
            return (work.read - is_next_token.long()).clamp_(min=0)
        return (work.read - 1).clamp_(min=0) if self.shift else work.read

    def chunks(self, sizes: Sequence[int]) -> Iterator[list[Piece]]:
        """Split groups with `sizes` rows into pieces, and pack the pieces into chunks of at most `head_rows` rows.

        A group's split points do not depend on the other groups, so neither does its seeded noise.
        """
        max_rows = self.head_rows
        pieces = (
            Piece(group, start, min(start + max_rows, size))
            for group, size in enumerate(sizes)
            for start in range(0, size, max_rows)
        )
        return pack(pieces, lambda piece: piece.size, max_rows)
