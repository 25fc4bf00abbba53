"""Chooses the device, and a dtype in which the weights fit, before any weights are downloaded."""

import os
import re
from glob import glob
from typing import Any, cast

import torch
from torch import nn

from acfg.errors import check_choice, log
from acfg.models import memory
from acfg.models.network.linear import Linear, has_bfloat16
from acfg.models.network.quantized import BYTES_PER_WEIGHT
from acfg.models.network.transformer import GroupedLinear, Network
from acfg.settings import DTYPES
from acfg.util.ranks import local_rank

GPU_FILES = "/dev/nvidia[0-9]*"
MAX_FLOAT32_MEMORY_SHARE = 0.85  # float32 is the default only if the weights take at most this share of free memory


def choose_device(device: str | torch.device) -> torch.device:
    if str(device).startswith(("auto", "cuda")) and not torch.cuda.is_available():
        _check_no_unusable_gpu()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}: choose from auto, cpu, mps, cuda, cuda:N") from None
    if chosen.type == "cuda" and chosen.index is None and (local := local_rank()) is not None:
        chosen = torch.device("cuda", local)
    available = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (chosen.index or 0) >= available.get(chosen.type, 0):
        raise ValueError(f"device {str(chosen)!r} is not available on this machine")
    if chosen.type == "cuda" and not torch.version.hip:
        _check_kernels(torch.cuda.get_device_capability(chosen), torch.cuda.get_arch_list())
    return chosen


def _check_no_unusable_gpu() -> None:
    """Raise if the machine has an NVIDIA GPU, which torch cannot use. A silent run on the CPU could take weeks."""
    if torch.version.cuda:
        has_gpu = torch.cuda.device_count() > 0  # this asks the driver, and works with one that is too old
        cause = f"is built for CUDA {torch.version.cuda}, and cannot start on this driver"
    else:
        has_gpu = bool(glob(GPU_FILES)) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        cause = "is built without CUDA"
    if has_gpu:
        raise ValueError(
            f"this machine has a GPU, but torch {torch.__version__} {cause}. Install torch's build for a CUDA version "
            "no newer than the one that `nvidia-smi` shows (CUDA 12.6 for any 12.x), or pass --device cpu"
        )


def _check_kernels(capability: tuple[int, int], built_for: list[str]) -> None:
    """Check that this build of torch has kernels for the GPU.

    Machine code (sm_80) runs on later GPUs of the same generation. PTX (compute_80) runs on all later GPUs.
    """
    targets = [match.groups() for name in built_for if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    for kind, major, minor in targets:
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return
    if targets:
        raise ValueError(
            f"this build of torch has no kernels for this GPU (sm_{capability[0]}{capability[1]}), only for "
            f"{', '.join(built_for)}: install a build that has them (CUDA 12.6 for a V100), or use --device cpu"
        )


def choose_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16(device):
        log.warning("this GPU only emulates bfloat16, which is slow: use --dtype float16")
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if has_bfloat16(device) else torch.float16
    return torch.float32


def weight_bytes(network: nn.Module, dtype: torch.dtype, quantize: str | None) -> int:
    total = sum(parameter.numel() for parameter in network.parameters())
    if not isinstance(network, Network):  # a module of transformers, which acfg does not quantize
        return total * dtype.itemsize
    matrices = sum(module.weight.numel() for module in network.modules() if isinstance(module, Linear | GroupedLinear))
    if network.arch.tied:
        total -= network.embedding.numel()
    if network.arch.tied or quantize != "int8":  # only int8 quantizes the LM head
        matrices -= network.embedding.numel()
    return round(total * dtype.itemsize - (matrices * (dtype.itemsize - BYTES_PER_WEIGHT[quantize]) if quantize else 0))


def working_bytes(network: nn.Module, dtype: torch.dtype, quantize: str | None) -> int:
    """An estimate of the memory that one guided answer of 256 tokens needs, after a prompt of 768, without a cache."""
    logits = 4 * 256 * 4  # bytes for each token of the vocabulary: sampling holds four float32 copies
    if not isinstance(network, Network):
        return logits * cast(Any, network).embed_tokens.num_embeddings
    arch = network.arch
    inner = max(arch.inner * max(arch.experts_per_token, 1), arch.dense_inner)
    activations = 1024 * (3 * inner + 6 * arch.width) * (4 if quantize == "w8a8" else dtype.itemsize)
    dequantized = 2 * inner * arch.width * dtype.itemsize if quantize in ("int8", "nf4") else 0
    return max(activations + dequantized, logits * arch.vocabulary)


def choose_dtype_that_fits(
    name: str, network: nn.Module, device: torch.device, dtype: torch.dtype, is_auto: bool, quantize: str | None
) -> torch.dtype:
    """Return `dtype`, or bfloat16 if float32 was only the default and does not fit. Raise if that does not fit."""
    free = memory.free_bytes(device)
    if free is None:
        return dtype
    if device.type == "cpu":
        free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks on this machine all load at once
    if is_auto and dtype == torch.float32:
        if quantize == "nf4":  # in float32, an 8B model's embedding and LM head would outweigh all its layers
            dtype = torch.bfloat16
        elif weight_bytes(network, dtype, quantize) > MAX_FLOAT32_MEMORY_SHARE * free:
            dtype = torch.bfloat16
            log.warning("float32 would not fit in the %s of free memory: using bfloat16", _format_gb(free))
    weights, working = weight_bytes(network, dtype, quantize), working_bytes(network, dtype, quantize)
    if weights + working <= free:
        return dtype

    half = choose_dtype("auto", device) if device.type == "cuda" else torch.bfloat16  # a T4 or V100 has no bfloat16
    advice = []
    for other in (None, "int8", "nf4") if isinstance(network, Network) else [None]:
        if (size := weight_bytes(network, half, other)) < weights:
            flags = f"--dtype {str(half).removeprefix('torch.')}" + (f" --quantize {other}" if other else "")
            advice.append(f"{flags} takes {_format_gb(size)}")
    raise ValueError(
        f"{name} does not fit: its weights take {_format_gb(weights)} in "
        f"{quantize or str(dtype).removeprefix('torch.')}, "
        f"a step needs about {_format_gb(working)} more, and {device} has {_format_gb(free)} free. "
        f"{'; '.join(['Free some memory, or choose another --device', *advice])}"
    )


def _format_gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
