"""Runs many guided steps side by side, so that their passes are shared and batched."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from acfg.method.algorithm import guided_step
from acfg.method.block_cache import BatchCaches
from acfg.method.guidance import CONTROLS, Guidance, has_weak_pass, is_built_in, scale_at
from acfg.method.mixing import GuidedPasses
from acfg.method.options import name_of
from acfg.method.passes import PassQueue
from acfg.method.query import Query
from acfg.method.user_code import Faults, collecting
from acfg.models.runner import Runner


def weak_pass_key(guidance: Guidance | None, progress: float | None) -> Hashable:
    """Equal for guidances known to share a weak pass, and None for those that do not guide at this progress."""
    if not scale_at(guidance, progress):
        return None
    if not is_built_in(guidance):
        return id(guidance)
    options = {name: value for name, value in vars(guidance).items() if name not in CONTROLS}
    if options.get("rho") == 0:
        return None
    values: list[Any] = [value if isinstance(value, str | Real) else id(value) for value in options.values()]
    return name_of(guidance), *values


def weak_passes(guidances: Sequence[Guidance | None], progress: float | None = None) -> list[Guidance]:
    """One guidance for each weak pass that `predict` may run at this progress; for None, at any."""
    distinct = {weak_pass_key(guidance, progress): guidance for guidance in guidances}
    return [guidance for key, guidance in distinct.items() if key and guidance and has_weak_pass(guidance)]


def count_passes(guidances: Sequence[Guidance | None], progress: float | None = None) -> int:
    return 1 + len(weak_passes(guidances, progress))


@torch.no_grad()
def predict(
    runner: Runner, queries: Sequence[Query], caches: BatchCaches | None = None, faults: Faults | None = None
) -> list[list[GuidedPasses]]:
    """For each query, its passes under each of its guidances. With `faults`, one that fails there is left unguided."""
    queue = PassQueue(runner, caches)
    keys = [[weak_pass_key(guidance, query.progress) for guidance in query.guidances] for query in queries]
    steps = {}  # one for each distinct weak pass of a query
    for query, own_keys in zip(queries, keys, strict=True):
        for guidance, key in zip(query.guidances, own_keys, strict=True):
            steps[query, key] = guided_step(query, guidance if key else None, queue)

    done: dict[tuple[Query, Hashable], GuidedPasses] = {}
    while len(done) < len(steps):
        for name, step in steps.items():
            if name in done:
                continue
            with collecting(faults):
                try:
                    next(step)
                except StopIteration as returned:  # one that has failed returns None
                    done[name] = returned.value or GuidedPasses(queue.conditional_pass(name[0]))
        queue.run()

    def under(query: Query, guidance: Guidance | None, key: Hashable) -> GuidedPasses:
        return replace(done[query, key], guidance=guidance, scale=scale_at(guidance, query.progress))

    return [
        [under(x, *each) for each in zip(x.guidances, own, strict=True)] for x, own in zip(queries, keys, strict=True)
    ]


def predict_each(runner: Runner, queries: Sequence[Query], faults: Faults) -> list[GuidedPasses]:
    """For queries of one guidance each. Those that differ in nothing else run as one."""
    alike: dict[Hashable, list[Query]] = {}
    for x in queries:
        state = x.seed, x.framing.chat, x.grid, x.progress, tuple(x.ids.tolist()), tuple(x.targets.tolist())
        alike.setdefault(x if x.has_history else state, []).append(x)
    merged = [replace(group[0], guidances=[query.guidances[0] for query in group]) for group in alike.values()]
    found: dict[Query, GuidedPasses] = {}
    for group, predictions in zip(alike.values(), predict(runner, merged, faults=faults), strict=True):
        found.update(zip(group, predictions, strict=True))
    return [found[query] for query in queries]
