"""The plain feed-forward step."""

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
