"""Which positions form each block, and how many of them each step reveals."""

import heapq
from dataclasses import dataclass

from acfg.settings import SPEED_BLOCK, Settings


@dataclass(frozen=True)
class Block:
    positions: list[int]
    counts: list[int]  # one per step, none of them 0. The last stands for any further steps
    stop: int | None = None  # a block diffusion model sees the sequence up to here


def plan_blocks(holes: list[int], settings: Settings) -> list[Block]:
    size = settings.block or (len(holes) if settings.speed == "exact" else SPEED_BLOCK)
    groups = [holes[start : start + size] for start in range(0, len(holes), size)]
    steps = settings.steps or len(holes)
    shares = _share([len(group) for group in groups], steps if settings.schedule == "dream" else min(steps, len(holes)))
    counts = _dream_counts if settings.schedule == "dream" else even_counts
    return [
        Block(group, [count for count in counts(len(group), share) if count])
        for group, share in zip(groups, shares, strict=True)
    ]


def _share(sizes: list[int], steps: int) -> list[int]:
    """One step to each block, then each further one to the block with the most tokens per step."""
    shares = [1] * len(sizes)
    queue = sorted((-float(size), i) for i, size in enumerate(sizes))
    for _ in range(steps - len(sizes)):
        i = queue[0][1]
        shares[i] += 1
        heapq.heapreplace(queue, (-sizes[i] / shares[i], i))
    return shares


def even_counts(size: int, steps: int) -> list[int]:
    return [size // steps + (step < size % steps) for step in range(steps)]


def _dream_counts(size: int, steps: int) -> list[int]:
    """floor(masks * (1 - t[i + 1] / t[i])) with t[i] = 1 - 0.999 i / steps, in integers; the last takes the rest."""
    counts = []
    for step in range(steps - 1):
        counts.append(size * 999 // (1000 * steps - 999 * step))
        size -= counts[-1]
    return [*counts, size]
