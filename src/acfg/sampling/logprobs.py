"""Each written token's log-probability: under the guided logits of the step that wrote it, before any temperature."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position

    @classmethod
    def unpacked(cls, row: list[float]) -> "TokenLogprobs":
        own, *top = [(int(token), logprob) for token, logprob in zip(row[::2], row[1::2], strict=True)]
        return cls(*own, top)


@dataclass
class Logprobs:
    """Those of one answer."""

    top: int  # how many of the likeliest tokens go with each
    at: dict[int, TokenLogprobs] = field(default_factory=dict)  # by position

    def keep(self, targets: list[int], found: Sequence[TokenLogprobs | None], written: Collection[int]) -> None:
        self.at |= {at: each for at, each in zip(targets, found, strict=True) if each and at in written}


def packed(logits: Tensor, writable: Tensor, tokens: Tensor, top: int) -> Tensor:
    """[rows, 2 (1 + top)]: an id and its log-probability, for `tokens` [rows] and then the likeliest writable ones."""
    ids = torch.cat([tokens[:, None], writable.topk(min(top, writable.shape[1] - 1)).indices], dim=1)
    logprobs = logits.gather(1, ids) - logits.logsumexp(-1, keepdim=True)
    return torch.stack([ids.float(), logprobs], dim=2).flatten(1)
