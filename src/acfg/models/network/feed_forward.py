"""The feed-forward layers: gated, plain, and a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network.architecture import Architecture
from acfg.models.network.linear import Linear


class GatedMLP(nn.Module):
    def __init__(self, arch: Architecture, inner: int) -> None:
        super().__init__()
        self.activation = F.gelu if arch.encoder else F.silu
        self.gate_up = Linear(arch.width, 2 * inner)
        self.down = Linear(inner, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(self.activation(gate).mul_(up))


class PlainMLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.up, self.down = Linear(arch.width, arch.inner, bias=True), Linear(arch.inner, arch.width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class GroupedLinear(nn.Module):
    """One matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(x, self.weight, ends)


class Experts(nn.Module):
    """A mixture of experts: each token gets a weighted sum of the outputs of a few gated MLPs."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.count, self.per_token, self.groups = arch.experts, arch.experts_per_token, arch.expert_groups
        self.router = Linear(arch.width, arch.experts)
        self.experts_gate_up = GroupedLinear(arch.experts, arch.width, 2 * arch.inner)
        self.experts_down = GroupedLinear(arch.experts, arch.inner, arch.width)
        if self.groups:
            self.expert_bias = nn.Parameter(torch.empty(arch.experts))
        self.shared = GatedMLP(arch, arch.shared_inner) if arch.shared_inner else None

    def forward(self, x: Tensor) -> Tensor:
        weights, experts = self._route_by_groups(x) if self.groups else self._route_by_softmax(x)  # [T, k]
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        if x.is_cuda and not has_grouped_kernel(x):
            ends = ends.cpu()  # one host sync for both products
        gate, up = self.experts_gate_up(x[order // self.per_token], ends).chunk(2, dim=-1)
        outputs = self.experts_down(F.silu(gate) * up, ends)[order.argsort()]  # [T * k, d]
        mixed = (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)
        return mixed if self.shared is None else mixed.add_(self.shared(x))

    def _route_by_softmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """LLaDA-MoE's router. The weights of the chosen experts are not renormalised."""
        weights, experts = self.router(x).float().softmax(-1).topk(self.per_token)
        return weights.to(x.dtype), experts

    def _route_by_groups(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """LLaDA2's router, in float32. The bias affects which experts are chosen, but not their weights."""
        assert self.groups
        scores = self.router.in_float32(x).sigmoid()
        biased = (scores + self.expert_bias).unflatten(1, (self.groups.total, -1))  # [T, groups, group size]
        best_groups = biased.topk(2).values.sum(-1).topk(self.groups.kept).indices
        is_dropped = torch.ones_like(biased[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        experts = biased.masked_fill(is_dropped[..., None], -torch.inf).flatten(1).topk(self.per_token).indices
        weights = scores.gather(1, experts)
        if self.per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.groups.scale, experts


def has_grouped_kernel(like: Tensor) -> bool:
    """Whether torch has a fused grouped product here. Its fallback needs a host sync, which rules out CUDA graphs."""
    is_nvidia = like.is_cuda and not torch.version.hip  # AMD's cards report capabilities such as 9.4 too
    return is_nvidia and like.dtype == torch.bfloat16 and torch.cuda.get_device_capability(like.device)[0] in (9, 10)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows ends[e - 1]:ends[e] of x by weights[e], for each expert e."""
    # On a GPU without the kernel, torch's own loop would also launch a product for each expert that has no rows.
    use_own_loop = x.device.type == "mps" or (x.is_cuda and not has_grouped_kernel(x))
    if weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0 and not use_own_loop:
        return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
    experts, counts = active_experts(ends)
    return torch.cat([F.linear(rows, weights[e]) for e, rows in zip(experts, x.split(counts), strict=True)])


def active_experts(ends: Tensor) -> tuple[list[int], list[int]]:
    """Return the experts that have any rows, and their row counts. This causes a host sync."""
    ends = ends.cpu()
    counts = ends.diff(prepend=ends.new_zeros(1))
    return counts.nonzero()[:, 0].tolist(), counts[counts > 0].tolist()
