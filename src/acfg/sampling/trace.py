"""Records an answer's denoising, for log-probabilities or a trace and its page. This never changes a token."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from html import escape
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acfg.method import confidence
from acfg.method.mixing import GuidedPasses, valid_logits
from acfg.models.model import Model
from acfg.models.runner import Pass
from acfg.pages import render
from acfg.sampling.prediction import DRAWN_DOUBT, TOKEN, Prediction, draw_candidates
from acfg.settings import Settings
from acfg.util.writing import check_writable, write_text

FORMAT_VERSION = 1  # of the page's data, which are the classes below. Fields may be added, but never renamed
PAGE_START = re.compile(rb"(?s)\Z|<!doctype html>.*<title>acfg trace</title>")
FRAME_STYLE = "width: 100%; height: 50rem; border: 0; background: white"


@dataclass(frozen=True)
class Choice:
    """A position that a step unmasked or edited, or would have without guidance."""

    position: int
    token: int
    confidence: float
    revealed: bool
    unguided_token: int  # without guidance, from the same state and random numbers
    unguided_confidence: float
    unguided_revealed: bool | None  # None if unknown, because the sampler chose its positions without `choose`


@dataclass(frozen=True)
class TraceStep:
    """What the model saw and chose at one step."""

    confidence: list[float]  # at every position, before the step: the largest unguided probability, or 0 if not read
    mean_confidence: float  # over the answer's positions
    min_confidence: float
    scale: float  # 0 if the step was unguided
    remasked: list[int]  # in the unconditional pass only
    choices: list[Choice]
    masked_again: list[int] = field(default_factory=list)  # by the sampler
    replaced: list[int] = field(default_factory=list)  # positions that held another token before
    inserted: list[int] = field(default_factory=list)  # new masks, at positions that earlier steps lacked
    fork: int = 0  # the canvas that took this step: 0 is the original, and forks count up from 1


@dataclass(frozen=True)
class Trace:
    """The record of one answer's denoising, from `trace=True`. Positions count from the start of the prompt."""

    ids: list[int]  # before the first step
    answer: tuple[int, int]  # its start and stop
    mask_id: int
    guidance: str
    steps: list[TraceStep] = field(default_factory=list)
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each id; part of a character is like \xe5
    model: str = ""
    sampler: str = "default"
    fork: int = 0  # the fork that became the answer. `steps` includes its ancestors' steps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page that steps through it."""
        save_page([self], Path(path))

    def _repr_html_(self) -> str:
        # Use an iframe, so that several traces in one notebook do not share styles and elements.
        page = escape(_render_page([self]))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="{FRAME_STYLE}"></iframe>'


def check_replaceable(path: Path) -> None:
    """Raise unless the path is new, an empty file or an earlier trace page."""
    check_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            if PAGE_START.match(file.read(2000)):
                return
    if path.exists():
        raise ValueError(f"{path} exists and is not a trace page, so it is not replaced: name another file")


def save_page(traces: list[Trace], path: Path) -> None:
    check_replaceable(path)
    write_text(path, _render_page(traces))


def _render_page(traces: list[Trace]) -> str:
    return render("trace.html", data={"format_version": FORMAT_VERSION, "traces": list(map(asdict, traces))})


