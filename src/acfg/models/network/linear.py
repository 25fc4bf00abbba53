"""A linear layer for inference, which uses the fastest matrix product on each CPU."""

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
UPCAST_CHUNK_ELEMENTS = 2**21  # small enough that a chunk is still in the CPU's cache when it is multiplied
HAS_FAST_BFLOAT16 = bool(operators.is_bfloat16_native and operators.is_bfloat16_native())


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        # MKL's operator wants the unpacked weight too, but reads only its shape.
        self.shape_only_weight = torch.tensor(torch.nan, dtype=torch.float32, device="cpu").expand(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""
        if self.weight.is_mkldnn:
            if PACKER == "mkl":
                return operators.packed_linear["mkl"](x, self.weight, self.shape_only_weight, self.bias, len(x))
            return onednn_product(x, self.weight, self.bias)
        if is_emulated_bfloat16(x):
            return float32_product(x, self.weight, self.bias).bfloat16()
        return F.linear(x, self.weight, self.bias)

    def in_float32(self, x: Tensor) -> Tensor:
        """Like `forward`, with a float32 result. bfloat16 logits above 16 are 1/8 apart, so top tokens would tie."""
        return self(x) if x.dtype == torch.float32 else float32_product(x, self.weight, self.bias)


def prefers_onednn(x: Tensor) -> bool:
    """Whether oneDNN's product is faster than torch's usual one, which is MKL's."""
    is_available = IS_X86 and bool(torch.backends.mkldnn.enabled) and operators.packed_linear["onednn"] is not None
    return is_available and PACKER == "onednn" and x.is_cpu and x.dtype == torch.float32


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    padded = pad_for_onednn(x)
    y = operators.packed_linear["onednn"](padded, weight, bias, "none", [], "")
    return y if padded is x else y[: len(x)]


def pad_for_onednn(x: Tensor) -> Tensor:
    """Round the number of rows up, because oneDNN builds and keeps a kernel for each row count."""
    padding = bucket(len(x), smallest=4, per_doubling=16) - len(x)
    return F.pad(x, (0, 0, 0, padding)) if padding else x


def float32_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The float32 product of half-precision x [rows, inputs] and weight [outputs, inputs]."""
    if x.is_cuda and (x.dtype != torch.bfloat16 or has_bfloat16(x.device)):
        y = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:  # converting to float32 in chunks is also many times faster than emulated bfloat16
        x, blocks = x.float(), weight.split(max(1, UPCAST_CHUNK_ELEMENTS // weight.shape[1]))
        buffer = x.new_empty(blocks[0].shape)  # reused, because a new buffer for each chunk would fragment the heap
        y = torch.cat([F.linear(x, buffer[: len(block)].copy_(block)) for block in blocks], dim=-1)
    return y if bias is None else y.add_(bias)


def has_bfloat16(gpu: torch.device) -> bool:
    """Whether the GPU has native bfloat16. Before Ampere it is emulated, and `mm` accepts no `out_dtype` with it."""
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def is_emulated_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_cpu and not HAS_FAST_BFLOAT16


def packed(weight: Tensor) -> Tensor:
    """Convert the weight to MKL's or oneDNN's packed layout. Return it unchanged if packing is not available.

    An ordinary product repacks the weight on every call, which takes much of the time of a cached step.
    """
    if not (weight.is_cpu and IS_X86) or weight.dtype != torch.float32 or not torch.backends.mkldnn.enabled:
        return weight
    if not (operators.pack_weight[PACKER] and operators.packed_linear[PACKER]):
        return weight
    try:
        return operators.pack_weight[PACKER](weight, PACKED_FOR_ROWS[PACKER])
    except RuntimeError:  # some builds declare the operator and have no kernel for it
        return weight
