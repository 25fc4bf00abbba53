"""The parts of the network that an unconditional pass skips."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Skips:
    layers: tuple[int, ...] = ()  # sorted: the layers that are skipped entirely
    attention: tuple[int, ...] = ()  # sorted: the layers whose attention is skipped, including `layers`

    def __bool__(self) -> bool:
        return bool(self.attention)

    def attending(self, start: int, total: int) -> list[int]:
        """The layers from `start` on that run attention. After the last one, only the predicted rows are needed."""
        return [i for i in range(start, total) if i not in self.attention]

    def tokens(self, start: int, total: int, rows: int, predicted: int) -> float:
        """The cost in tokens of a pass that starts at layer `start`. A row that runs half the layers counts as half."""
        last = max(self.attending(start, total), default=-1)
        return sum(rows if i <= last else predicted for i in range(start, total) if i not in self.layers) / total


NO_SKIPS = Skips()
