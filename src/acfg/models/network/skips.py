"""The parts of a network that a weak pass leaves out."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Skips:
    layers: tuple[int, ...] = ()  # ascending: these pass their input on
    attention: tuple[int, ...] = ()  # ascending: in these the attention's output is zero. It includes `layers`

    def __bool__(self) -> bool:
        return bool(self.attention)

    def attending(self, start: int, total: int) -> list[int]:
        """The layers with attention, from `start` on. After the last of them, only the predicted rows matter."""
        return [i for i in range(start, total) if i not in self.attention]

    def tokens(self, start: int, total: int, rows: int, predicted: int) -> float:
        """The cost of a pass that begins at the layer `start`: each row counts by the share of layers that it takes."""
        last = max(self.attending(start, total), default=-1)
        return sum(rows if i <= last else predicted for i in range(start, total) if i not in self.layers) / total


NO_SKIPS = Skips()
