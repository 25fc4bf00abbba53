"""One answer being denoised: its tokens and its place in the schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
from acfg.sampling.prompts import Canvas, framing_of
from acfg.sampling.schedule import plan_blocks
from acfg.sampling.shortcuts import Shortcuts, caches_wanted
from acfg.sampling.trace import Trace, begin_trace
from acfg.settings import Settings
from acfg.util import seeds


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
        self, model: Model, canvas: Canvas, guidance: Guidance | None, settings: Settings, sample: int = 0
    ) -> None:
        self.tokenizer, self.guidance, self.settings = model.tokenizer, guidance, settings
        self.ids, self.answer = torch.tensor(canvas.ids), canvas.answer
        self.given = self.ids != model.mask_id
        self.framing = framing_of(model, canvas.ids, canvas.chat)
        self.seed = seeds.derive(int(settings.seed), canvas.ids, sample)
        self.blocks = plan_blocks((~self.given).nonzero()[:, 0].tolist(), settings)  # those not yet filled
        self.holes = list(self.blocks[0].positions)  # the masks of the current block
        self.steps = self.steps_in_block = 0
        self.revealed: list[int] = []  # by the last step
        self.text = ""  # the part that is final
        self.cost = Cost()
        self.trace = begin_trace(model, canvas.ids, canvas.answer, guidance) if settings.trace else None
        self.result: Generation | None = None
        self.error: Exception | None = None  # what ended it instead
        self.cache_rows = len(self.ids) * sum(caches_wanted(guidance, settings))  # a weak pass counts as this long
        self.shortcuts: Shortcuts  # while it runs

    def begin(self, pool: Pool) -> None:
        """Start to run, or go on after a pause, with the KV caches in `pool`."""
        self.shortcuts = Shortcuts(self.guidance, self.settings, pool)

    def pause(self) -> None:
        self.shortcuts.release()
        del self.shortcuts

    def next_query(self) -> Query:
        length = int((~self.given).sum())
        progress = (length - int((self.ids == self.tokenizer.mask_id).sum())) / length
        targets, seed = torch.tensor(self.holes), seeds.derive(self.seed, self.steps)
        query = Query(self.ids, self.given, targets, [self.guidance], seed, progress, framing=self.framing)
        return self.shortcuts.shorten(query, self.blocks[0].positions, self.steps_in_block)

    @property
    def quota(self) -> int:
        """How many masks this step reveals, at least."""
        return 1 if self.settings.is_parallel else self.blocks[0].counts[self.steps_in_block]

    def reveal(self, tokens: dict[int, int], cost: Cost) -> None:
        """End a step by writing `tokens` (position -> id)."""
        self.revealed = list(tokens)
        self.ids[self.revealed] = torch.tensor(list(tokens.values()))
        self.shortcuts.note_revealed(self.revealed)
        self.holes = [position for position in self.holes if position not in tokens]
        self.steps += 1
        self.steps_in_block += 1
        self.cost += cost
        if not self.holes:
            self.blocks, self.steps_in_block = self.blocks[1:], 0
            self.holes = list(self.blocks[0].positions) if self.blocks else []
        self.text, ids, reason = settle(self.ids[self.answer].tolist(), self.tokenizer, self.settings)
        if reason:
            self.result = Generation(self.text, ids, reason, self.cost.passes, self.trace)


def check_canvas(model: Model, canvas: Canvas, guidances: Sequence[Guidance | None], cache: str = "none") -> None:
    """Refuse, before any work, what could not be run on this canvas."""
    if cache != "none":
        check_cacheable(model)
    # Those that only mask cannot fail, and a sweep has many of them.
    for guidance in weak_passes([each for each in guidances if overrides(each, "weaken")]):
        weak_length(model, canvas, guidance, cache)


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
