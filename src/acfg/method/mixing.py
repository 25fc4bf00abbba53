"""Mixes a step's two passes into guided logits. They are computed in chunks, since all would not fit in memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from math import inf, log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.method import user_code
from acfg.method.guidance import Guidance, default_mix, has_weak_pass, overrides
from acfg.method.passes import Query, QueuedPass
from acfg.models.runner import Piece, Runner
from acfg.util.batching import join, upload

CACHED_LOGITS = 4  # how many passes' logits are cached: a sweep's guidances read the same few passes in turn


@dataclass(eq=False)
class GuidedPasses:
    """The forward passes of one guided prediction, and how to mix them."""

    query: Query
    cond: QueuedPass
    guidance: Guidance | None = None
    uncond: QueuedPass | None = None
    scale: float = 0
    state: dict[Any, Any] = field(default_factory=dict)  # the guidance's, after `weaken`
    final_state: dict[Any, Any] | None = None  # after `mix`, which may run more than once

    @property
    def reused_step(self) -> "GuidedPasses | None":
        return self.query.reused_step if self.guidance else None

    @property
    def guiding_step(self) -> "GuidedPasses":
        """The step whose C - U guides this one."""
        return self.reused_step or self

    @property
    def indices_in_reused_step(self) -> Tensor:
        """[t] the index of each of this step's targets among the targets of `guiding_step`."""
        return torch.searchsorted(self.guiding_step.cond.targets, self.cond.targets)

    @property
    def passes(self) -> list[QueuedPass]:
        return [self.cond, self.uncond] if self.uncond else [self.cond]

    @property
    def is_mix_only(self) -> bool:
        return bool(self.scale) and not has_weak_pass(self.guidance)

    @property
    def is_guided(self) -> bool:
        return bool(self.guiding_step.uncond) or self.needs_both_logits(is_sampling=True)

    def needs_both_logits(self, is_sampling: bool) -> bool:
        """Whether the LM head must run on each pass. If it is affine, the default mix can use hidden states instead."""
        if is_sampling and self.guidance and self.guidance.plausibility:
            return True
        if (uncond := self.guiding_step.uncond) is None:
            return self.is_mix_only
        runner = self.cond.runner
        return overrides(self.guidance, "mix") or uncond.runner is not runner or not runner.has_affine_head

    @property
    def missing_targets(self) -> Tensor:
        """[t] bool: the targets that the unconditional input lacks, such as cut prompt tokens. They stay unguided."""
        weak = self.uncond or self.cond
        return self.cond.targets + weak.offset != weak.targets

    def logits(self, tokenizer_size: int | None, lm_head: Callable[[QueuedPass], Tensor] = QueuedPass.logits) -> Tensor:
        """[t, V] float32: the guided logits, from both passes' logits. For `tokenizer_size`, see `logit_chunks`."""
        guided = cond = lm_head(self.cond)
        if self.uncond:
            guided = self._mix(cond, _fit_vocabulary(lm_head(self.uncond), cond))
        elif self.reused_step and self.reused_step.uncond:
            old_cond = lm_head(self.reused_step.cond)
            difference = _difference(old_cond, _fit_vocabulary(lm_head(self.reused_step.uncond), old_cond))
            guided = self._mix(cond, cond - difference[upload(self.indices_in_reused_step, cond.device)])
        elif self.is_mix_only:
            guided = self._mix(cond, None)
        if not tokenizer_size:
            return guided
        cut = guided
        if self.guidance and self.guidance.plausibility:
            implausible = _implausible(cond, self.guidance.plausibility, self.cond.runner.mask_id, tokenizer_size)
            cut = guided.masked_fill(implausible, -inf)
        if (forbidden := self.query.forbidden_tokens(slice(None), cond.device)) is not None:
            for wider in (guided, cond):  # the constraint wins over a cut, or a `mix`, that leaves it no token
                cut = wider.where((cut.isneginf() | forbidden).all(-1, keepdim=True), cut)
        return cut

    def _mix(self, cond: Tensor, weak: Tensor | None) -> Tensor:
        assert self.guidance
        if weak is None or overrides(self.guidance, "mix"):
            view = partial(self.query.view, self.guidance, self.cond, self.state)
            guided, self.final_state = user_code.mix(self.guidance, cond, weak, self.scale, view)
        else:
            guided = default_mix(cond, weak, self.scale)
        return _unguided_where(self.missing_targets, cond, guided)


