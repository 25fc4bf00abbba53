"""Fills a sequence's trace. It only watches: a traced run gives the tokens of an untraced one."""

from statistics import fmean
from typing import NamedTuple

import torch

from acfg.method import confidence
from acfg.method.prediction import Prediction
from acfg.method.query import Query
from acfg.models import Pass, Runner
from acfg.sampling import reveal
from acfg.sampling.reveal import Candidate
from acfg.sampling.sequence import Denoising
from acfg.sampling.trace import Choice, TraceStep, spell


class Observed(NamedTuple):
    confidence: list[float]
    scale: float
    remasked: list[int]
    unguided: list[Candidate]  # from the step's own conditional pass and random numbers


def observe(runner: Runner, sequence: Denoising, query: Query, prediction: Prediction) -> Observed:
    # A pass of its own: reading every position from the step's would change what a cache recomputes.
    (rows,) = runner.trunk([Pass(sequence.ids, torch.arange(len(sequence.ids)), grid=query.grid)])
    doubt = torch.cat([confidence.max_doubt(runner.head(part)) for part in rows.split(runner.head_rows)])
    (unguided,) = reveal.candidates_for(runner, [sequence], [Prediction(prediction.cond)], [query.seed])
    if (weak := prediction.steered_by.uncond) is None:
        return Observed(_probabilities(doubt.tolist()), 0, [], unguided)
    remasked = _unseen(query.ids.tolist(), weak.ids.tolist(), weak.offset, runner.mask_id)
    return Observed(_probabilities(doubt.tolist()), prediction.scale, remasked, unguided)


def _unseen(ids: list[int], weak: list[int], offset: int, mask_id: int) -> list[int]:
    """The positions whose tokens the weak pass lacks, because they were masked, replaced or cut."""
    moved = {position - offset: token for position, token in enumerate(weak)}
    if ids[0] == weak[0]:  # such as a BOS, which stays in front
        moved[0] = moved.pop(-offset)
    return [position for position, token in enumerate(ids) if token not in (mask_id, moved.get(position))]


def record(sequence: Denoising, seen: Observed, candidates: list[Candidate], chosen: dict[int, int]) -> None:
    trace, choices = sequence.trace, []
    assert trace
    instead = reveal.written(sequence, seen.unguided)
    for at, ours, theirs in zip(sequence.targets, candidates, seen.unguided, strict=True):
        if at not in chosen and at not in instead:
            continue
        sure, unguided_sure = _probabilities([ours.doubt, theirs.doubt])
        choices.append(Choice(at, ours.token, sure, at in chosen, theirs.token, unguided_sure, at in instead))
        spell(trace, sequence.tokenizer, [ours.token, theirs.token])
    answer = seen.confidence[sequence.answer]
    trace.steps.append(TraceStep(seen.confidence, fmean(answer), min(answer), seen.scale, seen.remasked, choices))


def _probabilities(doubts: list[float]) -> list[float]:
    return [round(value, 5) for value in torch.tensor(doubts).neg().sigmoid().tolist()]
