"""Quantized weights: int8 with a scale for each output row, and NF4. Activations are not quantized."""

from importlib.util import find_spec
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.errors import check_choice, missing_extra
from acfg.models.memory import trim_heap
from acfg.models.network.feed_forward import active_experts, grouped_product
from acfg.models.network.linear import float32_product, is_emulated_bfloat16
from acfg.models.network.w8a8 import uses_onednn
from acfg.settings import QUANTIZATIONS
from acfg.util.batching import join, upload

# A whole weight is converted to floats for each product, so weights are split into blocks of at most this many
# elements. On a CPU, a block then fits in the cache. On a GPU, only the LM head is large enough to be split.
BLOCK = {"cpu": 2**22, "other": 150_000_000}
NF4_GROUP = 64  # weights that share a float32 scale
BYTES_PER_WEIGHT = {"int8": 1, "w8a8": 1, "nf4": 0.5 + 4 / NF4_GROUP}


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
