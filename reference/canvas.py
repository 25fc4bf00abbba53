"""What a sampler may do, and how it is run, as plain code.

The oracle for the engine's results: one prompt at a time, greedy candidates, no batching, no cache, no checks.
`predict` maps ids [n] to guided logits [n, vocabulary], as the functions of plain.py do.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    positions: Tensor  # [t]
    logits: Tensor  # [t, vocabulary], guided
    tokens: Tensor  # [t], a candidate for each position
    confidence: Tensor  # [t], each candidate's probability


@dataclass
class Canvas:
    ids: Tensor  # [n]
    answer: Tensor  # the positions that are not given, ascending
    mask_id: int

    @property
    def masks(self) -> Tensor:
        return self.answer[self.ids[self.answer] == self.mask_id]

    def predict(self, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A request to yield, for the canvas as it stands now."""
        return self.ids, self.masks if positions is None else positions

    def write(self, positions: Tensor | int, tokens: Tensor | int) -> None:
        self.ids = self.ids.clone()
        self.ids[positions] = tokens

    def insert(self, position: int, count: int) -> None:
        """Add masks to the answer, before the token at `position`."""
        self.ids = torch.cat([self.ids[:position], torch.full((count,), self.mask_id), self.ids[position:]])
        moved = self.answer + count * (self.answer >= position)
        self.answer = torch.cat([moved, torch.arange(position, position + count)]).sort().values

    def fork(self) -> "Canvas":
        return replace(self)


@torch.inference_mode()
def run(
    sampler: Callable[[Canvas], Generator], x: Canvas, predict: Callable[[Tensor], Tensor], known_ids: int
) -> tuple[Tensor, int]:
    """The answer's ids, and the number of steps: a step is one `yield`, of one request or of a list."""

    def answer(request: tuple[Tensor, Tensor]) -> Prediction:
        ids, positions = request
        logits = predict(ids)[positions]
        allowed = logits[:, :known_ids].clone()
        allowed[:, x.mask_id] = -torch.inf
        tokens = allowed.argmax(-1)
        return Prediction(positions, logits, tokens, logits.softmax(-1).gather(1, tokens[:, None])[:, 0])

    loop, reply, steps = sampler(x), None, 0
    while True:
        try:
            asked = loop.send(reply)
        except StopIteration as end:
            result = end.value or x
            return result.ids[result.answer], steps
        reply = [answer(each) for each in asked] if isinstance(asked, list) else answer(asked)
        steps += 1


def most_confident(x: Canvas) -> Generator:
    """The paper's sampler: one token a step."""
    while len(x.masks):
        p = yield x.predict()
        best = p.confidence.argmax()
        x.write(p.positions[best], p.tokens[best])
