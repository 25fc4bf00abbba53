"""The sample texts for the checks, and the type of a check's result."""

import random
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.evals.tasks.planning import PUZZLES, is_held_out
from acfg.models import Model
from acfg.models.model import domain_of

# Each answer repeats earlier words of its prompt, so predicting it requires correct position embeddings.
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
    cause: str | None = None  # the likely cause of a failure

    @classmethod
    def of(cls, name: str, passed: bool, found: str, cause: str) -> "Result":
        return cls(name, "ok", found) if passed else cls(name, "failed", found, cause)


class Sample(NamedTuple):
    ids: Tensor  # [n], with no masks
    targets: Tensor  # [t] the positions in the answer to mask
    start: int  # where the answer starts

    def masked(self, mask_id: int) -> Tensor:
        return self.ids.index_fill(0, self.targets, mask_id)


def samples_for(model: Model, every: int = 3) -> list[Sample]:
    """Build the samples, with one in `every` answer tokens as a target. A puzzle model gets puzzles instead of text."""
    tokenizer, domain, texts = model.tokenizer, domain_of(model), TEXTS
    if domain.held_out_puzzles:
        puzzles = (row for row in PUZZLES["countdown"].rules.generate(3, random.Random(0)) if is_held_out(row[0]))
        texts = [(f"Input: {puzzle} Output:", solution) for puzzle, solution in islice(puzzles, 24)]
    samples = []
    for i, (prompt, answer) in enumerate(texts):
        prompt_ids, answer_ids = [*tokenizer.prefix, *tokenizer.encode(prompt)], tokenizer.encode(answer)
        padding = [min(tokenizer.end_ids)] * (domain.answer_length - len(answer_ids)) if domain.answer_length else []
        ids = [*prompt_ids, *answer_ids, *padding, *tokenizer.suffix]
        excess = max(len(ids) - model.max_length, 0)
        start = max(len(prompt_ids) - excess, 1)
        targets = torch.arange(start + 1 + i % every, len(prompt_ids) + len(answer_ids) - excess, every)
        samples.append(Sample(torch.tensor(ids[excess:]), targets, start))
    return samples
