"""A layer's arithmetic under torch.compile. Every layer runs the same few graphs, whatever the sizes.

Attention and the KV cache stay outside them: a compiled graph that writes to the cache would copy all of it.
"""

from collections.abc import Callable
from typing import Any

import torch

from acfg.models.network.architecture import Architecture
from acfg.models.network.transformer import EAGER, Stages

# torch specialises on sizes of 1, on types and on inference mode, and counts the graphs of all models together.
GRAPH_LIMIT = 64


def compiled_stages(arch: Architecture, backend: Any = "inductor") -> Stages:
    def compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
        optimized = torch.compile(stage, fullgraph=True, dynamic=True, backend=backend)
        return torch._dynamo.config.patch(recompile_limit=GRAPH_LIMIT)(optimized)

    if arch.experts:  # compiled, their grouped product exists on sm90 and sm100 alone
        return EAGER._replace(before_attention=compiled(EAGER.before_attention))
    return Stages(compiled(EAGER.before_attention), compiled(EAGER.after_attention), compiled(EAGER.feed_forward))
