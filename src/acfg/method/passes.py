"""A `Query` is a sequence to predict. `PassQueue` collects the forward passes of many, and runs them as one batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.constraints.constraint import Constraint
from acfg.errors import as_list
from acfg.method import confidence
from acfg.method.cache import BatchCaches, Cache, PrefixTrie
from acfg.method.guidance import Guidance, Prompt, View, Weak, traits
from acfg.models.model import Model
from acfg.models.network.architecture import Skips
from acfg.models.runner import Grid, Noise, Pass, Runner
from acfg.util import group_by
from acfg.util.batching import join, upload


class Source(NamedTuple):
    """Where a sequence's prompt came from, so that a guidance can cut or replace it."""

    model: Model | None = None  # None for a bare callable, which has no tokenizer and no known limits
    lead: int = 0  # 1 if the sequence begins with a BOS or CLS token
    encode: Callable[[Prompt], list[int]] | None = None  # adds the same special tokens or chat template
    prompt: Prompt | None = None
    row: Mapping[str, Any] = {}
    is_known: bool = True  # False if `guided_logits` was called without `given`


@dataclass(eq=False)
class Query:
    """A sequence to predict. Its tensors are on the host, so that shapes are known without waiting for the device."""

    ids: Tensor  # [n]
    given: Tensor  # [n] bool: the prompt, with its special tokens
    targets: Tensor  # [t] positions to predict
    seed: int = 0
    progress: float = 0.0
    source: Source = Source()  # noqa: RUF009 (a tuple)
    grid: Grid | None = None  # a block diffusion model's blocks
    state: dict[Any, Any] = field(default_factory=dict)  # the guidance's, after the last step
    noise: Noise | None = None
    constraint: Constraint | None = None
    forbidden: Tensor | None = None  # [t, classes] bool: the token classes that cannot stand at each target
    owner: object = None  # of the caches and doubts below. Only its queries can share a pass that uses them
    cond_cache: Cache | None = None
    weak_cache: Cache | None = None
    doubts: dict[str, Tensor] | None = None  # measure -> [n], if the sequence keeps them from step to step
    lags: bool = False  # under `weak_lag`: the guidance reads those doubts, and does not wait for the conditional pass
    reused_step: Any = None  # under `weak_every`: the earlier step whose C - U replaces the unconditional pass

    def visible(self, runner: Runner, scope: str) -> Tensor:
        """The positions that a guidance may mask."""
        visible = self.ids != runner.mask_id
        if scope != "all":
            visible &= self.given == (scope == "prompt")
        if self.grid and self.grid.is_causal:
            prefix = self.grid.final_tokens(len(self.ids))
            if prefix == len(self.ids):  # a next-token likelihood, whose answer must stay
                visible &= self.given
            if runner.has_noise and scope != "prompt":  # its encoder was not trained on noise
                visible[:prefix] = False
        return visible.nonzero()[:, 0]

    def forbidden_tokens(self, rows: slice, device: torch.device) -> Tensor | None:
        """[rows, V] bool, or None without a constraint."""
        if self.constraint is None or self.forbidden is None:
            return None
        return self.constraint.forbidden_tokens(self.forbidden[rows], device)

    def known_given(self) -> Tensor:
        if not self.source.is_known:
            raise ValueError("the guidance reads the prompt's positions, so guided_logits needs `given`")
        return self.given

    def view(self, guidance: Guidance, cond: Any, state: dict[Any, Any]) -> View:
        """`cond` is the query's conditional pass."""
        runner, doubts = cond.runner, cond.doubts.get(guidance.measure)
        visible = self.visible(runner, guidance.scope)
        tensors = self.ids.clone(), visible, torch.empty(0) if doubts is None else doubts[visible]
        ids, visible, doubt = tensors if traits(guidance).is_trusted else (upload(x, runner.device) for x in tensors)
        lead = self.source.lead and int(self.given[0])
        return View(ids, visible, doubt, self.progress, self, runner.mask_id, lead, cond, state)


