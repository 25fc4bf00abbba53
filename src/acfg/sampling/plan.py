"""How one answer will be filled. A block diffusion model's blocks, and its defaults, are those of its own sampler."""

from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

from acfg.errors import SettingError
from acfg.models import Model, runner_of
from acfg.models.blocks import Blockwise, Grid
from acfg.models.model import check_cacheable
from acfg.sampling.prompts import Canvas, check_suffix
from acfg.sampling.schedule import Block, even_counts, plan_blocks
from acfg.settings import EDITING, PACES, POST_STEPS, SPEEDS, Settings


class Plan(NamedTuple):
    settings: Settings  # with the model's defaults
    ids: list[int]  # the canvas, and the masks that complete its last block
    blocks: list[Block]
    grid: Grid | None = None


def settings_for(model: Model, settings: Settings) -> Settings:
    """With the model's own defaults. Refuses what the model cannot do."""
    blockwise = runner_of(model).blockwise
    if settings.cache != "none":
        check_cacheable(model)
    if blockwise is None:
        for name in ("steps_per_block", *EDITING):
            if getattr(settings, name) is not None:
                raise SettingError(f"{name} is for block diffusion models, and {model.name} is none", name)
        return settings

    check_suffix(model, settings.suffix)
    if settings.schedule != "even":
        raise SettingError(
            "a block diffusion model keeps its own schedule, not Dream's: give --schedule even", "schedule"
        )
    if settings.cache != "none" and not settings.exact_cache:
        raise SettingError("an approximate cache builds on the exact one, which exact_cache turns off", "exact_cache")
    own: dict[str, Any] = {"block": settings.block or blockwise.size}
    if not settings.is_parallel and settings.order == "confidence":
        own["threshold"] = blockwise.threshold
    is_preset = settings.threshold == SPEEDS[settings.speed].get("threshold") and not settings.threshold_given
    if blockwise.threshold and settings.threshold and is_preset:
        own["threshold"] = min(settings.threshold, blockwise.threshold)  # a speed is never slower than the default
    if all(getattr(settings, name) is None for name in PACES):
        own["edit_threshold"] = blockwise.edit_threshold
    settings = replace(settings, **own)
    if settings.edit_threshold is not None:
        post_steps = POST_STEPS if settings.post_steps is None else settings.post_steps
        return replace(settings, post_steps=post_steps, min_reveal=settings.min_reveal or 1)
    for name in EDITING:
        if getattr(settings, name) is not None:
            raise SettingError(f"{name} is for the editing sampler, which edit_threshold selects", name)
    return settings


def plan_answer(model: Model, canvas: Canvas, settings: Settings) -> Plan:
    settings, blockwise = settings_for(model, settings), runner_of(model).blockwise
    holes = [position for position, token in enumerate(canvas.ids) if token == model.mask_id]
    if blockwise is None:
        return Plan(settings, canvas.ids, plan_blocks(holes, settings))

    assert settings.block
    ids, grid = canvas.ids, Grid(settings.block, holes[0] if blockwise.counts_from_answer else None)
    if settings.infill:
        _check_infill(model, ids, grid.stop_of(holes[0]))
    elif not blockwise.counts_from_answer:
        ids = with_whole_last_block(model, ids, grid)
    spans, blocks = grid.spans(holes[0], len(ids)), []
    for span in spans:
        positions = [position for position in span if ids[position] == model.mask_id]
        blocks.append(Block(positions, _counts(blockwise, settings, len(positions), len(holes), len(spans)), span.stop))
    return Plan(settings, ids, blocks, grid)


def plan_as_scored(model: Model, canvas: Canvas, settings: Settings, grid: Grid | None) -> Plan:
    """One token a step, on the sequences that the answer's likelihood is read from."""
    if grid is None:
        return plan_answer(model, canvas, settings)
    ids = with_whole_last_block(model, canvas.ids, grid)
    spans = grid.spans(canvas.answer.start, canvas.answer.stop)
    return Plan(settings, ids, [Block(list(span), [1] * len(span), grid.stop_of(span.start)) for span in spans], grid)


def with_whole_last_block(model: Model, ids: list[int], grid: Grid) -> list[int]:
    return [*ids, *[model.mask_id] * (min(grid.stop_of(len(ids) - 1), model.max_length) - len(ids))]


def _check_infill(model: Model, ids: list[int], first_stop: int) -> None:
    if any(token != model.mask_id for token in ids[first_stop:]):
        raise ValueError(
            f"infill across blocks is not possible: {model.name} is a block diffusion model, so a mask cannot see the "
            f"text in later blocks. The first mask's block ends after {first_stop} of these {len(ids)} tokens"
        )


def _counts(blockwise: Blockwise, settings: Settings, masks: int, length: int, blocks: int) -> list[int]:
    """The fewest tokens that each step reveals, in a block with so many masks."""
    if settings.min_reveal:
        return [settings.min_reveal]
    if settings.steps:
        return _spread(masks, ceil(settings.steps / blocks))
    assert settings.block
    # Counted on a whole block, even where the prompt fills a part of this one.
    size = masks if blockwise.counts_from_answer else settings.block
    steps = min(settings.steps_per_block or size, size)
    return even_counts(size, min(steps, length) if blockwise.steps_within_length else steps)[:masks]


def _spread(masks: int, steps: int) -> list[int]:
    """A2D's schedule: each step takes its share of the masks that are left."""
    counts = []
    for steps_left in range(min(steps, masks), 0, -1):
        counts.append(round(masks / steps_left))
        masks -= counts[-1]
    return counts
