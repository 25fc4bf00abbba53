"""Grouping work into batches, and moving it to the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")


def bucket(size: int, smallest: int = 8, per_doubling: int = 2) -> int:
    """By default the next of 8, 16, 24, 32, 48, 64, 96, ...: few shapes, and at most a third of one unused."""
    step = max(smallest, 2 ** (size - 1).bit_length() // (2 * per_doubling))
    return -(-size // step) * step


def pack(
    items: Iterable[Item], size: Callable[[Item], int], budget: int, most: int | None = None
) -> Iterator[list[Item]]:
    """Consecutive runs of at most `most` items whose sizes fit the budget; an item above it goes alone."""
    run: list[Item] = []
    used = 0
    for item in items:
        if run and (used + size(item) > budget or len(run) == most):
            yield run
            run, used = [], 0
        run.append(item)
        used += size(item)
    if run:
        yield run


def tensor_of(values: Sequence[int]) -> Tensor:
    """int64, on the host. For a few values this is several times quicker than `torch.tensor`."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def join(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat` that does not copy a lone tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking copy would make the host wait for all the GPU's queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")