def skips_of(weak: Weak) -> Skips:
    layers, attention = (set(map(int, as_list(indices))) for indices in (weak.skip_layers, weak.skip_attention))
    return Skips(tuple(sorted(layers)), tuple(sorted(layers | attention)))


class NotRunYet(BaseException):
    """A guidance read `view.logits` before the conditional pass ran. It is called again afterwards."""


@dataclass(eq=False, kw_only=True)
class QueuedPass(Pass):
    runner: Runner
    targets: Tensor  # [t] the first positions of `read`. The others are read for their doubts
    cache: Cache | None = None
    offset: int = 0  # position p of the sequence is p + offset here
    needs_doubt: Tensor | None = None  # [n] bool: the positions whose doubt a guidance reads
    doubts: dict[str, Tensor] = field(default_factory=dict)  # measure -> [n], on the host
    rows: Tensor = field(init=False)  # [t, d] the final hidden states, once the queue has run
    tokens: int = 0  # how many went through the network: fewer than n under a cache, or with skipped layers
    has_run: bool = False

    def logits(self) -> Tensor:
        if not self.has_run:
            raise NotRunYet
        return self.runner.head(self.rows)

    def plan(self, prefixes: PrefixTrie) -> None:
        layers = self.runner.layers if self.skips else None
        if layers and not self.skips.attending(self.start, layers):
            self.cache = None  # without attention there are no keys and values to cache
        if self.cache:
            self.cache.plan(self, self.runner, self.offset, prefixes)
        if self.needs_doubt is not None:
            measured = self.cache.positions_to_measure(self.needs_doubt, self) if self.cache else self.needs_doubt
            self.read = torch.cat([self.read, measured.nonzero()[:, 0]])
        self.tokens = len(self.ids)
        if self.cache and self.stale is not None:  # each guidance is charged what it would cost alone
            computed = int(self.stale.index_fill(0, self.read, True).sum())
            self.tokens = min(computed + self.cache.shared_prefix_tokens, self.tokens)
        if layers and self.runner.saves_skipped_work:
            self.tokens = ceil(self.skips.tokens(self.start, layers, self.tokens, len(self.targets)))


