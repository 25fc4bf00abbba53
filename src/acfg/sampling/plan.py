"""Plans one answer: its blocks, and their steps. A block diffusion model uses its authors' blocks and defaults."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.constraints.constraint import Constraint, constraint_for
from acfg.errors import SettingError, naming
from acfg.method.algorithm import weak_passes
from acfg.method.guidance import BUILT_IN_MODULE, Guidance
from acfg.method.options import name_of
from acfg.method.passes import PassQueue, Query, skips_of
from acfg.method.user_code import check_weak
from acfg.models.model import Model
from acfg.models.runner import BlockDiffusionConfig, Grid
from acfg.sampling.prompts import Layout, check_suffix
from acfg.settings import BUILT_IN_SAMPLERS, EDITING, POST_STEPS, SPEED_BLOCK, SPEEDS, STEP_COUNT_SETTINGS, Settings
from acfg.util.reasoning import opens_reasoning
from acfg.util.rows import is_blank

DEFAULTS = Settings()


@dataclass(frozen=True, eq=False)
class Block:
    """A part of the answer that the default sampler fills before the next."""

    positions: Tensor  # ascending
    counts: list[int]  # how many masks each of its steps unmasks

    def count(self, step: int) -> int:
        """`counts[step]`, or the last count for any later step."""
        return self.counts[min(step, len(self.counts) - 1)]


class Plan(NamedTuple):
    settings: Settings  # with the model's defaults
    ids: list[int]  # the layout's ids, plus any masks that complete the last block
    blocks: list[Block]
    grid: Grid | None = None
    constraint: Constraint | None = None


def settings_for(model: Model, settings: Settings) -> Settings:
    """The settings with the model's own defaults filled in. Raises if the model does not support a setting."""
    blockwise = model.runner.blockwise
    if blockwise and blockwise.has_noise:
        settings = _noise_settings(model, settings, blockwise.size)
    if settings.cache != "none":
        model.check_cacheable()
    if settings.constraint:
        constraint_for(model, settings.constraint)
    if blockwise is None:
        for name in ("steps_per_block", *EDITING):
            if getattr(settings, name) is not None:
                raise SettingError(f"{name} is for block diffusion models, and {model.name} is not one", name)
        return settings

    check_suffix(model, settings.suffix)
    if settings.schedule != "even":
        cause = "a block diffusion model keeps its own schedule, not Dream's"
        raise SettingError(f"{cause}: give --schedule even", "schedule")
    if settings.cache != "none" and not settings.exact_cache:
        raise SettingError("an approximate cache builds on the exact one: turn exact_cache on", "exact_cache")
    if blockwise.is_causal and settings.infill:
        cause = "which reads its prompt from left to right"
        raise SettingError(f"infill does not apply to {model.name}, {cause}", "infill")
    if blockwise.has_noise:
        return settings
    defaults: dict[str, Any] = {"block": settings.block or blockwise.size}
    if not settings.is_parallel and settings.order == "confidence":
        defaults["threshold"] = blockwise.threshold
    is_preset = settings.threshold == SPEEDS[settings.speed].get("threshold") and not settings.threshold_given
    if blockwise.threshold and settings.threshold and is_preset:
        defaults["threshold"] = min(settings.threshold, blockwise.threshold)  # a preset is never the slower one
    if all(getattr(settings, name) is None for name in STEP_COUNT_SETTINGS):
        defaults["edit_threshold"] = blockwise.edit_threshold
    settings = replace(settings, **defaults)
    if settings.edit_threshold is not None:
        post_steps = POST_STEPS if settings.post_steps is None else settings.post_steps
        return replace(settings, post_steps=post_steps, min_reveal=settings.min_reveal or 1)
    for name in EDITING:
        if getattr(settings, name) is not None:
            raise SettingError(f"{name} is for the editing sampler: set edit_threshold to use it", name)
    return settings


