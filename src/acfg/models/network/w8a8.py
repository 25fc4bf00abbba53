"""A linear layer with int8 weights and activations: one scale for each output, and one for each token.

A few of a trained model's channels are far larger than the rest, and would leave the rest few of the 255 levels. So
the inputs and the weights are both turned by a Hadamard matrix, which spreads each channel over a group and leaves
their product unchanged (as in QuaRot, arXiv 2404.00456). This needs no calibration data.
"""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.memory import trim_heap
from acfg.models.network import operators
from acfg.models.network.linear import IS_X86, padded_for_onednn

# How many channels are mixed. More spread an outlier further, but cost too much beside a narrow layer's product.
NARROW_GROUP, WIDE_GROUP, WIDE = 16, 128, 2048
ZERO = 128  # oneDNN's fast product takes unsigned activations
SPARE_ROWS = 16  # cuBLAS multiplies int8 only for more rows than this


def uses_onednn(device: torch.device) -> bool:
    """Otherwise the product is torchao's."""
    return device.type == "cpu" and IS_X86 and bool(operators.pack_int8 and operators.int8_linear)


class W8A8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        self.is_packed = uses_onednn(weight.device)
        group = WIDE_GROUP if min(weight.shape) >= WIDE else NARROW_GROUP
        self.rotation = _hadamard(gcd(weight.shape[1], group)).to(weight.device)
        weight = self._rotated(weight)
        scales = _scales(weight)
        if self.is_packed:
            # Without VNNI instructions, two neighbours' products are summed in 16 bits, so their sum must fit too.
            scales = torch.maximum(scales, _scales(weight[:, :-1:2] + weight[:, 1::2]))
        self.values, self.scales = weight.div_(scales).round_().to(torch.int8), scales.flatten()
        if self.is_packed:
            self.values = operators.pack_int8(self.values, None)
            self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        else:
            from torchao.kernel import safe_int_mm

            self.product = safe_int_mm
        trim_heap()

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""
        y = self._by_onednn(x) if self.is_packed else self._by_torchao(x)
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)

    def _rotated(self, x: Tensor) -> Tensor:
        return (x.float().reshape(-1, len(self.rotation)) @ self.rotation).view(x.shape)

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = _scales(x := self._rotated(x))
        return x.div_(scales).round_().to(torch.int8), scales

    def _by_onednn(self, x: Tensor) -> Tensor:
        values, scales = self._quantized(padded_for_onednn(x))
        activations = values.view(torch.uint8).add_(ZERO), 1.0, ZERO  # the sum wraps around
        weights, outputs = (self.values, self.scales, self.zeros, None), (1.0, 0, torch.float32)
        return operators.int8_linear(*activations, *weights, *outputs, "none", [], "").mul_(scales)[: len(x)]

    def _by_torchao(self, x: Tensor) -> Tensor:
        values, scales = self._quantized(F.pad(x, (0, 0, 0, SPARE_ROWS)))
        return (self.product(values, self.values.T) * scales)[: len(x)] * self.scales


def _scales(x: Tensor) -> Tensor:
    """[rows, 1], by which each row's largest value is 127."""
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return largest.div_(127).clamp_(min=torch.finfo(x.dtype).tiny)


def _hadamard(size: int) -> Tensor:
    """Orthogonal, with all its entries equally large."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / size**0.5
