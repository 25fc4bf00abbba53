"""How far an approximation's predictions lie from the exact algorithm's.

It is made to follow the exact run's tokens, so that both predict the same masks from the same text.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.method.cost import Cost
from acfg.method.guidance import Guidance
from acfg.method.planner import predict_each
from acfg.method.prediction import Prediction, logit_chunks
from acfg.models import Model, runner_of
from acfg.models.pool import Pool
from acfg.sampling import reveal
from acfg.sampling.prompts import Canvas
from acfg.sampling.sequence import Denoising
from acfg.settings import Settings
from acfg.util.batching import join

Mode = tuple[Guidance | None, Settings]


class ExactStep(NamedTuple):
    tokens: dict[int, int]  # what it revealed: position -> id
    guided: Tensor  # [t, V] logits at the block's masks
    unguided: Tensor


@dataclass
class Distances:
    """Of one mode on one prompt. The first three have a value for each mask of the block at each of its steps."""

    kl: list[float] = field(default_factory=list)  # from the exact prediction, in nats
    yardstick: list[float] = field(default_factory=list)  # the same for no guidance
    same_top: list[bool] = field(default_factory=list)
    same_written: list[bool] = field(default_factory=list)  # for each token it chose: does the exact answer have it?
    counts: list[int] = field(default_factory=list)  # of the tokens that each step chose


@dataclass(frozen=True)
class Fidelity:
    kl: float
    share: float | None  # of no guidance's KL; None where the guidance changes nothing
    share_stderr: float | None  # over prompts; None for a single one
    same_top: float
    same_written: float
    tokens_a_step: float

    @classmethod
    def over(cls, prompts: Sequence[Distances]) -> "Fidelity":
        kls, yardsticks = [fmean(each.kl) for each in prompts], [fmean(each.yardstick) for each in prompts]
        share = stderr = None
        if yardstick := fmean(yardsticks):
            share = fmean(kls) / yardstick
            if len(prompts) > 1:  # the delta method, for a ratio of means
                residuals = [kl - share * own for kl, own in zip(kls, yardsticks, strict=True)]
                stderr = stdev(residuals) / len(prompts) ** 0.5 / yardstick
        same_top = [same for each in prompts for same in each.same_top]
        written = [same for each in prompts for same in each.same_written]
        counts = [count for each in prompts for count in each.counts]
        return cls(fmean(kls), share, stderr, fmean(same_top), fmean(written or [0]), fmean(counts))


@torch.inference_mode()
def exact_run(model: Model, canvas: Canvas, mode: Mode) -> Iterator[tuple[dict[int, int], Prediction]]:
    """Each step's tokens, and the prediction that they were chosen from."""
    sequence = Denoising(model, canvas, *mode)
    sequence.begin(Pool())
    while not sequence.result:
        prediction, tokens = _step(model, sequence)
        yield tokens, prediction
        sequence.reveal(tokens, Cost())


@torch.inference_mode()
def exact_steps(model: Model, canvas: Canvas, mode: Mode) -> Iterator[ExactStep]:
    for tokens, prediction in exact_run(model, canvas, mode):
        yield ExactStep(tokens, _logits(prediction), _logits(Prediction(prediction.cond)))


class _Follower:
    def __init__(self, model: Model, canvas: Canvas, mode: Mode, pool: Pool) -> None:
        self.model, self.sequence = model, Denoising(model, canvas, *mode)
        self.sequence.begin(pool)
        self.distances = Distances()
        self.chosen: list[tuple[int, int]] = []
        # Where its step would reveal n tokens, it takes the exact run's next n instead. On a block diffusion model the
        # exact run has steps of any size, so it takes one of those.
        self.taken: dict[int, int] = {}

    def follow(self, exact: ExactStep) -> None:
        if not self.taken:
            prediction, tokens = _step(self.model, self.sequence)
            logits, found = _logits(prediction), self.distances
            found.kl += _kl(exact.guided, logits)
            found.yardstick += _kl(exact.guided, exact.unguided)
            found.same_top += (logits.argmax(-1) == exact.guided.argmax(-1)).tolist()
            found.counts.append(len(tokens))
            self.chosen += tokens.items()
        self.taken |= exact.tokens
        if self.sequence.grid or len(self.taken) >= self.distances.counts[-1]:
            self.sequence.reveal(self.taken, Cost())
            self.taken = {}


@torch.inference_mode()
def follow(model: Model, canvas: Canvas, modes: Mapping[str, Mode], exact: Iterable[ExactStep]) -> dict[str, Distances]:
    """The modes must have the exact run's blocks and stops."""
    pool, answer = runner_of(model).lasting_pool or Pool(), {}
    followers = {name: _Follower(model, canvas, mode, pool) for name, mode in modes.items()}
    try:
        for step in exact:
            answer.update(step.tokens)
            for follower in followers.values():
                follower.follow(step)
    finally:
        for follower in followers.values():
            follower.sequence.pause()
    for follower in followers.values():
        # An answer that stops early leaves masks, so not every choice can be judged.
        follower.distances.same_written = [answer[at] == token for at, token in follower.chosen if at in answer]
    return {name: follower.distances for name, follower in followers.items()}


def _step(model: Model, sequence: Denoising) -> tuple[Prediction, dict[int, int]]:
    """The sequence's next prediction, and what it would reveal."""
    runner, query = runner_of(model), sequence.next_query()
    prediction = sequence.shortcuts.complete(query, predict_each(runner, [query])[0])
    (candidates,) = reveal.candidates_for(runner, [sequence], [prediction], [query.seed])
    return prediction, reveal.written(sequence, candidates)


def _logits(prediction: Prediction) -> Tensor:
    """Without a plausibility cut, which would make the KL infinite."""
    return join([logits for _, logits in logit_chunks(prediction.cond.runner, [prediction])])


def _kl(truth: Tensor, guess: Tensor) -> list[float]:
    """For each row of logits [t, V]."""
    truth, guess = truth.log_softmax(-1), guess.log_softmax(-1)
    return (truth.exp() * (truth - guess)).masked_fill_(truth.isneginf(), 0).sum(-1).tolist()
