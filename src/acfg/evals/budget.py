"""Counts the forward passes and tokens that answering will take, from the tokenizer and the data alone.

`estimate_run` is for `--dry-run`. It tokenizes every prompt and lists every input, which is exact but slow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

from acfg.evals.answering import Answerer, Guidances
from acfg.evals.arms import Arm, by_task
from acfg.evals.checking import Checker
from acfg.evals.labels import sampler_label
from acfg.evals.spec import Spec
from acfg.evals.tasks.task import Request, Task, naming_item
from acfg.evals.tuning import tuning_ids
from acfg.method.algorithm import count_passes, weak_passes
from acfg.method.guidance import is_built_in
from acfg.models import runner_of
from acfg.sampling.caches import SequenceCaches
from acfg.sampling.plan import Plan, plan_answer, plan_as_scored, weak_length
from acfg.sampling.prompts import Layout
from acfg.settings import Settings


class Budget(NamedTuple):
    task: str
    items: int
    passes: int
    tokens: int  # tokens that go through the network
    is_bound: bool  # whether the counts are upper bounds: early stops and shared steps lower them


class _Step(NamedTuple):
    settings: Settings
    block: slice
    step: int  # within the block


class _Input(NamedTuple):
    layout: Layout
    kind: str  # of its request
    progress: float
    copies: int
    at: _Step | None = None  # in generation


def _groups_sharing_inputs(kind: str, guidances: Guidances) -> list[Guidances]:
    """Group the guidances that share inputs: all of them in scoring, and none in generation."""
    return [[guidance] for guidance in guidances] if kind == "generation" else [guidances]


def passes_per_input(kind: str, guidances: Guidances) -> int:
    return sum(map(count_passes, _groups_sharing_inputs(kind, guidances)))


def first_setting_of_each(arms: Sequence[Arm]) -> Guidances:
    """The first setting of each method. It stands in for the winner until tuning has chosen one."""
    return [*{arm.record["method"]: arm.guidance for arm in reversed(arms)}.values()]


def rough_test_tokens(answerer: Answerer, test: Task, arms: Sequence[Arm]) -> int:
    """Check the test items, and return about how many tokens they will take once tuning has chosen the settings."""
    checker, guidances, tokens = Checker(answerer), [arm.guidance for arm in arms], 0
    for item in test.items:
        with naming_item(test, item):
            tokens += sum(checker.rough_tokens(item.requests, guidances))
    return tokens * passes_per_input(arms[0].task.items[0].requests[0].kind, first_setting_of_each(arms))


def estimate_run(answerer: Answerer, arms: Sequence[Arm], spec: Spec) -> Iterator[Budget]:
    """Count each task's work. With tuning first, the whole grid runs only on the tuning items."""
    tuning = tuning_ids(arms, spec)
    for task, own in by_task(arms).items():
        first, test = task.split(tuning.get(task.name))
        budget = estimate(answerer, first, [arm.guidance for arm in own])
        if test.items and not spec.tune_only:
            rest = estimate(answerer, test, first_setting_of_each(own))
            budget = Budget("", task.size, budget.passes + rest.passes, budget.tokens + rest.tokens, budget.is_bound)
        yield budget._replace(task=f"{task.name} {sampler_label(task.variant)}".strip())


def estimate(answerer: Answerer, task: Task, guidances: Guidances) -> Budget:
    guidances = guidances if task.items and task.is_guided else [None]
    weak_groups = cache(lambda kind, at: [weak_passes(each, at) for each in _groups_sharing_inputs(kind, guidances)])
    passes = tokens = 0
    for item in task.items:
        with naming_item(task, item):
            lengths: dict[tuple[int, ...], int] = {}  # of the unconditional passes, by guidance and layout shape
            for layout, kind, progress, count, at in _list_inputs(answerer, item.requests):
                for group, weak in zip(
                    _groups_sharing_inputs(kind, guidances), weak_groups(kind, progress), strict=True
                ):
                    shapes = [(id(guidance), layout.answer.start, len(layout.ids)) for guidance in weak]
                    for shape, guidance in zip(shapes, weak, strict=True):
                        if shape not in lengths:
                            lengths[shape] = weak_length(answerer.model, layout, guidance)
                    rows = len(layout.ids), *(lengths[shape] for shape in shapes)
                    if at and at.settings.reuse_setting:
                        caches = SequenceCaches(group[0], at.settings, runner_of(answerer.model))
                        rows = caches.rows_at(at.step, at.block, rows[0], sum(rows[1:]))
                    passes += count * sum(map(bool, rows))
                    tokens += count * sum(rows)
    is_bound = any(request.kind == "generation" or request.greedy for item in task.items for request in item.requests)
    is_bound |= any(guidance and not is_built_in(guidance) for guidance in guidances)
    return Budget(task.name, task.size, passes, tokens, is_bound or bool(answerer.model.block))


def _list_inputs(answerer: Answerer, requests: list[Request]) -> Iterator[_Input]:
    model = answerer.model
    for (kind, settings), group in groupby(requests, lambda request: (request.kind, request.settings)):
        similar = list(group)
        if kind == "generation":
            for layout in map(answerer.layout, similar):
                yield from _list_denoising_steps(layout, plan_answer(model, layout, Settings(**settings)))
            continue
        scorer = answerer.scorer(similar[0], [None])
        if settings["samples"]:
            inputs = scorer.inputs((None, pair) for request in similar for pair in answerer.pairs(request))
            for (_, size, progress), run in groupby(inputs, lambda x: (x.pair.frame(), x.size, x.progress)):
                first, *rest = run
                layout = first.pair.layout(model)
                yield _Input(
                    replace(layout, ids=(layout.ids + [model.mask_id] * size)[:size]), kind, progress, 1 + len(rest)
                )
        for pair in (answerer.pairs(request)[0] for request in similar if request.greedy or not settings["samples"]):
            if len(pair.answer) > 1 or not settings["samples"]:  # a one-token match needs no extra pass
                layout = pair.layout(model)
                yield from _list_denoising_steps(layout, plan_as_scored(model, layout, Settings(), scorer.grid))


def _list_denoising_steps(layout: Layout, plan: Plan) -> Iterator[_Input]:
    length, done = sum(len(block.positions) for block in plan.blocks), 0
    for block in plan.blocks:
        stop = plan.grid and plan.grid.stop_of(int(block.positions[0]))
        size, visible = len(block.positions), replace(layout, ids=plan.ids[:stop])
        is_scheduled = not plan.settings.is_parallel and plan.settings.edit_threshold is None
        starts = [0, *accumulate(block.counts[:-1])] if is_scheduled else range(size)
        span = slice(int(block.positions[0]), int(block.positions[-1]) + 1)
        for step, start in enumerate([*(x for x in starts if x < size), *[size] * (plan.settings.post_steps or 0)]):
            yield _Input(visible, "generation", (done + start) / length, 1, _Step(plan.settings, span, step))
        done += size
