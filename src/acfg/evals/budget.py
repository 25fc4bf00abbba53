"""What answering will take, counted from the tokenizer and the data alone. All counts come from `weak_passes`."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

from acfg.evals.answering import Answerer
from acfg.evals.records import settings_record
from acfg.evals.tasks.options import Options
from acfg.evals.tasks.task import Request, Task, blaming
from acfg.evals.tuning import tuning_part
from acfg.method.guidance import Guidance, is_built_in
from acfg.method.options import name_of
from acfg.method.planner import count_passes, weak_passes
from acfg.sampling.prompts import Canvas
from acfg.sampling.schedule import plan_blocks
from acfg.sampling.sequence import weak_length
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings

Guidances = Sequence[Guidance | None]


class Budget(NamedTuple):
    task: str
    items: int
    passes: int
    tokens: int  # that go through the network
    is_bound: bool  # answers that end early, shared steps and caches take less


def _sharing(kind: str, guidances: Guidances) -> list[Guidances]:
    """Scoring gives all guidances the same inputs. In generation each soon has a sequence of its own."""
    return [[guidance] for guidance in guidances] if kind == "generation" else [guidances]


def passes_per_input(kind: str, guidances: Guidances) -> int:
    return sum(map(count_passes, _sharing(kind, guidances)))


def estimate_run(
    answerer: Answerer, task: Task, tasks: Sequence[Task], guidances: Guidances, options: Options
) -> Budget:
    """With the grid on the tuning items alone, if the options say so."""
    tuning = tuning_part(task, tasks, settings_record(options, [], {}))
    if tuning is None:
        return estimate(answerer, task, guidances)
    grid = estimate(answerer, tuning, guidances)
    if options.tune_only:
        return grid
    ids = {item.id for item in tuning.items}
    firsts = {name_of(guidance): guidance for guidance in reversed(guidances)}
    rest = estimate(answerer, task.with_items(item for item in task.items if item.id not in ids), [*firsts.values()])
    return Budget(task.name, task.size, grid.passes + rest.passes, grid.tokens + rest.tokens, grid.is_bound)


def estimate(answerer: Answerer, task: Task, guidances: Guidances) -> Budget:
    guidances = guidances if task.items and task.is_guided else [None]
    weak_groups = cache(lambda kind, at: [weak_passes(together, at) for together in _sharing(kind, guidances)])
    passes = tokens = 0
    for item in task.items:
        with blaming(task, item):
            lengths: dict[tuple[int, ...], int] = {}  # of the weak passes, which depend only on a canvas's shape
            for canvas, kind, progress, count in _inputs(answerer, item.requests):
                for weak in weak_groups(kind, progress):
                    shapes = [(id(guidance), canvas.answer.start, len(canvas.ids)) for guidance in weak]
                    for shape, guidance in zip(shapes, weak, strict=True):
                        if shape not in lengths:
                            lengths[shape] = weak_length(answerer.model, canvas, guidance)
                    passes += count * (1 + sum(bool(lengths[shape]) for shape in shapes))
                    tokens += count * (len(canvas.ids) + sum(lengths[shape] for shape in shapes))
    is_bound = any(request.kind == "generation" or request.greedy for item in task.items for request in item.requests)
    is_bound |= any(guidance and not is_built_in(guidance) for guidance in guidances)
    return Budget(task.name, task.size, passes, tokens, is_bound)


def _inputs(answerer: Answerer, requests: list[Request]) -> Iterator[tuple[Canvas, str, float, int]]:
    """The distinct inputs, by their canvas, their kind and the share of the answer that is revealed: how many each."""
    model = answerer.model
    for (kind, settings), group in groupby(requests, lambda request: (request.kind, request.settings)):
        alike = list(group)
        if kind == "generation":
            for request in alike:
                yield from _steps(answerer.canvas(request), Settings(**settings))
            continue
        if not settings["samples"]:
            for request in alike:
                yield from _steps(answerer.pairs(request)[0].canvas(model), Settings())
            continue
        scorer = Scorer(model, [None], settings["samples"], settings["seed"])
        inputs = scorer.inputs((None, pair) for request in alike for pair in answerer.pairs(request))
        for (_, progress), run in groupby(inputs, lambda noisy: (noisy.pair.frame(), noisy.progress)):
            first, *rest = run
            yield first.pair.canvas(model), kind, progress, 1 + len(rest)
        for pair in (answerer.pairs(request)[0] for request in alike if request.greedy):
            if len(pair.answer) > 1:  # one token's match is read from its likelihood's pass
                yield from _steps(pair.canvas(model), Settings())


def _steps(canvas: Canvas, settings: Settings) -> Iterator[tuple[Canvas, str, float, int]]:
    length = canvas.answer.stop - canvas.answer.start
    counts = [count for block in plan_blocks(list(range(length)), settings) for count in block.counts]
    revealed = range(length) if settings.is_parallel else [0, *accumulate(counts[:-1])]
    return ((canvas, "generation", done / length, 1) for done in revealed)
