"""Any model that maps ids to logits, as a runner: its rows are the logits, and its head does nothing."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from acfg.models.network.attention import without_cudnn
from acfg.models.runner import Pass, Runner
from acfg.util.batching import pack, upload


class Foreign(Runner):
    can_cache = False
    head_rows = 256
    call_tokens = 1024

    def __init__(
        self,
        call: Callable[[Tensor], Any],
        mask_id: int,
        device: torch.device,
        shift: bool = False,
        call_tokens: int = call_tokens,
    ) -> None:
        self.call, self.mask_id, self.device = call, mask_id, device
        self.shift, self.call_tokens = shift, call_tokens

    def head(self, rows: Tensor) -> Tensor:
        return rows.float()

    @without_cudnn()
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        # Only equal lengths share a call. Some published models take a padding mask and ignore it.
        def length(i: int) -> int:
            return len(passes[i].ids)

        results: dict[int, Tensor] = {}
        for _, group in groupby(sorted(range(len(passes)), key=length), length):
            for call in pack(group, length, self.call_tokens):
                logits = self._logits(torch.stack([upload(passes[i].ids, self.device) for i in call]))
                for i, rows in zip(call, logits, strict=True):
                    results[i] = rows[upload(self.rows_for(passes[i].read), rows.device)]
        return [results[i] for i in range(len(passes))]

    def _logits(self, ids: Tensor) -> Tensor:
        try:
            output = self.call(ids)
        except IndexError as error:  # a wrapped module need not say how many embeddings it has
            raise ValueError(
                f"the model raised IndexError ({error}) on {ids.shape[1]} tokens with ids up to {int(ids.max())}: "
                "check that it has an embedding for each of the tokenizer's ids, and for each position"
            ) from error
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"the model must map ids {list(ids.shape)} to logits [b, n, V], but returned {found}")
        return logits
