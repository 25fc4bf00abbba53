"""Converts MDLM's weights for our network.

MDLM is a diffusion transformer: the noise level shifts, scales and gates each layer. The published model always gets
the noise level 0, so these values are constants, and we fold them into the weights.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from acfg.models.checkpoint.files import Stored

MASK_LOGIT = -1e4  # as in the authors' code, the mask token is never predicted. This value fits in float16


def fold(stored: Mapping[str, Stored], layers: int, mask_id: int) -> dict[str, Stored]:
    """Return the converted tensors under our names. Unknown tensors are kept, so that the caller can report them."""
    rest = dict(stored)

    def take(name: str) -> Tensor:
        if (name := f"backbone.{name}") not in rest:
            raise ValueError(f"MDLM's weights lack {name}: they include {', '.join(sorted(stored)[:3])}")
        return rest.pop(name).read().float()

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, take(f"{name}.weight"), take(f"{name}.bias"))

    def norm(ours: str, theirs: str, shift: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {f"{ours}.weight": take(f"{theirs}.weight") * (1 + scale), f"{ours}.bias": shift}

    noise_embedding = torch.cat([torch.ones(128), torch.zeros(128)])  # the cosines and sines of 0
    condition = F.silu(linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", noise_embedding))))
    converted = {"embedding.weight": take("vocab_embed.embedding")}
    for i in range(layers):
        ours, theirs = f"layers.{i}", f"blocks.{i}"
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = linear(f"{theirs}.adaLN_modulation", condition).chunk(6)
        converted |= norm(f"{ours}.attention_norm", f"{theirs}.norm1", shift, scale)
        converted |= norm(f"{ours}.mlp_norm", f"{theirs}.norm2", mlp_shift, mlp_scale)
        converted |= {
            f"{ours}.qkv.weight": take(f"{theirs}.attn_qkv.weight"),
            f"{ours}.out.weight": gate[:, None] * take(f"{theirs}.attn_out.weight"),
            f"{ours}.mlp.up.weight": take(f"{theirs}.mlp.0.weight"),
            f"{ours}.mlp.up.bias": take(f"{theirs}.mlp.0.bias"),
            f"{ours}.mlp.down.weight": mlp_gate[:, None] * take(f"{theirs}.mlp.2.weight"),
            f"{ours}.mlp.down.bias": mlp_gate * take(f"{theirs}.mlp.2.bias"),
        }
    converted |= norm("norm", "output_layer.norm_final", *linear("output_layer.adaLN_modulation", condition).chunk(2))
    converted["head.weight"] = take("output_layer.linear.weight")
    converted["head.bias"] = take("output_layer.linear.bias").index_fill(0, torch.tensor(mask_id), MASK_LOGIT)
    return rest | {name: Stored(list(value.shape), value.detach) for name, value in converted.items()}
