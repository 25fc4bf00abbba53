"""A linear layer for inference, on the CPU's best matrix routine."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acfg.models.network import operators
from acfg.util.batching import bucket

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# MKL's packed product is the fastest on Intel's processors, and far slower than oneDNN's on AMD's.
IS_INTEL = operators.cpu_capabilities and "Intel" in operators.cpu_capabilities().get("cpu_name", "")
PACKER = "mkl" if IS_INTEL else "onednn"
PACKED_FOR_ROWS = {"mkl": 384, "onednn": 64}  # a hint for the layout; any number of rows works with it
WIDENED_AT_ONCE = 2**21  # elements, so that a block is still in the processor's cache when it is multiplied
HAS_FAST_BFLOAT16 = bool(operators.is_bfloat16_native and operators.is_bfloat16_native())


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        # MKL's operator wants the unpacked weight too, but reads only its shape.
        self.outline = torch.tensor(torch.nan, dtype=torch.float32, device="cpu").expand(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""
        if self.weight.is_mkldnn:
            return self._by_mkl(x) if PACKER == "mkl" else self._by_onednn(x)
        if is_emulated(x):
            return float32_product(x, self.weight, self.bias).bfloat16()
        return F.linear(x, self.weight, self.bias)

    def in_float32(self, x: Tensor) -> Tensor:
        """With a result that is not rounded to x's type. bfloat16 logits above 16 are 1/8 apart, so the best tie."""
        return self(x) if x.dtype == torch.float32 else float32_product(x, self.weight, self.bias)

    def _by_mkl(self, x: Tensor) -> Tensor:
        return operators.packed_linear["mkl"](x, self.weight, self.outline, self.bias, len(x))

    def _by_onednn(self, x: Tensor) -> Tensor:
        return operators.packed_linear["onednn"](padded_for_onednn(x), self.weight, self.bias, "none", [], "")[: len(x)]


def padded_for_onednn(x: Tensor) -> Tensor:
    """oneDNN builds and keeps a kernel for each number of rows, so a few are added to reach a round one."""
    spare = bucket(len(x), smallest=4, per_doubling=16) - len(x)
    return F.pad(x, (0, 0, 0, spare)) if spare else x


def float32_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of half-precision x [rows, inputs] and weight [outputs, inputs]."""
    if x.is_cuda and (x.dtype != torch.bfloat16 or has_bfloat16(x.device)):
        y = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:  # widening a block at a time is also many times quicker than emulated bfloat16
        x, blocks = x.float(), weight.split(max(1, WIDENED_AT_ONCE // weight.shape[1]))
        wide = x.new_empty(blocks[0].shape)  # one for all: new ones would fragment the heap by the weight's size
        y = torch.cat([F.linear(x, wide[: len(block)].copy_(block)) for block in blocks], dim=-1)
    return y if bias is None else y.add_(bias)


def has_bfloat16(gpu: torch.device) -> bool:
    """Before Ampere it is emulated, and `mm` takes no `out_dtype` with it."""
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def is_emulated(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_cpu and not HAS_FAST_BFLOAT16


def packed(weight: Tensor) -> Tensor:
    """The weight in the packer's blocked layout, to keep instead of it; or the weight itself, where that is no gain.

    A plain product repacks the weight at every call, which on the few rows of a cached step is much of its time.
    """
    if not (weight.is_cpu and IS_X86) or weight.dtype != torch.float32 or not torch.backends.mkldnn.enabled:
        return weight
    if not (operators.pack_weight[PACKER] and operators.packed_linear[PACKER]):
        return weight
    try:
        return operators.pack_weight[PACKER](weight, PACKED_FOR_ROWS[PACKER])
    except RuntimeError:  # some builds declare the operator and have no kernel for it
        return weight