def _noise_settings(model: Model, settings: Settings, block: int) -> Settings:
    """The defaults of DiffusionGemma's sampler, which has no greedy mode."""
    fixed = ("speed", "cache", "threshold", "factor", "weak_every", "weak_lag", "defer_eos", *EDITING)
    unsupported = [name for name in fixed if getattr(settings, name) != getattr(DEFAULTS, name)]
    unsupported += ["order"] * (settings.order not in ("confidence", "entropy"))
    unsupported += ["sampler"] * (str(settings.sampler).partition("(")[0] in BUILT_IN_SAMPLERS[1:])
    if unsupported:
        cause = f"{model.name} accepts tokens by their entropy, and draws all others again at each step"
        raise SettingError(f"this {unsupported[0]} does not apply: {cause}", unsupported[0])
    defaults: dict[str, Any] = {"entropy_bound": 0.1, "steps_per_block": None if settings.steps else 48, "block": block}
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, temperature=settings.temperature or 0.8, order="entropy", **unset)


def plan_answer(model: Model, layout: Layout, settings: Settings) -> Plan:
    settings, blockwise = settings_for(model, settings), model.runner.blockwise
    ids, first, grid = layout.ids, layout.ids.index(model.mask_id), None
    if blockwise:
        grid = Grid(
            settings.block or blockwise.size, first if blockwise.counts_from_answer else None, blockwise.is_causal
        )
        if settings.infill and any(token != model.mask_id for token in ids[grid.stop_of(first) :]):
            raise ValueError(
                f"infill across blocks is not possible: {model.name} is a block diffusion model, so a mask cannot see "
                f"the text in later blocks. The first mask's block ends after {grid.stop_of(first)} of these "
                f"{len(ids)} tokens"
            )
        if blockwise.is_causal and not first:
            raise ValueError(f"the prompt is empty, and {model.name} needs a token to continue from")
        if not settings.infill and (blockwise.has_noise or not blockwise.counts_from_answer):
            ids = _complete_last_block(model, ids, grid)
    answer = [position for position, token in enumerate(ids) if token == model.mask_id]
    blocks = plan_blocks(model, answer, layout.answer, settings, grid)
    return Plan(settings, ids, blocks, grid, _checked_constraint(model, layout, settings))


def _checked_constraint(model: Model, layout: Layout, settings: Settings) -> Constraint | None:
    if settings.constraint is None:
        return None
    constraint = constraint_for(model, settings.constraint)
    constraint.check_length(layout.answer.stop - layout.answer.start)
    if opens_reasoning(layout.ids[: layout.answer.start], model.tokenizer.decode):
        cause = f"{constraint.name} is refused: the prompt opens <think>, so it would constrain the reasoning"
        raise SettingError(f"{cause}. Set the template's enable_thinking to false", constraint.name)
    return constraint


def plan_blocks(model: Model, answer: list[int], span: slice, settings: Settings, grid: Grid | None) -> list[Block]:
    """Divide the positions in `answer` into blocks. Positions beyond `span` only complete the last block."""
    if not (grid and (blockwise := model.runner.blockwise)):
        size = settings.block or (len(answer) if settings.speed == "exact" else SPEED_BLOCK)
        groups = [answer[start : start + size] for start in range(0, len(answer), size)]
        return list(map(Block, map(torch.tensor, groups), _full_attention_counts(list(map(len, groups)), settings)))

    groups, blocks = [list(group) for _, group in groupby(answer, grid.stop_of)], []
    length = sum(position < span.stop for position in answer)
    for group in groups:
        if blockwise.is_causal and not blockwise.has_noise:  # each block's first token has a step of its own
            blocks.append(Block(torch.tensor([group.pop(0)]), [1]))
        if group:
            counts = _block_counts(len(group), len(groups), length, settings, blockwise)
            blocks.append(Block(torch.tensor(group), counts))
    return blocks


