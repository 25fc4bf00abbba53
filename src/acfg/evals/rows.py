"""Turns graded items into the rows of results.json."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from acfg.evals.intervals import summarize
from acfg.evals.records import Record
from acfg.evals.replies import stopped_before_answer
from acfg.evals.tasks.task import Item, Score, Task


class Graded(NamedTuple):
    item: Item
    answers: list[Record]  # one for each request, as they were graded
    scores: list[Score]
    unit: str


Cell = list[tuple[Score, Graded]]


def rows_of(task: Task, graded: list[Graded]) -> Iterator[Record]:
    cells: dict[tuple[str, str | None, int | None], Cell] = defaultdict(list)
    for each in graded:
        for score in each.scores:
            cells[score.metric, score.filter, each.item.level].append((score, each))

    for (metric, name, level), cell in cells.items():
        units = [each.unit for _, each in cell]
        values, aggregate = [score.value for score, _ in cell], task.aggregator(metric)
        value, low, high = summarize(values, aggregate, units, [each.item.seed for _, each in cell])
        yield {
            "metric": metric,
            "filter": name,
            "level": level,
            "value": value,
            "low": low,
            "high": high,
            "n": len({each.item.id for _, each in cell}),
            "units": len(set(units)),
            "is_mean": aggregate is None,
            "is_binary": aggregate is None and all(each in (0, 1) for each in values),
            "higher_is_better": task.higher_is_better(metric),
            "total": task.sizes[level],
            "subset": len({item.id for item in task.items if item.level == level}) < task.sizes[level],
            **_count_problems(cell),
            "shortened": len({each.item.id for _, each in cell if each.item.shortened}),
            "chance": _chance_accuracy(metric, cell),
            "by_seed": _scores_by_seed(task, metric, cell),
        }


def _count_problems(cell: Cell) -> Record:
    """Count the items whose generated answer was empty, unparsed or cut off, and so may not be really wrong."""
    if not any("text" in answer for _, each in cell for answer in each.answers):
        return dict.fromkeys(("empty", "unparsed", "cut_off"))
    # An item counts once over all seeds.
    items: dict[str, set[str]] = {"empty": set(), "unparsed": set(), "cut_off": set()}
    for score, graded in cell:
        generated = [answer for answer in graded.answers if "text" in answer]
        is_empty = not any(each["text"].strip() for each in generated)
        if is_empty:
            items["empty"].add(graded.item.id)
        if score.unparsed and (not is_empty or stopped_before_answer(generated)):
            items["unparsed"].add(graded.item.id)
        if score.is_zero and any(each["finish_reason"] == "length" for each in generated):
            items["cut_off"].add(graded.item.id)
    return {problem: len(ids) for problem, ids in items.items()}


def _chance_accuracy(metric: str, cell: Cell) -> float | None:
    """The accuracy of random guessing, if the task is multiple choice."""
    candidates = [sum(request.kind == "likelihood" for request in each.item.requests) for _, each in cell]
    if not metric.startswith("acc") or min(candidates) < 2 or not all(score.value in (0, 1) for score, _ in cell):
        return None
    return fmean(1 / count for count in candidates)


def _scores_by_seed(task: Task, metric: str, cell: Cell) -> dict[str, float | None] | None:
    values = defaultdict(list)
    for score, each in cell:
        if each.item.seed is not None:
            values[str(each.item.seed)].append(score.value)
    return {seed: summarize(seed_values, task.aggregator(metric))[0] for seed, seed_values in values.items()} or None
