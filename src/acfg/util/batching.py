"""Grouping work into batches, and moving it to the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")


def bucket(size: int, smallest: int = 8, per_doubling: int = 2) -> int:
    """Round a size up, by default to 8, 16, 24, 32, 48, 64, 96, ... This gives few shapes and little padding."""
    step = max(smallest, 2 ** (size - 1).bit_length() // (2 * per_doubling))
    return -(-size // step) * step


def pack(
    items: Iterable[Item], size: Callable[[Item], int], budget: int, most: int | None = None
) -> Iterator[list[Item]]:
    """Split items, in order, into batches of at most `most` items whose total size is at most `budget`.

    An item that is larger than the budget gets a batch of its own.
    """
    batch: list[Item] = []
    used = 0
    for item in items:
        if batch and (used + size(item) > budget or len(batch) == most):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def tensor_of(values: Sequence[int]) -> Tensor:
    """An int64 tensor on the CPU. For a few values this is several times faster than `torch.tensor`."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but a single tensor is returned without a copy."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for the GPU's queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")