class PassQueue:
    """This is the one place that finds equal work: two passes with the same input are one pass."""

    def __init__(self, runner: Runner, caches: BatchCaches | None = None) -> None:
        self.runner, self.caches, self.prefixes = runner, caches, PrefixTrie(caches.held() if caches else ())
        self.queued: list[QueuedPass] = []
        self.known: dict[Hashable, QueuedPass] = {}

    def conditional_pass(self, x: Query) -> QueuedPass:
        owner = x if self.caches or x.noise else x.owner  # then each query has its own cache, or its own noise
        key = owner, x.grid, x.ids.numpy().tobytes(), x.targets.numpy().tobytes()
        if key not in self.known:
            cache = self.caches.take(x) if self.caches else x.cond_cache
            cond = QueuedPass(x.ids, x.targets, grid=x.grid, runner=self.runner, targets=x.targets, cache=cache)
            cond.noise = x.noise
            if (doubts := cache.doubts if cache else x.doubts) is not None:
                cond.doubts = doubts
            self.known[key] = cond
            self.queued.append(cond)
        return self.known[key]

    def ask_for_doubts(self, cond: QueuedPass, x: Query, guidance: Guidance) -> None:
        """Have the pass compute the doubts of the guidance's visible positions."""
        assert guidance.measure
        if cond.needs_doubt is None:
            cond.needs_doubt = torch.zeros(len(cond.ids), dtype=torch.bool)
        cond.needs_doubt[x.visible(self.runner, guidance.scope)] = True
        if guidance.measure not in cond.doubts:
            cond.doubts[guidance.measure] = torch.zeros(len(cond.ids))

    def weak_pass(self, x: Query, cond: QueuedPass, weak: Weak, guidance: Guidance) -> QueuedPass:
        runner = self.runner if weak.model is None else weak.model.runner
        ids, skips = weak.ids, skips_of(weak)
        # A guidance that waited for the conditional pass comes too late to share its first layers.
        may_share = skips and runner is self.runner and runner.saves_skipped_work and not cond.has_run
        parent = cond if may_share and not weak.offset and ids.equal(x.ids) else None
        key = cond, runner, weak.offset, skips, parent, weak.self_conditioning, ids.numpy().tobytes()
        if key not in self.known:
            targets, grid = (x.targets + weak.offset).clamp_(0, len(ids) - 1), x.grid and x.grid.moved(weak.offset)
            uncond = QueuedPass(ids, targets, grid=grid, skips=skips, parent=parent, runner=runner, targets=targets)
            uncond.offset = weak.offset
            if runner.blockwise or not grid:  # a block cache does not fit a weak model with full attention
                uncond.cache = self.caches.take(x, guidance) if self.caches else x.weak_cache
            uncond.noise = x.noise if weak.self_conditioning or not x.noise else replace(x.noise, signal=None)
            self.known[key] = uncond
            self.queued.append(uncond)
        return self.known[key]

    def run(self) -> None:
        batch, self.queued = self.queued, []
        for runner, own in group_by(batch, lambda queued: queued.runner).items():
            self._run_on(runner, own)

    def _run_on(self, runner: Runner, batch: list[QueuedPass]) -> None:
        # Empty caches go last, so that they can copy from the others. A pass with a parent comes right after it.
        batch.sort(key=lambda queued: bool(queued.grid and queued.cache and not queued.cache.slot))
        order: dict[Pass, int] = {queued: i for i, queued in enumerate(batch)}
        batch.sort(key=lambda queued: (order[queued.parent or queued], bool(queued.parent)))
        for queued in batch:
            queued.plan(self.prefixes)
        to_measure = []
        for queued, rows in zip(batch, runner.trunk(batch), strict=True):
            count = len(queued.targets)
            queued.rows, queued.has_run = rows, True
            if queued.noise:  # the runner keeps the KV cache
                queued.tokens = len(queued.computed)
            if len(rows) > count:
                queued.rows, doubt_rows = rows.split([count, len(rows) - count])
                to_measure.append((queued, queued.read[count:], doubt_rows))
        if to_measure:
            self._measure_doubts(*zip(*to_measure, strict=True))
        for queued in batch:
            if queued.cache:
                queued.cache.after_pass()

    def _measure_doubts(self, batch: Sequence[QueuedPass], positions: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """Compute each pass's doubts at its `positions` [r], from the hidden states `rows` [r, d]."""
        measures = list(dict.fromkeys(measure for queued in batch for measure in queued.doubts))
        ids = [queued.ids[where] for queued, where in zip(batch, positions, strict=True)]
        tokens = upload(join(ids), self.runner.device)
        found, done = [], 0
        for chunk in self.runner.chunks(list(map(len, rows))):
            logits = self.runner.head(join([piece.of(rows[piece.group]) for piece in chunk]))
            own_tokens = tokens[done : done + len(logits)]
            done += len(logits)
            found.append(torch.stack([confidence.doubt(measure, logits, own_tokens) for measure in measures], dim=1))
        fetched = join(found).cpu()  # [all r, measures]. The host waits for the device, once for the batch

        is_shifted = self.runner.shift or self.runner.is_causal
        for queued, where, own in zip(batch, positions, fetched.split(list(map(len, rows))), strict=True):
            for measure, doubt in queued.doubts.items():
                doubt[where] = own[:, measures.index(measure)]
                if is_shifted and measure != "token" and where[:2].tolist() == [0, 1]:
                    doubt[1] = doubt[0]  # one row predicts both positions, so rounding must not break their tie
                if doubt.isnan().any():  # sorting would hide the NaN, so put it in the output, which is checked
                    queued.rows = torch.full_like(queued.rows, torch.nan)
