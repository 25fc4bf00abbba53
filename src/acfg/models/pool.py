"""Storage for the KV cache. Each layer has one tensor for all sequences, so attention reads it without copying."""

from dataclasses import dataclass

from torch import Tensor

from acfg.util.batching import bucket

SCRATCH_ROW = 0  # padding rows, which round a batch up to a compiled shape, write their keys and values here


@dataclass(frozen=True)
class Slot:
    """The range of a pool's rows that holds one sequence's keys and values."""

    pool: "Pool"
    start: int
    stop: int


class Pool:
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
