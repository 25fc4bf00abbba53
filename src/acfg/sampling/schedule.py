"""How many masks each step of a block unmasks."""

import heapq
from math import ceil

from acfg.models.blocks import BlockDiffusionConfig
from acfg.settings import Settings


def full_attention_counts(sizes: list[int], settings: Settings) -> list[list[int]]:
    """For each block of `sizes[i]` masks, how many each step unmasks. Steps that would unmask nothing are left out."""
    steps = settings.steps or sum(sizes)
    block_steps = _divide_steps(sizes, steps if settings.schedule == "dream" else min(steps, sum(sizes)))
    counts = _dream_counts if settings.schedule == "dream" else _even_counts
    return [
        [count for count in counts(size, own_steps) if count]
        for size, own_steps in zip(sizes, block_steps, strict=True)
    ]


def blockwise_counts(
    sizes: list[int], length: int, settings: Settings, blockwise: BlockDiffusionConfig
) -> list[list[int]]:
    """The counts on a block diffusion model, where a threshold may unmask more. `length` is the answer's length."""
    if blockwise.has_noise:  # only the number of steps matters
        return [[1] * (settings.steps_per_block or ceil((settings.steps or 1) / len(sizes))) for _ in sizes]
    if settings.min_reveal:
        return [[settings.min_reveal] for _ in sizes]
    if settings.steps:
        return [_a2d_counts(masks, ceil(settings.steps / len(sizes))) for masks in sizes]
    counts = []
    for masks in sizes:
        # The schedule is that of a whole block, even if the prompt fills a part of this one.
        size = masks if blockwise.counts_from_answer else settings.block or blockwise.size
        steps = min(settings.steps_per_block or size, size, length if blockwise.steps_within_length else size)
        counts.append(_even_counts(size, steps)[:masks])
    return counts


def _a2d_counts(masks: int, steps: int) -> list[int]:
    """A2D's schedule: each step takes its share of the masks that are left."""
    counts = []
    for steps_left in range(min(steps, masks), 0, -1):
        counts.append(round(masks / steps_left))
        masks -= counts[-1]
    return counts


def _divide_steps(sizes: list[int], steps: int) -> list[int]:
    """Divide the steps among the blocks: one each, then each further step to the block with most tokens per step."""
    block_steps = [1] * len(sizes)
    queue = sorted((-float(size), i) for i, size in enumerate(sizes))
    for _ in range(steps - len(sizes)):
        i = queue[0][1]
        block_steps[i] += 1
        heapq.heapreplace(queue, (-sizes[i] / block_steps[i], i))
    return block_steps


def _even_counts(size: int, steps: int) -> list[int]:
    return [size // steps + (step < size % steps) for step in range(steps)]


def _dream_counts(size: int, steps: int) -> list[int]:
    """floor(masks * (1 - t[i + 1] / t[i])) with t[i] = 1 - 0.999 i / steps, in integers. The last gets the rest."""
    counts = []
    for step in range(steps - 1):
        counts.append(size * 999 // (1000 * steps - 999 * step))
        size -= counts[-1]
    return [*counts, size]
