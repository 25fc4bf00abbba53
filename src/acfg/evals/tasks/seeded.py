"""One task under several seeds. An item's runs share their unit, so they are pooled wherever units are."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from acfg.evals.tasks.task import Score, Task


class Seeded(Task):
    def __init__(self, by_seed: dict[int, Task]) -> None:
        self.by_seed, self.first = by_seed, next(iter(by_seed.values()))
        for name in ("kind", "name", "shots", "source", "remark", "unused", "sizes"):
            setattr(self, name, getattr(self.first, name))
        self.items = [replace(item, seed=seed) for seed, task in by_seed.items() for item in task.items]

    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        scores = []
        for seed, pairs in groupby(zip(self.items, answers, strict=True), lambda pair: pair[0].seed):
            assert seed is not None
            items, own = zip(*pairs, strict=True)
            scores += self.by_seed[seed].with_items(items).grade(list(own))
        return scores

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        return self.first.aggregator(metric)

    def higher_is_better(self, metric: str) -> bool:
        return self.first.higher_is_better(metric)
