"""A linear layer with int8 weights and activations: one scale for each output, and one for each token.

A trained model has a few outlier channels, which would leave only a few of the 255 levels for the other channels. So
inputs and weights are both rotated by a Hadamard matrix. This spreads each channel over a group of channels and leaves
the product unchanged (as in QuaRot, arXiv 2404.00456). It needs no calibration data.
"""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.memory import trim_heap
from acfg.models.network import operators
from acfg.models.network.linear import IS_X86, pad_for_onednn

# How many channels are rotated together. Larger groups spread outliers better, but are too slow for narrow layers.
NARROW_GROUP, WIDE_GROUP, WIDE_LAYER = 16, 128, 2048
ZERO_POINT = 128  # oneDNN's fast product takes unsigned activations
PADDING_ROWS = 16  # cuBLAS multiplies int8 only for more rows than this


def uses_onednn(device: torch.device) -> bool:
    """Whether oneDNN computes the int8 product on this device. Otherwise `torch._int_mm` does."""
    return device.type == "cpu" and IS_X86 and bool(operators.pack_int8 and operators.int8_linear)


class W8A8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        self.is_packed = uses_onednn(weight.device)
        group = WIDE_GROUP if min(weight.shape) >= WIDE_LAYER else NARROW_GROUP
        self.rotation = _hadamard(gcd(weight.shape[1], group)).to(weight.device)
        weight = self._rotate(weight)
        scales = _row_scales(weight)
        if self.is_packed:
            # Without VNNI instructions, pairs of adjacent products are summed in 16 bits, so each sum must fit too.
            scales = torch.maximum(scales, _row_scales(weight[:, :-1:2] + weight[:, 1::2]))
        self.values, self.scales = weight.div_(scales).round_().to(torch.int8), scales.flatten()
        if self.is_packed:
            self.values = operators.pack_int8(self.values, None)
            self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        elif weight.is_cuda and (weight.shape[0] % 8 or weight.shape[1] % 8):
            raise ValueError(f"on a GPU, w8a8 needs layer sizes that are multiples of 8, not {list(weight.shape)}")
        trim_heap()

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""
        y = self._onednn_product(x) if self.is_packed else self._torch_product(x)
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        return (x.float().reshape(-1, len(self.rotation)) @ self.rotation).view(x.shape)

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = _row_scales(x := self._rotate(x))
        return x.div_(scales).round_().to(torch.int8), scales

    def _onednn_product(self, x: Tensor) -> Tensor:
        values, scales = self._quantize(pad_for_onednn(x))
        activations = values.view(torch.uint8).add_(ZERO_POINT), 1.0, ZERO_POINT  # the sum wraps around
        weights, outputs = (self.values, self.scales, self.zero_points, None), (1.0, 0, torch.float32)
        return operators.int8_linear(*activations, *weights, *outputs, "none", [], "").mul_(scales)[: len(x)]

    def _torch_product(self, x: Tensor) -> Tensor:
        values, scales = self._quantize(F.pad(x, (0, 0, 0, PADDING_ROWS)))
        # The transposed view is the layout that cuBLAS wants, so no weight is copied.
        return (operators.int8_product(values, self.values.T) * scales)[: len(x)] * self.scales


def _row_scales(x: Tensor) -> Tensor:
    """The scales [rows, 1] that map each row's largest absolute value to 127."""
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return largest.div_(127).clamp_(min=torch.finfo(x.dtype).tiny)


def _hadamard(size: int) -> Tensor:
    """An orthogonal matrix whose entries all have the same magnitude."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / size**0.5
