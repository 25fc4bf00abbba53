"""Each random draw is seeded by a hash of its purpose, so no result depends on batching, order or resuming."""

from hashlib import blake2b
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def derive(*parts: object) -> int:
    """A 63-bit seed from numbers, strings and lists of them."""
    return int.from_bytes(blake2b(str(parts).encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, device: "torch.device | str" = "cpu") -> "torch.Generator":
    import torch

    return torch.Generator(device).manual_seed(derive(int(seed), purpose))
