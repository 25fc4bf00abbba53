"""A mixture of experts: each token takes a weighted sum of a few gated units."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network.architecture import Architecture
from acfg.models.network.feed_forward import GatedUnit
from acfg.models.network.linear import Linear


class GroupedLinear(nn.Module):
    """One matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(x, self.weight, ends)


class Experts(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.count, self.per_token, self.groups = arch.experts, arch.experts_per_token, arch.expert_groups
        self.router = Linear(arch.width, arch.experts)
        self.experts_gate_up = GroupedLinear(arch.experts, arch.width, 2 * arch.inner)
        self.experts_down = GroupedLinear(arch.experts, arch.inner, arch.width)
        if self.groups:
            self.expert_bias = nn.Parameter(torch.empty(arch.experts))
        self.shared = GatedUnit(arch, arch.shared_inner) if arch.shared_inner else None

    def forward(self, x: Tensor) -> Tensor:
        weights, experts = self._route_by_groups(x) if self.groups else self._route_by_softmax(x)  # [T, k]
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        if x.is_cuda and not has_grouped_kernel(x):
            ends = ends.cpu()  # one wait for the device serves both products
        gate, up = self.experts_gate_up(x[order // self.per_token], ends).chunk(2, dim=-1)
        outputs = self.experts_down(F.silu(gate) * up, ends)[order.argsort()]  # [T * k, d]
        mixed = (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)
        return mixed if self.shared is None else mixed.add_(self.shared(x))

    def _route_by_softmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """LLaDA-MoE's. The chosen weights are not renormalised."""
        weights, experts = self.router(x).float().softmax(-1).topk(self.per_token)
        return weights.to(x.dtype), experts

    def _route_by_groups(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """LLaDA2's, in float32. The bias chooses experts, and does not weight them."""
        assert self.groups
        scores = self.router.in_float32(x).sigmoid()
        biased = (scores + self.expert_bias).unflatten(1, (self.groups.total, -1))  # [T, groups, experts in one]
        best_groups = biased.topk(2).values.sum(-1).topk(self.groups.kept).indices
        is_dropped = torch.ones_like(biased[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        experts = biased.masked_fill(is_dropped[..., None], -torch.inf).flatten(1).topk(self.per_token).indices
        weights = scores.gather(1, experts)
        if self.per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.groups.scale, experts


def has_grouped_kernel(like: Tensor) -> bool:
    """Elsewhere torch's grouped product fetches the groups' ends and loops, so no CUDA graph can hold it."""
    is_nvidia = like.is_cuda and not torch.version.hip  # AMD's cards report capabilities such as 9.4 too
    return is_nvidia and like.dtype == torch.bfloat16 and torch.cuda.get_device_capability(like.device)[0] in (9, 10)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Rows ends[e - 1]:ends[e] of x go through weights[e]."""
    # On a GPU without the kernel, torch's own loop would also launch a product for each expert that has no rows.
    is_looped_here = x.device.type == "mps" or (x.is_cuda and not has_grouped_kernel(x))
    if weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0 and not is_looped_here:
        return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
    experts, counts = chosen_experts(ends)
    return torch.cat([F.linear(rows, weights[e]) for e, rows in zip(experts, x.split(counts), strict=True)])


def chosen_experts(ends: Tensor) -> tuple[list[int], list[int]]:
    """Those that have rows, and how many each has. The host waits for the device."""
    ends = ends.cpu()
    counts = ends.diff(prepend=ends.new_zeros(1))
    return counts.nonzero()[:, 0].tolist(), counts[counts > 0].tolist()
