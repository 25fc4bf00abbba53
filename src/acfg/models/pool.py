"""Storage for cached keys and values. One tensor a layer holds all sequences, so a batch attends to it in place."""

from dataclasses import dataclass

from torch import Tensor

SCRATCH_ROW = 0  # where rows that only pad a compiled shape are written


def bucket(size: int, smallest: int = 8, per_doubling: int = 2) -> int:
    """By default the next of 8, 16, 24, 32, 48, 64, 96, ...: few shapes, and at most a third of one unused."""
    step = max(smallest, 2 ** (size - 1).bit_length() // (2 * per_doubling))
    return -(-size // step) * step


@dataclass(frozen=True)
class Slot:
    pool: "Pool"
    start: int
    stop: int


class Pool:
    def __init__(self) -> None:
        self.slots: list[Slot] = []  # ascending
        self.layers: list[Tensor] = []  # each [2, rows, kv heads, head size]

    def take(self, rows: int) -> Slot:
        start, index = SCRATCH_ROW + 1, 0
        while index < len(self.slots) and self.slots[index].start - start < rows:
            start, index = self.slots[index].stop, index + 1
        self.slots.insert(index, Slot(self, start, start + rows))
        return self.slots[index]

    def release(self, slot: Slot) -> None:
        self.slots.remove(slot)

    def storage(self, layers: int, heads: int, head_size: int, like: Tensor) -> list[Tensor]:
        """Each layer's tensor, grown to hold every slot taken so far."""
        if not self.layers:
            self.layers = [like.new_empty(2, 0, heads, head_size) for _ in range(layers)]
        for i in range(layers):  # one at a time, so that the pool is never held twice
            if self.layers[i].shape[1] < self.slots[-1].stop:
                grown = like.new_zeros(2, bucket(self.slots[-1].stop), heads, head_size)
                grown[:, : self.layers[i].shape[1]] = self.layers[i]
                self.layers[i] = grown
        return self.layers
