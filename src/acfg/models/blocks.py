"""Block diffusion. A token attends to its own block and earlier ones, so a finished block's KV cache is final."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Grid(NamedTuple):
    """How one sequence is divided into blocks."""

    size: int
    answer_start: int | None = None  # blocks are counted from this position; None means position 0

    def stop_of(self, position: int) -> int:
        """The end (exclusive) of the block that contains `position`."""
        return position + self.size - (position - (self.answer_start or 0)) % self.size

    def start_of(self, position: int) -> int:
        return max(self.stop_of(position) - self.size, 0)

    def stops_of(self, positions: Tensor) -> Tensor:
        return positions + self.size - (positions - (self.answer_start or 0)) % self.size

    def spans(self, start: int, stop: int) -> list[range]:
        """Split the positions from `start` to `stop` into one range for each block."""
        edges = [start, *range(self.stop_of(start), stop, self.size), stop]
        return list(map(range, edges, edges[1:]))

    def moved(self, offset: int) -> "Grid":
        """The grid for the same answer after a prompt that is `offset` tokens longer."""
        return self if self.answer_start is None else Grid(self.size, self.answer_start + offset)


@dataclass(frozen=True)
class BlockDiffusionConfig:
    """The block length that a block diffusion model was trained with, and the settings of its authors' sampler."""

    size: int
    counts_from_answer: bool = False  # blocks start at the answer, and the last is cut short instead of filled
    threshold: float | None = None
    edit_threshold: float | None = None
    steps_within_length: bool = False  # a block has no more steps than the answer has tokens
    confidence: str = "plain"  # the softmax that gives confidences when sampling: "plain", "tempered" or "filtered"