class Cost(NamedTuple):
    """The cost of guided predictions. Guidances that share passes are each charged what they would cost alone."""

    passes: int = 0  # function evaluations
    tokens: int = 0  # the number of tokens that go through the network
    seconds: float = 0.0
    guided: int = 0  # predictions that the guidance acted on

    @classmethod
    def of(cls, steps: Collection[GuidedPasses], seconds_per_token: float = 0) -> "Cost":
        passes = {each for step in steps for each in step.passes}
        tokens = sum(each.tokens for each in passes)
        return cls(len(passes), tokens, tokens * seconds_per_token, sum(step.is_guided for step in steps))

    def __add__(self, other: Any) -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def _fit_vocabulary(weak: Tensor, cond: Tensor) -> Tensor:
    """Cut or pad a weak model's logits to the main model's vocabulary size. Padded ids stay unguided."""
    weak = weak.to(cond.device)[:, : cond.shape[1]]
    return torch.cat([weak, cond[:, weak.shape[1] :]], dim=1)


def _difference(cond: Tensor, weak: Tensor) -> Tensor:
    """C - U, and 0 where either logit is -inf."""
    return (cond - weak).masked_fill_(cond.isneginf() | weak.isneginf(), 0)


def _unguided_where(is_missing: Tensor, cond: Tensor, guided: Tensor) -> Tensor:
    return torch.where(upload(is_missing, cond.device)[:, None], cond, guided) if is_missing.any() else guided


def _mix_hidden_states(predictions: Sequence[GuidedPasses], chunk: list[Piece]) -> Tensor:
    """The default mix of a chunk's hidden states. The number of operations does not grow with the batch size."""
    pieces = [(piece, predictions[piece.group]) for piece in chunk]
    cond = join([piece.of(each.cond.rows) for piece, each in pieces]).float()
    if any(each.reused_step for _, each in pieces):
        weak = cond - _reused_differences(pieces)
    elif any(each.uncond for _, each in pieces):
        weak = join([piece.of((each.uncond or each.cond).rows) for piece, each in pieces]).float()
    else:
        return cond
    scales = torch.tensor([each.scale for piece, each in pieces for _ in range(piece.size)], dtype=torch.float32)
    guided = default_mix(cond, weak, upload(scales, cond.device)[:, None])
    return _unguided_where(join([piece.of(each.missing_targets) for piece, each in pieces]), cond, guided)


def _reused_differences(pieces: list[tuple[Piece, GuidedPasses]]) -> Tensor:
    """C - U for each of a chunk's rows, from the last step at which its unconditional pass ran."""
    sources = [each.guiding_step for _, each in pieces]
    cond = join([source.cond.rows for source in sources]).float()
    weak = join([(source.uncond or source.cond).rows for source in sources]).float()
    starts = [0, *accumulate(len(source.cond.rows) for source in sources)]
    rows = join([starts[i] + piece.of(each.indices_in_reused_step) for i, (piece, each) in enumerate(pieces)])
    return _difference(cond, weak)[upload(rows, cond.device)]


def logit_chunks(
    runner: Runner, predictions: Sequence[GuidedPasses], tokenizer_size: int | None = None
) -> Iterator[tuple[list[Piece], Tensor]]:
    """Yield the guided logits [rows, V] in chunks, each with the pieces of the predictions' targets that it covers.

    Each prediction's pieces come in order. Pass `tokenizer_size` only if tokens will be chosen from the logits: it
    turns on the plausibility cut, which must not affect likelihoods.
    """
    needs_logits = [prediction.needs_both_logits(tokenizer_size is not None) for prediction in predictions]
    sizes = [0 if needs_logits[i] else len(each.cond.rows) for i, each in enumerate(predictions)]
    for chunk in runner.chunks(sizes):
        yield chunk, runner.head(_mix_hidden_states(predictions, chunk))
    lm_head = lru_cache(CACHED_LOGITS)(QueuedPass.logits)
    for i in (i for i in range(len(predictions)) if needs_logits[i]):
        # Mix all positions at once, since a user's `mix` may compare them. Then cut the usual pieces, so that
        # seeded noise stays the same.
        logits = predictions[i].logits(tokenizer_size, lm_head)
        for (piece,) in runner.chunks([len(logits)]):
            yield [piece._replace(group=i)], piece.of(logits)


def _implausible(cond: Tensor, plausibility: float, mask_id: int, tokenizer_size: int) -> Tensor:
    """[t, V] bool: the tokens to exclude. The best valid token always stays, even if the mask is far more likely."""
    floor = torch.minimum(cond.amax(-1) + log(plausibility), valid_logits(cond, mask_id, tokenizer_size).amax(-1))
    return cond < floor[:, None]


def valid_logits(logits: Tensor, mask_id: int, tokenizer_size: int) -> Tensor:
    """A copy of the logits that excludes the mask token and any ids beyond the tokenizer's vocabulary."""
    allowed = logits[:, :tokenizer_size].clone()
    allowed[:, mask_id : mask_id + 1] = -inf
    return allowed