class TokenLogprobs(NamedTuple):
    """A token's log-probability at the step that wrote it. For the server, it is that before temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the most likely tokens at its position
    step: int


GIVEN = TokenLogprobs(-1, 0.0, [], 0)  # for a token of an infilled text that no step wrote


@dataclass
class History:
    """The record of one canvas. A fork gets a shallow copy, so fields are replaced and never changed in place."""

    first_ids: list[int]  # before the first step
    span: slice
    settings: Settings
    top_logprobs: int | None  # set by the server
    fork: int = 0  # the canvas's number: 0 is the original
    steps: tuple[TraceStep, ...] = ()
    logprobs: Mapping[int, TokenLogprobs] = field(default_factory=dict)  # by position
    source: Prediction | None = None  # the prediction that the next writes are based on
    rows: Mapping[int, int] = field(default_factory=dict)  # position -> its index in `source`
    unguided: Prediction | None = None  # `source` without guidance, sampled with the same random numbers

    def begin_step(self, p: Prediction) -> None:
        if p._passes:
            self.source, self.rows = p, {position: row for row, position in enumerate(p.positions.tolist())}
            if self.settings.trace:
                self._trace_step(p, p._passes)

    @torch.no_grad()
    def _trace_step(self, p: Prediction, passes: GuidedPasses) -> None:
        cond, weak, runner = passes.cond, passes.guiding_step.uncond, passes.cond.runner
        alone = GuidedPasses(passes.query, cond)
        self.unguided = Prediction(p._model, p._settings, p._ids, p.positions, p._seed, alone)
        draw_candidates(p._model, [self.unguided])
        # Run a separate pass: reading every position in the step's own pass would change what a cache recomputes.
        ids = cond.ids if runner.is_causal else p._ids  # after a causal prefix, the step's block must be the last
        noise = cond.noise and replace(cond.noise, prefixes=[])
        (rows,) = runner.trunk([Pass(ids, torch.arange(len(ids)), grid=cond.grid, noise=noise)])
        doubt = torch.cat([confidence.max_doubt(runner.head(part)) for part in rows.split(runner.head_rows)])
        measured = _rounded(doubt.cpu().neg().sigmoid())
        answer, confidences = measured[self.span], measured + [0.0] * (len(p._ids) - len(ids))
        hidden = _hidden_positions(cond.ids.tolist(), weak.ids.tolist(), weak.offset, runner.mask_id) if weak else []
        scale = passes.scale if weak or passes.is_mix_only else 0
        self.steps += (TraceStep(confidences, fmean(answer), min(answer), scale, hidden, [], fork=self.fork),)

    def find_source(self, ids: Tensor, predictions: Sequence[Prediction]) -> None:
        """Another fork may have a prediction for exactly these ids, as a draft in speculative sampling does."""
        same = next((p for p in predictions if p._ids.equal(ids)), None)
        if same and not (self.source and self.source._ids.equal(ids)):
            self.begin_step(same)

    def write(self, before: list[int], tokens: dict[int, int], redrawn: Mapping[int, list[float]], step: int) -> None:
        """Record that `tokens` (position -> id) are being written. `redrawn` has any replaced candidates."""
        if self.settings.logprobs or self.top_logprobs is not None:
            new = {at: self._logprobs(at, token, redrawn.get(at), step) for at, token in tokens.items()}
            self.logprobs = {**self.logprobs, **new}
        if self.steps:
            self.steps = (*self.steps[:-1], self._with_writes(self.steps[-1], before, tokens))
        elif self.settings.trace:
            self.first_ids = [tokens.get(at, token) for at, token in enumerate(self.first_ids)]

    def trace(self, model: Model, guidance: str, sampler: str) -> Trace:
        ids, span, steps = list(self.first_ids), (self.span.start, self.span.stop), list(self.steps)
        chosen = {token for step in steps for each in step.choices for token in (each.token, each.unguided_token)}
        pieces = {token: model.tokenizer.piece(token) for token in {*ids, *chosen}}
        return Trace(ids, span, model.mask_id, guidance, steps, pieces, model.name, sampler, self.fork)

    def _logprobs(self, position: int, token: int, redrawn: list[float] | None, step: int) -> TokenLogprobs:
        p, row = self.source, self.rows.get(position)
        if p is None or row is None or token == p._model.mask_id:  # the sampler wrote it without a prediction
            return TokenLogprobs(token, 0.0, [], step)
        if self.top_logprobs is None:
            if token == (candidate := redrawn or p._rows[row])[TOKEN]:
                return TokenLogprobs(token, -float(np.logaddexp(0, candidate[DRAWN_DOUBT])), [], step)
            values = p._drawing_logits(row).log_softmax(-1)
            return TokenLogprobs(token, float(values[token]) if token < len(values) else -np.inf, [], step)
        values = p.logits[row, None].log_softmax(-1)
        allowed = valid_logits(values, p._model.mask_id, len(p._model.tokenizer))[0]
        best, tokens = allowed.topk(min(self.top_logprobs, len(allowed) - 1))
        top = list(zip(tokens.tolist(), best.tolist(), strict=True))
        return TokenLogprobs(token, float(values[0, token]), top, step)

    def _with_writes(self, step: TraceStep, before: list[int], tokens: dict[int, int]) -> TraceStep:
        p, unguided = self.source, self.unguided
        assert p and p._passes and unguided
        mask_id = p._model.mask_id
        changed = {at: token for at, token in tokens.items() if token != before[at]}
        written = {at: token for at, token in changed.items() if token != mask_id}
        # Which positions unguided decoding would have written is known only if the sampler wrote those of `choose`.
        unguided_writes = None if p._passes.is_guided else set(written)
        if p._choice and {self.rows.get(at) for at in tokens} == set(p._choice[2]):
            rows = unguided.choose(*p._choice[:2]).tolist()
            unguided_writes = {at for at, row in self.rows.items() if row in rows}

        choices = {choice.position: choice for choice in step.choices}
        for at in written.keys() | ((unguided_writes or set()) - choices.keys()):
            is_unguided_write = None if unguided_writes is None else at in unguided_writes
            if (row := self.rows.get(at)) is None:  # the sampler wrote it without a prediction
                choices[at] = Choice(at, written[at], 1.0, True, written[at], 1.0, is_unguided_write)
                continue
            token = written.get(at, int(p.tokens[row]))
            probability = p.confidence[row] if token == p.tokens[row] else p.logits[row].softmax(-1)[token].cpu()
            guided_p, unguided_p = _rounded(torch.stack([probability, unguided.confidence[row]]))
            other = int(unguided.tokens[row]) if p._passes.is_guided else token
            choices[at] = Choice(at, token, guided_p, at in written, other, unguided_p, is_unguided_write)
        return replace(
            step,
            choices=[choices[at] for at in sorted(choices)],
            masked_again=sorted((changed.keys() | set(step.masked_again)) - written.keys()),
            replaced=sorted({*step.replaced, *(at for at in written if before[at] != mask_id)}),
        )

    def insert(self, position: int, count: int, mask_id: int) -> None:
        """Shift the recorded positions after an insert, so that all steps of a trace use the same positions."""

        def moved(at: int) -> int:
            return at + count * (at >= position)

        def moved_step(step: TraceStep) -> TraceStep:
            lists = ("remasked", "masked_again", "replaced", "inserted")
            return replace(
                step,
                confidence=step.confidence[:position] + [0.0] * count + step.confidence[position:],
                choices=[replace(choice, position=moved(choice.position)) for choice in step.choices],
                **{name: list(map(moved, getattr(step, name))) for name in lists},  # type: ignore[arg-type]
            )

        self.first_ids = self.first_ids[:position] + [mask_id] * count + self.first_ids[position:]
        self.span = slice(self.span.start, max(self.span.stop, position) + count)
        self.rows = {moved(at): row for at, row in self.rows.items()}
        self.logprobs = {moved(at): each for at, each in self.logprobs.items()}
        if self.steps:
            *earlier, last = map(moved_step, self.steps)
            inserted = sorted([*last.inserted, *range(position, position + count)])
            self.steps = (*earlier, replace(last, inserted=inserted))


def _hidden_positions(ids: list[int], weak: list[int], offset: int, mask_id: int) -> list[int]:
    """The positions whose tokens the unconditional pass lacks, because they were masked, replaced or cut."""
    moved = {position - offset: token for position, token in enumerate(weak)}
    if ids[0] == weak[0]:  # such as a BOS, which stays in front
        moved[0] = moved.pop(-offset)
    return [position for position, token in enumerate(ids) if token not in (mask_id, moved.get(position))]


def _rounded(probabilities: Tensor) -> list[float]:
    return [round(value, 5) for value in probabilities.tolist()]