def plan_as_scored(model: Model, layout: Layout, settings: Settings, grid: Grid | None) -> Plan:
    """The plan for the greedy match of a likelihood task: one token per step, on the same blocks as in scoring."""
    if grid is None:
        return plan_answer(model, layout, settings)
    spans = grid.spans(layout.answer.start, layout.answer.stop)
    blocks = [Block(torch.tensor(span), [1] * len(span)) for span in spans]
    return Plan(settings, _complete_last_block(model, layout.ids, grid), blocks, grid)


def _complete_last_block(model: Model, ids: list[int], grid: Grid) -> list[int]:
    return [*ids, *[model.mask_id] * (min(grid.stop_of(len(ids) - 1), model.max_length) - len(ids))]


def check_layout(
    model: Model, layout: Layout, guidances: Sequence[Guidance | None], settings: Settings = DEFAULTS
) -> None:
    """Raise before any forward pass if the settings or a guidance cannot run on this layout."""
    settings_for(model, settings)
    if model.block or settings.constraint:
        layout = replace(layout, ids=plan_answer(model, layout, settings).ids)
    for guidance in guidances:
        if guidance and (missing := [name for name in guidance.row_fields if is_blank(layout.row.get(name))]):
            raise ValueError(f"guidance {name_of(guidance)!r} needs a field named {missing[0]}, which this row lacks")
    for guidance in weak_passes(list(filter(can_be_tried, guidances))):
        weak_length(model, layout, guidance, settings.cache)


def can_be_tried(guidance: Guidance | None) -> bool:
    """Whether a built-in `weaken` makes its input, so that it can be called before a run. Masking alone always fits."""
    return getattr(getattr(guidance, "weaken", None), "__module__", None) == BUILT_IN_MODULE


def weak_length(model: Model, layout: Layout, guidance: Guidance, cache: str = "none") -> int:
    """The cost of the unconditional pass in tokens, or 0 if there is none. By default, the sequence's length."""
    if not can_be_tried(guidance):
        return len(layout.ids)
    ids, runner = torch.tensor(layout.ids), model.runner
    given, grid = ids != model.mask_id, model.grid(None, layout.answer.start)
    x = Query(ids, given, (~given).nonzero()[:, 0], source=layout.source(model), grid=grid)
    with naming(f"guidance {name_of(guidance)!r}"):
        weak = guidance.weaken(x.view(guidance, PassQueue(runner).conditional_pass(x), {}))
    if weak is None:
        return 0
    check_weak(x, weak, guidance, runner)
    if cache != "none":
        (weak.model or model).check_cacheable()
    if (skips := skips_of(weak)) and runner.layers and runner.saves_skipped_work:
        return ceil(skips.tokens(skips.attention[0], runner.layers, len(weak.ids), len(x.targets)))
    return len(weak.ids)


def _full_attention_counts(sizes: list[int], settings: Settings) -> list[list[int]]:
    """For each block of `sizes[i]` masks, how many each step unmasks. Steps that would unmask nothing are left out."""
    steps = settings.steps or sum(sizes)
    block_steps = _divide_steps(sizes, steps if settings.schedule == "dream" else min(steps, sum(sizes)))
    counts = _dream_counts if settings.schedule == "dream" else _even_counts
    return [[count for count in block if count] for block in map(counts, sizes, block_steps)]


def _block_counts(masks: int, blocks: int, length: int, settings: Settings, config: BlockDiffusionConfig) -> list[int]:
    """The counts for one of the `blocks` of a block diffusion model's answer, which has `length` tokens."""
    if config.has_noise:  # only the number of steps matters
        return [1] * (settings.steps_per_block or ceil((settings.steps or 1) / blocks))
    if settings.min_reveal:
        return [settings.min_reveal]
    if settings.steps:
        return _a2d_counts(masks, ceil(settings.steps / blocks))
    # The schedule is that of a whole block, even if the prompt fills a part of this one.
    size = masks if config.counts_from_answer else settings.block or config.size
    steps = min(settings.steps_per_block or size, size, length if config.steps_within_length else size)
    return _even_counts(size, steps)[:masks]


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
