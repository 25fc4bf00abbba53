"""The default sampler: LLaDA's loop. Settings turn it into that of Dream, Fast-dLLM or a block diffusion model."""

from collections.abc import Generator
from typing import Any

from acfg.sampling.canvas import Canvas

Loop = Generator[Any, Any, Canvas | None]


def default(x: Canvas) -> Loop:
    """Fill the blocks from left to right. Each step unmasks the block's best positions, as the settings rank them."""
    if x.has_noise:
        return (yield from renoising(x))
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


def renoising(x: Canvas, confident: float = 0.005) -> Loop:
    """DiffusionGemma's loop. Each step predicts the whole block, keeps its surest tokens, and makes the rest noise."""
    for block in x.blocks:
        p: Any = None
        steps = len(block.counts)
        for steps_left in range(steps, 0, -1):
            last, temperature = p, x.settings.temperature * (1 + steps_left / steps) / 2  # from 0.8 down to 0.4
            p = yield x.predict(block.positions, temperature, after=last)
            x.write(block.positions, x.mask_id)
            if steps_left == 1 or (last and p.best.equal(last.best) and p.entropy.mean() < confident):
                x.write(block.positions, p.best)
                break
            entropy, order = p.entropy.sort()
            accepted = order[entropy.cumsum(0) - entropy <= x.settings.entropy_bound]
            x.write(p.positions[accepted], p.tokens[accepted])
        x.commit()
        if x.is_finished:
            break
    return x
