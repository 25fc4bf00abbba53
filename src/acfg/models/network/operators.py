"""The private torch operators that acfg uses. A missing one is None, and acfg then falls back to public operators."""

from operator import attrgetter
from typing import Any

import torch


def _find(name: str) -> Any:
    try:
        return attrgetter(name)(torch)
    except (AttributeError, RuntimeError):
        return None


cpu_capabilities = _find("cpu.get_capabilities")
is_bfloat16_native = _find("ops.mkldnn._is_mkldnn_bf16_supported")
# For each library: the operator that packs a weight, and the one that multiplies by a packed weight.
pack_weight = {"mkl": _find("ops.mkl._mkl_reorder_linear_weight"), "onednn": _find("ops.mkldnn._reorder_linear_weight")}
packed_linear = {"mkl": _find("ops.mkl._mkl_linear"), "onednn": _find("ops.mkldnn._linear_pointwise")}
pack_int8, int8_linear = _find("ops.onednn.qlinear_prepack"), _find("ops.onednn.qlinear_pointwise")
int8_product = _find("_int_mm")
# The operator behind torch.nn.attention.varlen, whose wrapper lacks `seqused_k` in torch 2.11.
flash_attention = _find("ops.aten._flash_attention_forward")
