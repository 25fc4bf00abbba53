"""The texts that the checks run on, and the form of a check's result."""

import random
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.evals.tasks.planning import PUZZLES, is_held_out
from acfg.models import Model
from acfg.models.model import domain_of

# Each answer repeats words of its prompt from some way back, which takes the right positions to predict.
TEXTS = [
    (
        "The old lighthouse stands on a rock at the mouth of the harbour. Every evening the keeper climbs ninety "
        "steps, cleans the glass and lights the lamp, so that the fishing boats can find their way home.",
        " In winter the wind is cold and the sea is rough, but every evening the keeper climbs ninety steps, cleans "
        "the glass and lights the lamp at the mouth of the harbour.",
    ),
    ("Monday, Tuesday, Wednesday,", " Thursday, Friday, Saturday and Sunday are the seven days of the week."),
]


class Result(NamedTuple):
    name: str
    status: str  # "ok", "failed" or "skipped"
    found: str
    cause: str | None = None  # the likely one, of a failure

    @classmethod
    def of(cls, name: str, holds: bool, found: str, cause: str) -> "Result":
        return cls(name, "ok", found) if holds else cls(name, "failed", found, cause)


class Sample(NamedTuple):
    ids: Tensor  # [n], with no masks
    targets: Tensor  # [t] positions of its answer, to be masked
    start: int  # of the answer

    def masked(self, mask_id: int) -> Tensor:
        return self.ids.index_fill(0, self.targets, mask_id)


def samples_for(model: Model, every: int = 3) -> list[Sample]:
    """One token in `every` of each answer is masked. A model that was trained on puzzles gets puzzles."""
    tokenizer, domain, texts = model.tokenizer, domain_of(model), TEXTS
    if domain.held_out_puzzles:
        drawn = (row for row in PUZZLES["countdown"].rules.generate(3, random.Random(0)) if is_held_out(row[0]))
        texts = [(f"Input: {puzzle} Output:", solution) for puzzle, solution in islice(drawn, 24)]
    samples = []
    for i, (prompt, answer) in enumerate(texts):
        before, own = [*tokenizer.prefix, *tokenizer.encode(prompt)], tokenizer.encode(answer)
        padding = [min(tokenizer.end_ids)] * (domain.answer_length - len(own)) if domain.answer_length else []
        ids = [*before, *own, *padding, *tokenizer.suffix]
        excess = max(len(ids) - model.max_length, 0)
        start = max(len(before) - excess, 1)
        targets = torch.arange(start + 1 + i % every, len(before) + len(own) - excess, every)
        samples.append(Sample(torch.tensor(ids[excess:]), targets, start))
    return samples
