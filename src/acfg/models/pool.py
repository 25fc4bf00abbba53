"""Storage for cached keys and values. One tensor a layer holds all sequences, so a batch attends to it in place."""

from dataclasses import dataclass

from torch import Tensor

from acfg.util.batching import bucket

SCRATCH_ROW = 0  # where rows that only pad a compiled shape are written


@dataclass(frozen=True)
class Slot:
    pool: "Pool"
    start: int
    stop: int


class Pool:
    def __init__(self) -> None:
        self.slots: list[Slot] = []  # ascending
        self.layers: list[Tensor] = []  # each [2, rows, kv heads, head size]
        self.runner: object = None  # whose keys and values these are
        self.next: Pool | None = None

    def for_runner(self, runner: object) -> "Pool":
        """This pool for the first model that asks. A weak model's layers have other shapes, so it gets another."""
        self.runner = self.runner or runner
        if self.runner is runner:
            return self
        self.next = self.next or Pool()
        return self.next.for_runner(runner)

    def take(self, rows: int) -> Slot:
        start, index = SCRATCH_ROW + 1, 0
        while index < len(self.slots) and self.slots[index].start - start < rows:
            start, index = self.slots[index].stop, index + 1
        self.slots.insert(index, Slot(self, start, start + rows))
        return self.slots[index]

    def release(self, slot: Slot) -> None:
        self.slots.remove(slot)

    def free(self) -> None:
        """Give the memory back, unless another sampler still has slots here."""
        if not self.slots:
            self.layers = []
        if self.next:
            self.next.free()

    def bytes_held(self) -> int:
        return sum(layer.nbytes for layer in self.layers) + (self.next.bytes_held() if self.next else 0)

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
