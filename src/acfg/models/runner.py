"""The interface between the engine and a model: a `Runner`, and its passes with their blocks and KV cache slots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from acfg.errors import log
from acfg.models.memory import is_out_of_memory
from acfg.models.network.architecture import NO_SKIPS, Skips
from acfg.util.batching import bucket, pack

SCRATCH_ROW = 0  # padding rows, which round a batch up to a compiled shape, write their keys and values here
FEWEST_HEAD_ROWS = 16
Position = TypeVar("Position", int, Tensor)


@dataclass(frozen=True)
class Slot:
    """The range of a pool's rows that holds one sequence's keys and values."""

    pool: "Pool"
    start: int
    stop: int


class Pool:
    """The KV cache's storage. Each layer has one tensor for all sequences, so attention reads it without copying."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []  # sorted by start
        self.layers: list[Tensor] = []  # each [2, rows, kv heads, head size]
        self.runner: object = None  # the runner that these keys and values belong to
        self.next: Pool | None = None

    def for_runner(self, runner: object) -> "Pool":
        """Return the runner's pool. The first runner gets this one, and a weak model gets its own, with its shapes."""
        self.runner = self.runner or runner
        if self.runner is runner:
            return self
        self.next = self.next or Pool()
        return self.next.for_runner(runner)

    def take(self, rows: int) -> Slot:
        """Allocate a slot in the first gap that is large enough."""
        start, index = SCRATCH_ROW + 1, 0
        while index < len(self.slots) and self.slots[index].start - start < rows:
            start, index = self.slots[index].stop, index + 1
        self.slots.insert(index, Slot(self, start, start + rows))
        return self.slots[index]

    def release(self, slot: Slot) -> None:
        self.slots.remove(slot)

    def free(self) -> None:
        """Free the memory, unless another sampler still has slots in this pool."""
        if not self.slots:
            self.layers = []
        if self.next:
            self.next.free()

    def bytes_held(self) -> int:
        return sum(layer.nbytes for layer in self.layers) + (self.next.bytes_held() if self.next else 0)

    def storage(self, layers: int, heads: int, head_size: int, like: Tensor) -> list[Tensor]:
        """Return each layer's tensor, after growing it to hold all slots."""
        if not self.layers:
            self.layers = [like.new_empty(2, 0, heads, head_size) for _ in range(layers)]
        for i in range(layers):  # grow one layer at a time, so that memory never holds two copies of the pool
            if self.layers[i].shape[1] < self.slots[-1].stop:
                grown = like.new_zeros(2, bucket(self.slots[-1].stop), heads, head_size)
                grown[:, : self.layers[i].shape[1]] = self.layers[i]
                self.layers[i] = grown
        return self.layers


class Grid(NamedTuple):
    """How one sequence is divided into blocks."""

    size: int
    answer_start: int | None = None  # blocks are counted from this position; None means position 0
    is_causal: bool = False  # all tokens before the last block attend only to earlier ones, and predict the next

    def stop_of(self, position: Position) -> Position:
        """The end (exclusive) of the block that contains `position`."""
        return position + self.size - (position - (self.answer_start or 0)) % self.size

    def start_of(self, position: int) -> int:
        return max(self.stop_of(position) - self.size, 0)

    def final_tokens(self, length: int) -> int:
        """How many of `length` tokens keep their keys when a block is added. Under `is_causal`, they are the prefix."""
        if not self.is_causal:
            return length
        return min(max(self.start_of(length - 1), self.answer_start or 0), length)

    def stops_of(self, positions: Tensor, length: int) -> Tensor:
        """How many of the `length` tokens each position attends to."""
        if self.is_causal:
            return (positions + 1).masked_fill_(positions >= self.final_tokens(length), length)
        return self.stop_of(positions).clamp_(max=length)

    def final_spans(self, length: int) -> list[range]:
        """The ranges of tokens whose keys another sequence with the same start can copy."""
        return (Grid(self.size) if self.is_causal else self).spans(0, self.final_tokens(length))

    def spans(self, start: int, stop: int) -> list[range]:
        """Split the positions from `start` to `stop` into one range for each block."""
        edges = [start, *range(self.stop_of(start), stop, self.size), stop]
        return list(map(range, edges, edges[1:]))

    def moved(self, offset: int) -> "Grid":
        """The grid for the same answer after a prompt that is `offset` tokens longer."""
        return self if self.answer_start is None else self._replace(answer_start=self.answer_start + offset)


@dataclass(frozen=True)
class BlockDiffusionConfig:
    """The block length that a block diffusion model was trained with, and the settings of its authors' sampler."""

    size: int
    counts_from_answer: bool = False  # blocks start at the answer, and the last is cut short instead of filled
    threshold: float | None = None
    edit_threshold: float | None = None
    steps_within_length: bool = False  # a block has no more steps than the answer has tokens
    confidence: str = "plain"  # the softmax that gives confidences when sampling: "plain", "tempered" or "filtered"
    is_causal: bool = False  # see `Grid`. A likelihood is then the exact next-token one
    # A mask stands for noise. Otherwise, after a causal prefix, a block's first token is that prefix's next token.
    has_noise: bool = False


@dataclass(eq=False)
class Noise:
    """What a model without a mask token needs beside the ids. A step's two passes share it."""

    seed: int = 0
    block: Tensor | None = None  # the conditional pass's last block. A token that another pass masks loses its signal
    signal: Callable[[], Tensor] | None = None  # the self-conditioning: the last step's logits [block, V]
    prefixes: list[tuple[list[int], Any]] = field(default_factory=list)  # the sequence's KV caches, and their ids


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
