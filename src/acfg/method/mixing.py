"""From a step's two passes to its guided logits. They are made when read, since all at once would not fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import inf, log

import torch
from torch import Tensor

from acfg.method import user_code
from acfg.method.guidance import Guidance, View, default_mix, has_weak_pass, overrides
from acfg.method.passes import QueuedPass
from acfg.models import Runner
from acfg.models.runner import Piece
from acfg.util.batching import join, upload

KEPT_LOGITS = 4  # passes whose logits are kept for the next guidance: a sweep's settings read the same few in turn


def _project(queued: QueuedPass) -> Tensor:
    return queued.runner.head(queued.rows)


@dataclass(frozen=True, eq=False)
class GuidedPasses:
    cond: QueuedPass
    guidance: Guidance | None = None
    uncond: QueuedPass | None = None
    scale: float = 0
    earlier: "GuidedPasses | None" = None  # with no weak pass of its own, the step whose C - U it reuses

    @property
    def steered_by(self) -> "GuidedPasses":
        return self.earlier or self

    @property
    def indices_in_reused_step(self) -> Tensor:
        """[t] where its targets are among those of `steered_by`."""
        return torch.searchsorted(self.steered_by.cond.targets, self.cond.targets)

    @property
    def passes(self) -> list[QueuedPass]:
        return [self.cond, self.uncond] if self.uncond else [self.cond]

    @property
    def mixes_alone(self) -> bool:
        return bool(self.scale) and not has_weak_pass(self.guidance)

    def needs_both_logits(self, choosing: bool) -> bool:
        """Otherwise `rows` serves: the head is affine, so the default mix of its inputs is that of its outputs."""
        if choosing and self.guidance and self.guidance.plausibility:
            return True
        if (uncond := self.steered_by.uncond) is None:
            return self.mixes_alone
        return overrides(self.guidance, "mix") or uncond.runner is not self.cond.runner

    @property
    def rows(self) -> Tensor:
        """[t, d] float32, which one projection turns into guided logits."""
        return _guided_rows([self], [Piece(0, 0, len(self.cond.rows))])

    @property
    def absent(self) -> Tensor:
        """[t] bool. `guided_logits` also predicts given tokens. One that the weak input leaves out stays unguided."""
        weak = self.uncond or self.cond
        return self.cond.targets + weak.offset != weak.targets

    def logits(self, choosing_among: int | None, project: Callable[[QueuedPass], Tensor] = _project) -> Tensor:
        """[t, V] float32, by a projection of each pass."""
        guided = cond = project(self.cond)
        if self.uncond:
            guided = self._mixed(cond, _fitted(project(self.uncond), cond))
        elif self.earlier and self.earlier.uncond:
            then = project(self.earlier.cond)
            difference = _difference(then, _fitted(project(self.earlier.uncond), then))
            guided = self._mixed(cond, cond - difference[upload(self.indices_in_reused_step, cond.device)])
        elif self.mixes_alone:
            guided = self._mixed(cond, None)
        if choosing_among and self.guidance and self.guidance.plausibility:
            implausible = _implausible(cond, self.guidance.plausibility, self.cond.runner.mask_id, choosing_among)
            guided = guided.masked_fill(implausible, -inf)
        return guided

    def _mixed(self, cond: Tensor, weak: Tensor | None) -> Tensor:
        assert self.guidance
        if weak is None or overrides(self.guidance, "mix"):
            guided = user_code.mix(self.guidance, cond, weak, self.scale, self._view)
        else:
            guided = default_mix(cond, weak, self.scale)
        return _unless(self.absent, cond, guided)

    def _view(self) -> View:
        assert self.guidance
        x, runner, doubts = self.cond.query, self.cond.runner, self.cond.doubts.get(self.guidance.measure or "")
        visible = x.visible(runner.mask_id, self.guidance.scope)
        return x.view(visible, torch.empty(0) if doubts is None else doubts[visible], runner, runner.device)


def _fitted(weak: Tensor, cond: Tensor) -> Tensor:
    """Another model may pad its vocabulary to another size. The padding is not steered."""
    weak = weak.to(cond.device)[:, : cond.shape[1]]
    return torch.cat([weak, cond[:, weak.shape[1] :]], dim=1)


def _difference(cond: Tensor, weak: Tensor) -> Tensor:
    """C - U, and 0 for what a model rules out."""
    return (cond - weak).masked_fill_(cond.isneginf() | weak.isneginf(), 0)


def _unless(absent: Tensor, cond: Tensor, guided: Tensor) -> Tensor:
    return torch.where(upload(absent, cond.device)[:, None], cond, guided) if absent.any() else guided


def _guided_rows(predictions: Sequence[GuidedPasses], chunk: list[Piece]) -> Tensor:
    """The default mix of a chunk's hidden rows, by the same few operators however many sequences it holds."""
    owned = [(piece, predictions[piece.group]) for piece in chunk]
    cond = join([piece.of(each.cond.rows) for piece, each in owned]).float()
    if any(each.earlier for _, each in owned):
        weak = cond - _differences(owned)
    elif any(each.uncond for _, each in owned):
        weak = join([piece.of((each.uncond or each.cond).rows) for piece, each in owned]).float()
    else:
        return cond
    scales = torch.tensor([each.scale for piece, each in owned for _ in range(piece.size)], dtype=torch.float32)
    guided = default_mix(cond, weak, upload(scales, cond.device)[:, None])
    return _unless(join([piece.of(each.absent) for piece, each in owned]), cond, guided)


