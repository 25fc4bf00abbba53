"""LLaDA-MoE's feed-forward step: each token takes a weighted sum of a few gated units."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network.architecture import Architecture
from acfg.models.network.linear import Linear


class Experts(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.per_token = arch.experts_per_token
        self.router = Linear(arch.width, arch.experts)
        self.experts_gate_up = nn.Parameter(torch.empty(arch.experts, 2 * arch.inner, arch.width))
        self.experts_down = nn.Parameter(torch.empty(arch.experts, arch.width, arch.inner))

    def forward(self, x: Tensor) -> Tensor:
        # The chosen weights are not renormalised.
        weights, experts = self.router(x).float().softmax(-1).topk(self.per_token)  # [T, k]
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(
            experts, torch.arange(len(self.experts_down), device=x.device), right=True, out_int32=True
        )
        gate, up = _grouped_linear(x[order // self.per_token], self.experts_gate_up, ends).chunk(2, dim=-1)
        outputs = _grouped_linear(F.silu(gate) * up, self.experts_down, ends)[order.argsort()]  # [T * k, d]
        return (outputs.unflatten(0, weights.shape) * weights[..., None].to(x.dtype)).sum(1)


def has_grouped_kernel(like: Tensor) -> bool:
    """Elsewhere torch's grouped product fetches the groups' ends and loops, so no CUDA graph can hold it."""
    return like.is_cuda and like.dtype == torch.bfloat16 and torch.cuda.get_device_capability(like.device)[0] in (9, 10)


def _grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Rows ends[e - 1]:ends[e] of x go through weights[e]."""
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if x.dtype == torch.bfloat16 and aligned and x.device.type != "mps":
        return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(rows, weight) for rows, weight in zip(groups, weights, strict=True)])
