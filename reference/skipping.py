"""A transformers network that leaves out layers or their attention, by replacing modules for the time of one call."""

from collections.abc import Callable, Collection, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn


def skipping(
    network: Callable[..., Tensor], layers: Sequence[nn.Module], whole: Collection[int], attention: Collection[int]
) -> Callable[..., Tensor]:
    """`layers` are those of `network`, in Llama's layout or ModernBERT's."""

    def no_attention(hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states), None

    def run(*arguments: Any) -> Tensor:
        patches = [patch.object(layers[i], "forward", lambda x, *_, **__: x) for i in whole]
        for i in attention:
            patches.append(
                patch.object(getattr(layers[i], "self_attn", None) or layers[i].attn, "forward", no_attention)
            )
        for each in patches:
            each.start()
        try:
            return network(*arguments)
        finally:
            for each in patches:
                each.stop()

    return run
