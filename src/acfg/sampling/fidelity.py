"""Measures how far an approximation's predictions are from the exact algorithm's, and how fast each speed preset is.

The approximation is forced to write the exact run's tokens, so that both predict the same masks from the same text.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from torch import Tensor

from acfg.method.algorithm import is_on
from acfg.method.guidance import Guidance, Prompt
from acfg.models.model import Model
from acfg.sampling.canvas import Canvas
from acfg.sampling.generation import checked_layout, stream
from acfg.sampling.prediction import Prediction
from acfg.sampling.prompts import Layout
from acfg.sampling.samplers.default import Loop, default
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.settings import SPEEDS, Settings

Mode = tuple[Guidance | None, Settings]
NO_EFFECT = "the KL error is measured relative to the guidance's effect, and {} has none on these prompts"


class ExactStep(NamedTuple):
    """One denoising step of the exact run."""

    positions: Tensor  # [t] the positions that it predicted
    scheduled: int  # how many of them the schedule said to unmask
    tokens: dict[int, int]  # what it wrote: position -> id
    # Computes the guided and unguided logits [t, V] on demand, to save memory. None for a step that is not compared.
    logits: Callable[[], tuple[Tensor, Tensor]] | None


@dataclass
class Distances:
    """The measurements of one mode on one prompt. The first three have a value for each predicted mask at each step."""

    kl: list[float] = field(default_factory=list)  # from the exact prediction, in nats
    unguided_kl: list[float] = field(default_factory=list)  # the KL of the unguided prediction from the exact one
    same_top: list[bool] = field(default_factory=list)  # is the most likely token the same as in the exact run?
    same_written: list[bool] = field(default_factory=list)  # for each token it chose: does the exact answer have it?
    counts: list[int] = field(default_factory=list)  # how many tokens each step chose


@dataclass(frozen=True)
class Fidelity:
    kl: float
    share: float | None  # the relative KL error: `kl` divided by the unguided KL. None if guidance changes nothing
    share_stderr: float | None  # over prompts; None for a single one
    same_top: float
    same_written: float
    tokens_a_step: float

    @classmethod
    def over(cls, prompts: Sequence[Distances]) -> "Fidelity":
        kls, unguided_kls = [fmean(each.kl) for each in prompts], [fmean(each.unguided_kl) for each in prompts]
        share = stderr = None
        if mean_unguided := fmean(unguided_kls):
            share = fmean(kls) / mean_unguided
            if len(prompts) > 1:  # the delta method, for a ratio of means
                residuals = [kl - share * own for kl, own in zip(kls, unguided_kls, strict=True)]
                stderr = stdev(residuals) / len(prompts) ** 0.5 / mean_unguided
        same_top = [same for each in prompts for same in each.same_top]
        written = [same for each in prompts for same in each.same_written]
        counts = [count for each in prompts for count in each.counts]
        return cls(fmean(kls), share, stderr, fmean(same_top), fmean(written or [0]), fmean(counts))


def exact_steps(model: Model, layout: Layout, mode: Mode) -> list[ExactStep]:
    """Run the default sampler, and record its steps."""
    steps = []

    def recording(x: Canvas) -> Loop:
        loop: Any = default(x)
        request = next(loop)
        while request:
            p = yield request
            try:
                request = loop.send(p)
            except StopIteration:
                request = None
            tokens = {at: int(x.ids[at]) for at in p.positions.tolist() if x.ids[at] != p._ids[at]}
            steps.append(ExactStep(p.positions, p._choice[0] if p._choice else 0, tokens, partial(_both_logits, p)))
        return x

    _run(model, layout, mode, recording)
    return steps


def _both_logits(p: Prediction) -> tuple[Tensor, Tensor]:
    """The guided and unguided logits, without the plausibility cut, which would make the KL infinite."""
    return p._logits(), p._logits(is_guided=False)


def follow(model: Model, layout: Layout, modes: Mapping[str, Mode], exact: list[ExactStep]) -> dict[str, Distances]:
    """Run each mode along the exact run, and measure it. The modes must have the same blocks and stop settings."""
    found = {name: Distances() for name in modes}
    for name, mode in modes.items():
        _run(model, layout, mode, partial(_following_sampler, exact=exact, found=found[name]))
    return found


def _following_sampler(x: Canvas, exact: list[ExactStep], found: Distances) -> Loop:
    answer = {at: token for step in exact for at, token in step.tokens.items()}
    steps: Iterator[ExactStep] = iter(exact)
    for step in steps:
        if not (step.logits or x.settings.reuse_setting):  # no later step depends on this one's prediction
            x.write(list(step.tokens), list(step.tokens.values()))
            continue
        p = yield x.predict(step.positions)
        chosen = p.choose(step.scheduled)
        if step.logits:
            (guided, unguided), logits = step.logits(), p._logits()
            found.kl += kl_by_row(guided, logits).tolist()
            found.unguided_kl += kl_by_row(guided, unguided).tolist()
            found.same_top += (logits.argmax(-1) == guided.argmax(-1)).tolist()
        found.counts.append(len(chosen))
        # An answer that stops early leaves masks, so not every choice can be judged.
        own = zip(p.positions[chosen].tolist(), p.tokens[chosen].tolist(), strict=True)
        found.same_written += [answer[at] == token for at, token in own if at in answer]
        # If this mode would unmask n tokens, write the exact run's next n instead. On a block diffusion model the
        # exact run's steps vary in size too, so write just one step's tokens.
        tokens = step.tokens
        while len(tokens) < len(chosen) and not x.is_blockwise and (later := next(steps, None)):
            tokens = tokens | later.tokens
        x.write(list(tokens), list(tokens.values()))
    return x


def _run(model: Model, layout: Layout, mode: Mode, sampler: Callable[[Canvas], Loop]) -> None:
    guidance, settings = mode
    list(Scheduler(model).run([(None, Denoising(model, layout, guidance, replace(settings, sampler=sampler)))]))


def kl_by_row(truth: Tensor, guess: Tensor) -> Tensor:
    """KL(truth || guess) for each row [t] of two sets of logits [t, V]."""
    truth, guess = truth.log_softmax(-1), guess.log_softmax(-1)
    return (truth.exp() * (truth - guess)).masked_fill_(truth.isneginf(), 0).sum(-1)


def measure(
    model: Model, prompts: Sequence[Prompt], guidance: Guidance | None, options: Any, batch: Any, rounds: int, show: Any
) -> list[dict[str, Any]]:
    """A row for each speed preset, as `acfg speed --json` prints it. `options` are the settings that they share."""
    if not is_on(guidance, None):
        raise ValueError(NO_EFFECT.format(guidance or "`none`"))
    modes = {speed: (guidance, Settings.of({**options, "speed": speed})) for speed in SPEEDS}
    layouts = [checked_layout(model, i, prompt, None, *modes["fast"]) for i, prompt in enumerate(prompts)]
    exact = modes.pop("exact")
    parts, runs, counts = len(prompts) * (1 + rounds), [], []

    for i, layout in enumerate(layouts):  # this also warms the device up
        show(f"fidelity on prompt {i + 1} of {len(prompts)}", i / parts)
        runs.append(follow(model, layout, modes, steps := exact_steps(model, layout, exact)))
        counts += [len(step.tokens) for step in steps]
    fidelities = {speed: Fidelity.over([run[speed] for run in runs]) for speed in modes}
    fidelities["exact"] = Fidelity(0, 0, None, same_top=1, same_written=1, tokens_a_step=fmean(counts))
    if fidelities["fast"].share is None:
        raise ValueError(NO_EFFECT.format(guidance))

    rates: dict[str, list[float]] = {speed: [] for speed in SPEEDS}
    for i in range(rounds):  # interleave the presets, so that changes in the machine's load affect them all equally
        show(f"timing, round {i + 1} of {rounds}", len(prompts) * (1 + i) / parts)
        for speed in SPEEDS:
            settings: dict[str, Any] = {**batch, **options, "speed": speed}
            started = time.perf_counter()
            tokens = sum(len(step.revealed) for step in stream(model, prompts, guidance, **settings))
            rates[speed].append(tokens / (time.perf_counter() - started))
    return [{"speed": each, "tokens_a_second": median(rates[each])} | asdict(fidelities[each]) for each in SPEEDS]
