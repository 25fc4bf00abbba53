"""Quantized linear layers: NF4, int8 weights with a scale for each output row, and int8 activations too (w8a8)."""

from importlib.util import find_spec
from itertools import accumulate
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.errors import check_choice, missing_extra
from acfg.models.memory import trim_heap
from acfg.models.network import operators
from acfg.models.network.linear import IS_X86, float32_product, is_emulated_bfloat16, pad_for_onednn
from acfg.models.network.transformer import active_experts, grouped_product
from acfg.settings import QUANTIZATIONS
from acfg.util.batching import join, upload

# A whole weight is converted to floats for each product, so weights are split into blocks of at most this many
# elements. On a CPU, a block then fits in the cache. On a GPU, only the LM head is large enough to be split.
BLOCK = {"cpu": 2**22, "other": 150_000_000}
NF4_GROUP = 64  # weights that share a float32 scale
BYTES_PER_WEIGHT = {"int8": 1, "w8a8": 1, "nf4": 0.5 + 4 / NF4_GROUP}
# How many channels are rotated together. Larger groups spread outliers better, but are too slow for narrow layers.
NARROW_GROUP, WIDE_GROUP, WIDE_LAYER = 16, 128, 2048
ZERO_POINT = 128  # oneDNN's fast product takes unsigned activations
PADDING_ROWS = 16  # cuBLAS multiplies int8 only for more rows than this


def check_quantize(quantize: str, device: torch.device, compile: bool) -> None:
    check_choice("quantize", quantize, QUANTIZATIONS)
    if compile and (quantize == "nf4" or (quantize == "w8a8" and uses_onednn(device))):
        raise ValueError(
            f"on {device.type}, {quantize} keeps its weights in a layout that cannot be compiled: leave out compile"
        )
    if quantize == "w8a8" and device.type == "mps":
        raise ValueError("w8a8 has no kernel on mps: use int8 or nf4")
    library = {"int8": "torchao", "nf4": "bitsandbytes"}.get(quantize)
    if library and find_spec(library) is None:
        raise missing_extra(f"quantize {quantize}", library, "quantize")


def _blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, BLOCK.get(weight.device.type, BLOCK["other"]) // weight.shape[1]))


class NF4Linear(nn.Module):
    """A linear layer with 4-bit weights (Dettmers et al., arXiv 2305.14314), implemented by bitsandbytes."""

    def __init__(self, weight: Tensor) -> None:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        super().__init__()
        self.bias, self.dequantize = None, dequantize_4bit
        # A product has 32 rows or more, for which bitsandbytes' own layer also dequantizes the weight.
        dtype = torch.float32 if weight.is_cpu else weight.dtype  # a CPU may only emulate half precision
        self.blocks = [quantize_4bit(rows.to(dtype), blocksize=NF4_GROUP, quant_type="nf4") for rows in _blocks(weight)]
        trim_heap()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float() if x.is_cpu else x
        parts = [F.linear(rows, self.dequantize(*block)) for block in self.blocks]
        y = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).to(x.dtype)
        return y if self.bias is None else y.add_(self.bias)


class NF4GroupedLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.experts = nn.ModuleList(map(NF4Linear, weight))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        experts, counts = active_experts(ends)
        return join([self.experts[expert](rows) for expert, rows in zip(experts, x.split(counts), strict=True)])


class Int8Linear(nn.Module):
    """A linear layer with int8 weights, implemented by torchao."""

    def __init__(self, weight: Tensor) -> None:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        super().__init__()
        self.blocks, self.bias = nn.ModuleList(), None
        self.sizes: list[int] = []
        for rows in _blocks(weight):
            block = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
            block.weight = nn.Parameter(rows, requires_grad=False)
            # By default, torchao would turn on TF32 for the whole process.
            quantize_(block, Int8WeightOnlyConfig(set_inductor_config=False))
            self.blocks.append(block)
            self.sizes.append(len(rows))
        trim_heap()  # otherwise the temporary float32 copies would take more memory than the model

    def forward(self, x: Tensor) -> Tensor:
        # torchao applies the scales after the product, and the unscaled sums would overflow float16.
        upcast = x.float() if x.dtype == torch.float16 or is_emulated_bfloat16(x) else x
        if len(self.blocks) == 1:
            y = self.blocks[0](upcast).to(x.dtype)
        else:  # write into one output: keeping the parts for torch.cat would fragment the heap
            y = x.new_empty(len(x), sum(self.sizes))
            for block, part in zip(self.blocks, y.split(self.sizes, dim=1), strict=True):
                part.copy_(block(upcast))
        return y if self.bias is None else y.add_(self.bias)

    def in_float32(self, x: Tensor) -> Tensor:
        """See `Linear.in_float32`."""
        if x.dtype == torch.float32 or not x.is_cuda:
            return self(x.float())
        y = torch.cat([float32_product(x, block.get_parameter("weight").dequantize()) for block in self.blocks], dim=1)
        return y if self.bias is None else y.add_(self.bias)


class Int8GroupedLinear(nn.Module):
    """Experts with int8 weights, which torchao lacks. The active experts are dequantized a few at a time."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.experts_per_chunk = max(1, BLOCK.get(weight.device.type, BLOCK["other"]) // weight[0].numel())
        self.scales = weight.new_empty(*weight.shape[:2], 1)
        self.values = torch.empty_like(weight, dtype=torch.int8)
        chunks = (x.split(self.experts_per_chunk) for x in (weight, self.scales, self.values))
        for rows, scales, values in zip(*chunks, strict=True):
            scales.copy_(rows.abs().amax(-1, keepdim=True).div_(127))
            values.copy_((rows.float() / scales).nan_to_num_(0).round_().clamp_(-127, 127))
        trim_heap()

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        experts, counts = active_experts(ends)
        outputs, done = [], 0
        for start in range(0, len(experts), self.experts_per_chunk):
            chosen = upload(torch.tensor(experts[start : start + self.experts_per_chunk]), x.device)
            chunk_ends = list(accumulate(counts[start : start + self.experts_per_chunk]))
            weights, rows = self.values[chosen] * self.scales[chosen], x[done : done + chunk_ends[-1]]
            offsets = upload(torch.tensor(chunk_ends, dtype=torch.int32), x.device)
            outputs.append(grouped_product(rows, weights, offsets))
            done += len(rows)
        return join(outputs)


def uses_onednn(device: torch.device) -> bool:
    """Whether oneDNN computes the int8 product on this device. Otherwise `torch._int_mm` does."""
    return device.type == "cpu" and IS_X86 and bool(operators.pack_int8 and operators.int8_linear)


class W8A8Linear(nn.Module):
    """A linear layer with int8 weights and activations: one scale for each output, and one for each token.

    A trained model has a few outlier channels, which would leave few of the 255 levels for the others. So inputs and
    weights are both rotated by a Hadamard matrix (as in QuaRot, arXiv 2404.00456). This spreads each channel over a
    group of channels, leaves the product unchanged, and needs no calibration data.
    """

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
