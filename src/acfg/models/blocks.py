"""Block diffusion. A token sees its own block and the earlier ones, so a finished block's keys and values are final."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Grid(NamedTuple):
    """How one sequence is cut into blocks."""

    size: int
    answer_start: int | None = None  # where blocks are counted from, if not from position 0

    def stop_of(self, position: int) -> int:
        """Where the position's block ends."""
        return position + self.size - (position - (self.answer_start or 0)) % self.size

    def start_of(self, position: int) -> int:
        return max(self.stop_of(position) - self.size, 0)

    def stops_of(self, positions: Tensor) -> Tensor:
        return positions + self.size - (positions - (self.answer_start or 0)) % self.size

    def spans(self, start: int, stop: int) -> list[range]:
        """The positions from `start` to `stop`, block by block."""
        edges = [start, *range(self.stop_of(start), stop, self.size), stop]
        return list(map(range, edges, edges[1:]))

    def moved(self, offset: int) -> "Grid":
        """For the same answer after a prompt that is longer by `offset`."""
        return self if self.answer_start is None else Grid(self.size, self.answer_start + offset)


@dataclass(frozen=True)
class Blockwise:
    """A block diffusion model's trained block length, and the ways of its authors' sampler."""

    size: int
    counts_from_answer: bool = False  # and shortens the last block, where the others fill it past the length asked
    threshold: float | None = None
    edit_threshold: float | None = None
    steps_within_length: bool = False  # a block has no more steps than the answer has tokens
    confidence: str = "plain"  # above temperature 0, from which softmax: "plain", "tempered" or "filtered" too
