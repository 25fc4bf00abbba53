"""The numbers and switches that tell our families' networks apart."""

from dataclasses import dataclass
from typing import NamedTuple


class Reach(NamedTuple):
    """How one layer sees positions."""

    theta: float  # of the rotary embedding
    radius: int | None = None  # how far attention reaches to each side; None is everywhere


class ExpertGroups(NamedTuple):
    """A router that chooses among the experts of its best groups."""

    total: int
    kept: int
    scale: float  # the sum of the chosen experts' weights


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # the width of the feed-forward step, or of one expert
    layers: tuple[Reach, ...]
    eps: float
    context: int
    tied: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    head_bias: bool = False
    rotate_in_float32: bool = False
    experts: int = 0
    experts_per_token: int = 0
    shift: bool = False  # row i - 1 predicts position i
    encoder: bool = False  # ModernBERT: LayerNorm, GELU, normed embeddings, a dense layer before the head
    gpt: bool = False  # MDLM: LayerNorm with a bias, and a feed-forward step with biases and no gate
    rotated: int | None = None  # how many of a head's components the rotary embedding turns; None is all
    expert_groups: ExpertGroups | None = None
    shared_inner: int = 0  # the width of an expert that every token takes
    dense_layers: int = 0  # of a mixture, so many first layers have no experts
    dense_inner: int = 0  # and this width
