"""Block diffusion. A token attends to its own block and earlier ones, so a finished block's KV cache is final."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class Grid(NamedTuple):
    """How one sequence is divided into blocks."""

    size: int
    answer_start: int | None = None  # blocks are counted from this position; None means position 0
    is_causal: bool = False  # all tokens before the last block attend only to earlier ones, and predict the next

    def stop_of(self, position: int) -> int:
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
        return (positions + self.size - (positions - (self.answer_start or 0)) % self.size).clamp_(max=length)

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

    def grid(self, size: int | None, answer_start: int) -> Grid:
        return Grid(size or self.size, answer_start if self.counts_from_answer else None, self.is_causal)


@dataclass(eq=False)
class Noise:
    """What a model without a mask token needs beside the ids. A step's two passes share it."""

    seed: int = 0
    block: Tensor | None = None  # the conditional pass's last block. A token that another pass masks loses its signal
    signal: Callable[[], Tensor] | None = None  # the self-conditioning: the last step's logits [block, V]
    prefixes: list[tuple[list[int], Any]] = field(default_factory=list)  # the sequence's KV caches, and their ids
