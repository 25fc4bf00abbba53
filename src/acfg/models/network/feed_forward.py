"""The feed-forward steps that have no experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network.architecture import Architecture
from acfg.models.network.linear import Linear


class GatedUnit(nn.Module):
    def __init__(self, arch: Architecture, inner: int) -> None:
        super().__init__()
        self.activation = F.gelu if arch.encoder else F.silu
        self.gate_up = Linear(arch.width, 2 * inner)
        self.down = Linear(inner, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(self.activation(gate).mul_(up))


class PlainUnit(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.up, self.down = Linear(arch.width, arch.inner, bias=True), Linear(arch.inner, arch.width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))
