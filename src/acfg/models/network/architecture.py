"""The sizes and options that define a family's network."""

from dataclasses import dataclass
from typing import NamedTuple


class Reach(NamedTuple):
    """One layer's position settings: its RoPE base and attention window."""

    theta: float  # the RoPE base
    radius: int | None = None  # how many positions to each side a token attends to; None means all


class ExpertGroups(NamedTuple):
    """Settings of a router that first picks the best groups of experts, and then experts within those groups."""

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
    inner: int  # the width of the feed-forward layer, or of one expert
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
    gpt: bool = False  # MDLM: LayerNorm with a bias, and a feed-forward layer with biases and no gate
    rotated: int | None = None  # how many of a head's dimensions RoPE rotates; None means all
    expert_groups: ExpertGroups | None = None
    shared_inner: int = 0  # the width of the shared expert, which every token uses
    dense_layers: int = 0  # in a mixture of experts, the number of initial layers without experts
    dense_inner: int = 0  # the feed-forward width of those layers