def _differences(owned: list[tuple[Piece, GuidedPasses]]) -> Tensor:
    """C - U for each of a chunk's rows, from the last step at which its weak pass ran."""
    sources = [each.steered_by for _, each in owned]
    cond = join([source.cond.rows for source in sources]).float()
    weak = join([(source.uncond or source.cond).rows for source in sources]).float()
    starts = accumulate((len(source.cond.rows) for source in sources), initial=0)
    rows = join(
        [start + piece.of(each.indices_in_reused_step) for (piece, each), start in zip(owned, starts, strict=False)]
    )
    return _difference(cond, weak)[upload(rows, cond.device)]


def logit_chunks(
    runner: Runner, predictions: Sequence[GuidedPasses], choosing_among: int | None = None
) -> Iterator[tuple[list[Piece], Tensor]]:
    """Yield the guided logits [rows, V] of some pieces of the predictions' targets, each one's pieces in order.

    `choosing_among`, the number of ids that the tokenizer has, says that tokens will be chosen from these logits.
    """
    apart = [prediction.needs_both_logits(choosing_among is not None) for prediction in predictions]
    sizes = [0 if is_apart else len(each.cond.rows) for each, is_apart in zip(predictions, apart, strict=True)]
    for chunk in runner.chunks(sizes):
        yield chunk, runner.head(_guided_rows(predictions, chunk))
    project = lru_cache(KEPT_LOGITS)(_project)
    for i in (i for i in range(len(predictions)) if apart[i]):
        # Whole, since a user's `mix` may compare positions. Then cut as the head cuts, so seeded noise is the same.
        logits = predictions[i].logits(choosing_among, project)
        for (piece,) in runner.chunks([len(logits)]):
            yield [piece._replace(group=i)], piece.of(logits)


def whole_logits(runner: Runner, predictions: Sequence[GuidedPasses], choosing_among: int) -> Tensor:
    if any(prediction.needs_both_logits(choosing=True) for prediction in predictions):
        return join([prediction.logits(choosing_among) for prediction in predictions])
    return runner.head(torch.cat([prediction.rows for prediction in predictions]))


def _implausible(cond: Tensor, plausibility: float, mask_id: int, known_ids: int) -> Tensor:
    """[t, V] bool. The likeliest token that can be chosen always stays, though the mask or a spare id is likelier."""
    choosable = cond[:, :known_ids].clone()
    choosable[:, mask_id : mask_id + 1] = -inf
    floor = torch.minimum(cond.amax(-1) + log(plausibility), choosable.amax(-1))
    return cond < floor[:, None]
