"""The sizes and options that define a family's network."""

from dataclasses import dataclass
from typing import NamedTuple


class LayerSpec(NamedTuple):
    """One layer's position settings: its RoPE base and attention window."""

    theta: float  # the RoPE base
    radius: int | None = None  # how many positions to each side a token attends to; None means all


class ExpertGroups(NamedTuple):
    """Settings of a router that first picks the best groups of experts, and then experts within those groups."""

    total: int
    kept: int
    scale: float  # the sum of the chosen experts' weights


class Yarn(NamedTuple):
    """YaRN (arXiv 2309.00071) stretches RoPE's slow frequencies. Queries grow with the position, as in Llama 4."""

    factor: float
    trained_length: int
    beta_fast: float
    beta_slow: float
    query_beta: float


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # the width of the feed-forward layer, or of one expert
    layers: tuple[LayerSpec, ...]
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
    yarn: Yarn | None = None
    expert_groups: ExpertGroups | None = None
    shared_inner: int = 0  # the width of the shared expert, which every token uses
    dense_layers: int = 0  # in a mixture of experts, the number of initial layers without experts
    dense_inner: int = 0  # the feed-forward width of those layers


@dataclass(frozen=True, order=True)
class Skips:
    """The parts of the network that an unconditional pass skips."""

    layers: tuple[int, ...] = ()  # sorted: the layers that are skipped entirely
    attention: tuple[int, ...] = ()  # sorted: the layers whose attention is skipped, including `layers`

    def __bool__(self) -> bool:
        return bool(self.attention)

    def attending(self, start: int, total: int) -> list[int]:
        """The layers from `start` on that run attention. After the last one, only the predicted rows are needed."""
        return [i for i in range(start, total) if i not in self.attention]

    def tokens(self, start: int, total: int, rows: int, predicted: int) -> float:
        """The cost in tokens of a pass that starts at layer `start`. A row that runs half the layers counts as half."""
        last = max(self.attending(start, total), default=-1)
        return sum(rows if i <= last else predicted for i in range(start, total) if i not in self.layers) / total


NO_SKIPS = Skips()
