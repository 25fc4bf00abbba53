"""Compiles a layer's stages with torch.compile. All layers and input sizes share the same few graphs.

Attention and the KV cache are not compiled: a compiled graph that writes to the cache would copy all of it.
"""

from collections.abc import Callable
from typing import Any

import torch

from acfg.models.network.architecture import Architecture
from acfg.models.network.transformer import EAGER, Stages

# torch recompiles for sizes of 1, for each dtype and for inference mode, and its limit covers all models together.
GRAPH_LIMIT = 64


def compiled_stages(arch: Architecture, backend: Any = "inductor") -> Stages:
    def compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
        optimized = torch.compile(stage, fullgraph=True, dynamic=True, backend=backend)
        return torch._dynamo.config.patch(recompile_limit=GRAPH_LIMIT)(optimized)

    if arch.experts:  # the experts' grouped product can be compiled only for sm90 and sm100
        return EAGER._replace(before_attention=compiled(EAGER.before_attention))
    return Stages(compiled(EAGER.before_attention), compiled(EAGER.after_attention), compiled(EAGER.feed_forward))
