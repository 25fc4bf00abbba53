"""The network: a pre-norm transformer that runs on the concatenated tokens of a ragged batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network.architecture import NO_SKIPS, Architecture, Skips
from acfg.models.network.attention import Kernel
from acfg.models.network.linear import Linear
from acfg.util.batching import join


@dataclass
class Batch:
    ids: Tensor  # [T]; for a branch, indices into its parent's hidden states
    positions: Tensor  # [T]
    read: Tensor  # [R] the rows to return
    kernels: dict[int, Kernel]  # for each layer with attention; the last kernel has queries only for `read`
    cache: list[Tensor] | None = None  # one [2, S, G, h] for each layer
    cache_rows: Tensor | None = None  # [T] where each token's key and value go
    copies: Tensor | None = None  # [2, C] cache rows to copy from, and to
    skips: Skips = NO_SKIPS
    start: int = 0  # the first layer to run
    branches: list["Batch"] = field(default_factory=list)  # passes that reuse this one's early layers, sorted by start


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        self.arch = arch
        self.attention_norm = nn.Identity() if arch.encoder and index == 0 else _build_norm(arch)
        self.qkv = Linear(arch.width, (arch.heads + 2 * arch.kv_heads) * arch.head_size, arch.qkv_bias)
        if arch.qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(arch.head_size, arch.eps), nn.RMSNorm(arch.head_size, arch.eps)
        self.out = Linear(arch.heads * arch.head_size, arch.width)
        self.mlp_norm = _build_norm(arch)
        self.mlp = _build_mlp(arch, index)

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x [T, d] to queries [T, H, h], and keys and values [T, G, h]."""
        heads, kv_heads = self.arch.heads, self.arch.kv_heads
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (-1, self.arch.head_size))
        qk, v = qkv.split([heads + kv_heads, kv_heads], dim=1)
        if self.arch.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, :heads]), self.k_norm(qk[:, heads:])], dim=1)
        q, k = _rotate(qk, cos, sin).split([heads, kv_heads], dim=1)
        return q, k, v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.feed_forward(self.out(attended).add_(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(x)).add_(x)


class Stages(NamedTuple):
    """The parts of a layer that `compiled_stages` can compile. Each takes the layer as an argument."""

    before_attention: Callable[[Layer, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    after_attention: Callable[[Layer, Tensor, Tensor], Tensor]
    feed_forward: Callable[[Layer, Tensor], Tensor]


EAGER = Stages(Layer.before_attention, Layer.after_attention, Layer.feed_forward)


class Network(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = nn.Parameter(torch.empty(arch.vocabulary, arch.width))
        self.embedding_norm = _build_norm(arch) if arch.encoder else nn.Identity()
        self.layers = nn.ModuleList(Layer(arch, index) for index in range(len(arch.layers)))
        self.norm = _build_norm(arch)
        if arch.encoder:
            self.head_dense, self.head_norm = Linear(arch.width, arch.width), _build_norm(arch)
        self.head = Linear(arch.width, arch.vocabulary, arch.head_bias)

    def forward(self, batch: Batch, stages: Stages = EAGER) -> Tensor:
        """Return the LM head's input [R, d] for the batch, followed by that of each branch."""
        return self._run_layers(self.embedding_norm(F.embedding(batch.ids, self.embedding)), batch, stages)

    def _run_layers(self, x: Tensor, batch: Batch, stages: Stages) -> Tensor:
        rotations, branch_outputs, last = {}, [], max(batch.kernels, default=None)
        query_scales = None
        if yarn := self.arch.yarn:
            query_scales = (1 + yarn.query_beta * (batch.positions // yarn.trained_length).log1p())[:, None, None].to(x)
        if last is None:
            x = x[batch.read]
        for i, (layer, reach) in enumerate(zip(self.layers, self.arch.layers, strict=True)):
            assert isinstance(layer, Layer)
            for branch in batch.branches:
                if branch.start == i:
                    branch_outputs.append(self._run_layers(x[branch.ids], branch, stages))
            if i < batch.start or i in batch.skips.layers:
                continue
            if i not in batch.kernels:
                x = stages.feed_forward(layer, x)
                continue
            if reach.theta not in rotations:
                rotations[reach.theta] = self._rope_tables(batch.positions, reach.theta)
            q, k, v = stages.before_attention(layer, x, *rotations[reach.theta])
            if query_scales is not None:
                q = q * query_scales
            if batch.cache is not None:
                keys, values = batch.cache[i]
                keys[batch.cache_rows], values[batch.cache_rows] = k, v
                if batch.copies is not None:  # after the write, since their source may be in this batch
                    batch.cache[i][:, batch.copies[1]] = batch.cache[i][:, batch.copies[0]]
                k, v = keys, values
            if i == last:  # from here on, no other row affects the result
                x, q = x[batch.read], q[batch.read]
            x = stages.after_attention(layer, x, batch.kernels[i](q, k, v))
        x = self.norm(x)
        if self.arch.encoder:
            x = self.head_norm(F.gelu(self.head_dense(x)))
        return join([x, *branch_outputs])

    def _rope_tables(self, positions: Tensor, theta: float) -> tuple[Tensor, Tensor]:
        size = self.arch.rotated or self.arch.head_size
        frequencies = 1.0 / theta ** (torch.arange(0, size, 2, device=positions.device).float() / size)
        if yarn := self.arch.yarn:
            # The dimensions that turn this many times within the trained length bound a linear ramp.
            fast, slow = (
                size * math.log(yarn.trained_length / (2 * math.pi * turns)) / (2 * math.log(theta))
                for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            ramp = ((torch.arange(size // 2, device=positions.device) - low) / max(high - low, 1e-3)).clamp_(0, 1)
            frequencies = frequencies * (1 - ramp + ramp / yarn.factor)
        angles = positions[:, None, None] * frequencies  # [T, 1, h / 2]
        dtype = torch.float32 if self.arch.rotate_in_float32 else self.embedding.dtype
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _build_mlp(arch: Architecture, index: int) -> nn.Module:
    if arch.gpt:
        return PlainMLP(arch)
    if index < arch.dense_layers:
        return GatedMLP(arch, arch.dense_inner)
    return Experts(arch) if arch.experts else GatedMLP(arch, arch.inner)


def _build_norm(arch: Architecture) -> nn.Module:
    if arch.encoder or arch.gpt:
        return nn.LayerNorm(arch.width, arch.eps, bias=arch.gpt)
    return nn.RMSNorm(arch.width, arch.eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to x [T, heads, h]: rotate each pair of dimensions (i, i + r / 2) among the first r."""
    if (rotated := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotate(x[..., :rotated], cos, sin), x[..., rotated:]], dim=-1)
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


# torch recompiles for sizes of 1, for each dtype and for inference mode, and its limit covers all models together.
GRAPH_LIMIT = 64


def compiled_stages(arch: Architecture, backend: Any = "inductor") -> Stages:
    """All layers and sizes share a few graphs. Attention stays outside: writing to the KV cache would copy it all."""

    def compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
        optimized = torch.compile(stage, fullgraph=True, dynamic=True, backend=backend)
        return torch._dynamo.config.patch(recompile_limit=GRAPH_LIMIT)(optimized)

    if arch.experts:  # the experts' grouped product can be compiled only for sm90 and sm100
        return EAGER._replace(before_attention=compiled(EAGER.before_attention))
    return Stages(compiled(EAGER.before_attention), compiled(EAGER.after_attention), compiled(EAGER.feed_forward))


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
