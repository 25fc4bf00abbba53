"""The default sampler: LLaDA's loop. Settings turn it into that of Dream, Fast-dLLM or a block diffusion model."""

from collections.abc import Generator
from typing import Any

from acfg.sampling.canvas import Canvas

Loop = Generator[Any, Any, Canvas | None]


def default(x: Canvas) -> Loop:
    """Fill the blocks from left to right. Each step unmasks the block's best positions, as the settings rank them."""
    edits = x.settings.edit_threshold is not None  # LLaDA2.1 may also replace the block's tokens
    for block in x.blocks:
        step = 0
        while len(masks := x.masks_in(block.positions)):
            p = yield x.predict(block.positions if edits else masks)
            chosen = p.choose(block.count(step))
            x.write(p.positions[chosen], p.tokens[chosen])
            step += 1
            if not edits:
                x.commit()
                if x.is_finished:
                    return x

        for _ in range(x.settings.post_steps or 0):  # editing goes on until a step changes nothing
            p = yield x.predict(block.positions)
            chosen = p.choose(0)
            x.write(p.positions[chosen], p.tokens[chosen])
            if not len(chosen):
                break
        x.commit()
        if x.is_finished:
            break
    return x
