"""MDLM's weights, for our network.

Its layers are a diffusion transformer's, which are shifted, scaled and gated by the noise level. The published model is
always given the level 0, so those are constants, and they are folded into the weights here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RULED_OUT = -1e4  # the mask's logit, which its authors also rule out. float16 can hold it


class Folded(NamedTuple):
    """In place of a stored tensor."""

    value: Tensor

    @property
    def shape(self) -> list[int]:
        return list(self.value.shape)

    def read(self) -> Tensor:
        return self.value


def fold(stored: Mapping[str, Any], layers: int, mask_id: int) -> dict[str, Any]:
    """By our own names. Tensors that it does not know stay, for the caller to refuse."""
    rest = dict(stored)

    def take(name: str) -> Tensor:
        if (name := f"backbone.{name}") not in rest:
            raise ValueError(f"MDLM's weights lack {name}: there are {', '.join(sorted(stored)[:3])} and so on")
        return rest.pop(name).read().float()

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, take(f"{name}.weight"), take(f"{name}.bias"))

    def norm(ours: str, theirs: str, shift: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {f"{ours}.weight": take(f"{theirs}.weight") * (1 + scale), f"{ours}.bias": shift}

    level = torch.cat([torch.ones(128), torch.zeros(128)])  # the cosines and sines of 0
    condition = F.silu(linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", level))))
    found = {"embedding.weight": take("vocab_embed.embedding")}
    for i in range(layers):
        ours, theirs = f"layers.{i}", f"blocks.{i}"
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = linear(f"{theirs}.adaLN_modulation", condition).chunk(6)
        found |= norm(f"{ours}.attention_norm", f"{theirs}.norm1", shift, scale)
        found |= norm(f"{ours}.mlp_norm", f"{theirs}.norm2", mlp_shift, mlp_scale)
        found |= {
            f"{ours}.qkv.weight": take(f"{theirs}.attn_qkv.weight"),
            f"{ours}.out.weight": gate[:, None] * take(f"{theirs}.attn_out.weight"),
            f"{ours}.mlp.up.weight": take(f"{theirs}.mlp.0.weight"),
            f"{ours}.mlp.up.bias": take(f"{theirs}.mlp.0.bias"),
            f"{ours}.mlp.down.weight": mlp_gate[:, None] * take(f"{theirs}.mlp.2.weight"),
            f"{ours}.mlp.down.bias": mlp_gate * take(f"{theirs}.mlp.2.bias"),
        }
    found |= norm("norm", "output_layer.norm_final", *linear("output_layer.adaLN_modulation", condition).chunk(2))
    found["head.weight"] = take("output_layer.linear.weight")
    found["head.bias"] = take("output_layer.linear.bias").index_fill(0, torch.tensor(mask_id), RULED_OUT)
    return rest | {name: Folded(value) for name, value in found.items()}
