"""One answer being denoised: its tokens and its place in the schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from acfg.method.cost import Cost
from acfg.method.guidance import Guidance, is_built_in, overrides
from acfg.method.options import name_of
from acfg.method.planner import weak_passes
from acfg.method.query import Query, check_weak
from acfg.models import Model
from acfg.models.model import check_cacheable
from acfg.models.pool import Pool
from acfg.sampling.answer import settle
from acfg.sampling.logprobs import Logprobs
from acfg.sampling.plan import Plan, plan_answer, settings_for
from acfg.sampling.prompts import Canvas, framing_of
from acfg.sampling.shortcuts import Shortcuts, caches_wanted
from acfg.sampling.trace import Trace, begin_trace
from acfg.settings import Settings
from acfg.util import seeds

DEFAULTS = Settings()


@dataclass(frozen=True)
class Generation:
    """One finished answer."""

    text: str
    ids: list[int]
    finish_reason: str  # "stop" or "length"
    passes: int  # runs of the network: two for a guided step
    trace: Trace | None = field(default=None, repr=False, compare=False)  # with trace=True


class Denoising:
    def __init__(
        self,
        model: Model,
        canvas: Canvas,
        guidance: Guidance | None,
        settings: Settings,
        sample: int = 0,
        plan: Plan | None = None,
    ) -> None:
        plan = plan or plan_answer(model, canvas, settings)
        self.tokenizer, self.guidance, self.settings, self.grid = model.tokenizer, guidance, plan.settings, plan.grid
        self.ids, self.answer = torch.tensor(plan.ids), canvas.answer
        self.given = self.ids != model.mask_id
        self.framing = framing_of(model, canvas.ids, canvas.chat)
        self.seed = seeds.derive(int(settings.seed), canvas.ids, sample)
        self.blocks = plan.blocks  # those not yet finished
        self.holes = list(self.blocks[0].positions)  # the masks of the current block
        self.to_fill, self.filled = sum(len(block.positions) for block in self.blocks), 0
        self.steps = self.steps_in_block = self.post_steps = 0
        self.revealed: list[int] = []  # or edited, by the last step
        self.text = ""  # the part that is final
        self.final_ids: list[int] = []  # they may go beyond that text, into what could become a stop string
        self.cost = Cost()
        self.trace = begin_trace(model, plan.ids, canvas.answer, guidance) if settings.trace else None
        self.logprobs: Logprobs | None = None  # set this before the first step, to have them kept
        self.result: Generation | None = None
        self.error: Exception | None = None  # what ended it instead
        # A weak pass counts as this long.
        self.cache_rows = len(self.ids) * sum(caches_wanted(guidance, self.settings, self.grid))
        self.shortcuts: Shortcuts  # while it runs

    def begin(self, pool: Pool) -> None:
        """Start to run, or go on after a pause, with the KV caches in `pool`."""
        self.shortcuts = Shortcuts(self.guidance, self.settings, pool, self.grid, len(self.ids))

    def pause(self) -> None:
        self.shortcuts.release()
        del self.shortcuts

    @property
    def edits(self) -> bool:
        return self.settings.edit_threshold is not None

    @property
    def targets(self) -> list[int]:
        """The positions that this step may write."""
        return self.blocks[0].positions if self.edits else self.holes

    @property
    def quota(self) -> int:
        """How many masks the schedule has this step reveal."""
        counts = self.blocks[0].counts
        return counts[min(self.steps_in_block, len(counts) - 1)]

    def next_query(self) -> Query:
        block, seed, progress = self.blocks[0], seeds.derive(self.seed, self.steps), self.filled / self.to_fill
        ids, given, targets = self.ids[: block.stop], self.given[: block.stop], torch.tensor(self.targets)
        query = Query(ids, given, targets, [self.guidance], seed, progress, framing=self.framing, grid=self.grid)
        return self.shortcuts.shorten(query, block.positions, self.steps_in_block)

    def reveal(self, tokens: dict[int, int], cost: Cost) -> None:
        """End a step by writing `tokens` (position -> id)."""
        self.revealed = list(tokens)
        self.ids[self.revealed] = torch.tensor(list(tokens.values()), dtype=torch.int64)
        self.shortcuts.note_revealed(self.revealed)
        holes = [position for position in self.holes if position not in tokens]
        self.filled += len(self.holes) - len(holes)
        self.post_steps += not self.holes
        self.holes = holes
        self.steps += 1
        self.steps_in_block += 1
        self.cost += cost
        # With editing, a full block goes on until a step changes nothing, or its steps are used up.
        if not holes and (not tokens or self.post_steps == (self.settings.post_steps or 0)):
            self.blocks, self.steps_in_block, self.post_steps = self.blocks[1:], 0, 0
            self.holes = list(self.blocks[0].positions) if self.blocks else []
        elif self.edits:
            return  # nothing in this block is final yet
        self.text, self.final_ids, reason = settle(self.ids[self.answer].tolist(), self.tokenizer, self.settings)
        if reason:
            self.result = Generation(self.text, self.final_ids, reason, self.cost.passes, self.trace)


def check_canvas(
    model: Model, canvas: Canvas, guidances: Sequence[Guidance | None], settings: Settings = DEFAULTS
) -> None:
    """Refuse, before any work, what could not be run on this canvas."""
    settings_for(model, settings)
    if model.block:
        canvas = replace(canvas, ids=plan_answer(model, canvas, settings).ids)
    # Those that only mask cannot fail, and a sweep has many of them.
    for guidance in weak_passes([each for each in guidances if overrides(each, "weaken")]):
        weak_length(model, canvas, guidance, settings.cache)


def weak_length(model: Model, canvas: Canvas, guidance: Guidance, cache: str = "none") -> int:
    """The tokens in its weak pass, and 0 for none. A user's guidance may keep state, so it is not asked."""
    if not is_built_in(guidance) or not overrides(guidance, "weaken"):
        return len(canvas.ids)
    x = canvas.query(model)
    visible = x.visible(model.mask_id, guidance.scope)
    try:
        weak = guidance.weaken(x.view(visible, torch.empty(0), model.mask_id, x.ids.device))
    except ValueError as error:
        error.args = (f"guidance {name_of(guidance)!r}: {error}",)
        raise
    if weak is None:
        return 0
    check_weak(x, weak, guidance, model.mask_id)
    if cache != "none":
        check_cacheable(weak.model or model)
    return len(weak.ids)
