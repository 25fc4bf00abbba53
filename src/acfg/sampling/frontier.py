"""Measures the throughput and the error of each speed preset, on a user's own model and prompts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from acfg.method.algorithm import is_on
from acfg.method.guidance import Guidance, Prompt
from acfg.models import Model
from acfg.sampling.fidelity import Fidelity, exact_steps, follow
from acfg.sampling.generation import checked_layout, stream
from acfg.settings import SPEEDS, Settings

NO_EFFECT = "the KL error is measured relative to the guidance's effect, and {} has none on these prompts"


@dataclass(frozen=True)
class Point:
    speed: str
    tokens_a_second: float
    fidelity: Fidelity


def measure(
    model: Model,
    prompts: Sequence[Prompt],
    guidance: Guidance | None,
    options: Mapping[str, Any],
    batch: Mapping[str, Any],
    rounds: int,
    show: Callable[[str, float], None],
) -> list[Point]:
    """Measure every speed preset. `options` are the settings that they share, and `show` reports the progress."""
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
    return [Point(speed, median(rates[speed]), fidelities[speed]) for speed in SPEEDS]


def recommend(points: Sequence[Point], tolerance: float) -> Point:
    """The fastest preset whose relative KL error is within the tolerance. `exact` always qualifies."""
    close = [point for point in points if (point.fidelity.share or 0) <= tolerance]
    return max(close, key=lambda point: point.tokens_a_second)
