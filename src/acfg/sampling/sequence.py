"""One answer being denoised: its tokens, its place in the schedule, and its KV caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from acfg.method.cache import Cache
from acfg.method.cost import Cost
from acfg.method.guidance import Guidance, is_built_in, overrides
from acfg.method.options import name_of
from acfg.method.planner import count_passes, weak_passes
from acfg.method.query import Query, check_weak
from acfg.models import Model
from acfg.models.model import check_cacheable
from acfg.models.pool import Pool
from acfg.sampling.answer import settle
from acfg.sampling.prompts import Canvas, framing_of
from acfg.sampling.schedule import plan_blocks
from acfg.sampling.trace import Trace, begin_trace
from acfg.settings import CONDITIONAL_CACHES, LOOKBACK, Settings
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
        self.was_guided = False  # at the last step
        self.cond_cache: Cache | None = None
        self.weak_cache: Cache | None = None

    def open_caches(self, pool: Pool) -> None:
        if self.settings.cache in CONDITIONAL_CACHES:
            self.cond_cache = Cache(pool)
        if self.settings.cache != "none" and count_passes([self.guidance]) > 1:
            self.weak_cache = Cache(pool)

    def close_caches(self) -> None:
        for cache in filter(None, (self.cond_cache, self.weak_cache)):
            cache.release()
        self.cond_cache = self.weak_cache = None

    def next_query(self) -> Query:
        block, settings = self.blocks[0].positions, self.settings
        window = slice(block[0], None if settings.cache == "prefix" else block[-1] + 1)
        cond_window = window
        if settings.cache == "near":  # the mix multiplies this pass's error by 1 + w, and most of it arises next door
            lookback = LOOKBACK if settings.lookback is None else settings.lookback
            cond_window = slice(max(block[0] - lookback, 0), window.stop)
        length = int((~self.given).sum())
        progress = (length - int((self.ids == self.tokenizer.mask_id).sum())) / length
        # An unguided step caches no confidences, so the first guided step after it runs whole.
        guided = count_passes([self.guidance], progress) > 1
        starts_guiding = guided and not self.was_guided
        self.was_guided = guided
        caches = (self.cond_cache, cond_window, settings.refresh_first), (self.weak_cache, window, None)
        for cache, own_window, every in caches:
            if cache and (starts_guiding or cache.seen is None or self._is_due(settings.refresh, every)):
                cache.refresh(own_window)
        return Query(
            self.ids,
            self.given,
            torch.tensor(self.holes),
            [self.guidance],
            seeds.derive(self.seed, self.steps),
            progress,
            self.cond_cache,
            self.weak_cache,
            self.framing,
        )

    def _is_due(self, *intervals: int | None) -> bool:
        return self.steps_in_block == 0 or any(every and self.steps_in_block % every == 0 for every in intervals)

    @property
    def quota(self) -> int:
        """How many masks this step reveals, at least."""
        return 1 if self.settings.is_parallel else self.blocks[0].counts[self.steps_in_block]

    def reveal(self, tokens: dict[int, int], cost: Cost) -> None:
        """End a step by writing `tokens` (position -> id)."""
        self.revealed = list(tokens)
        self.ids[self.revealed] = torch.tensor(list(tokens.values()))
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
