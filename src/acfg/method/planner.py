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
from acfg.method.user_code import GuidanceErrors, collect_errors
from acfg.models.runner import Runner


def weak_pass_key(guidance: Guidance | None, progress: float | None) -> Hashable:
    """A key that is equal for guidances known to share an unconditional pass. None if the guidance is off here."""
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
    """One guidance for each distinct unconditional pass at this progress, or at any progress if it is None."""
    distinct = {weak_pass_key(guidance, progress): guidance for guidance in guidances}
    return [guidance for key, guidance in distinct.items() if key and guidance and has_weak_pass(guidance)]


def count_passes(guidances: Sequence[Guidance | None], progress: float | None = None) -> int:
    return 1 + len(weak_passes(guidances, progress))


@torch.no_grad()
def predict(
    runner: Runner, queries: Sequence[Query], caches: BatchCaches | None = None, errors: GuidanceErrors | None = None
) -> list[list[GuidedPasses]]:
    """Run the forward passes of every query under each of its guidances.

    If `errors` is given, a guidance's error is stored there instead of raised, and its prediction is unguided.
    """
    queue = PassQueue(runner, caches)
    keys = [[weak_pass_key(guidance, query.progress) for guidance in query.guidances] for query in queries]
    steps = {}  # one for each distinct unconditional pass of a query
    for query, own_keys in zip(queries, keys, strict=True):
        for guidance, key in zip(query.guidances, own_keys, strict=True):
            steps[query, key] = guided_step(query, guidance if key else None, queue)

    done: dict[tuple[Query, Hashable], GuidedPasses] = {}
    while len(done) < len(steps):
        for name, step in steps.items():
            if name in done:
                continue
            with collect_errors(errors):
                try:
                    next(step)
                except StopIteration as returned:  # a step that failed returns None
                    done[name] = returned.value or GuidedPasses(queue.conditional_pass(name[0]))
        queue.run()

    predictions = []
    for x, own_keys in zip(queries, keys, strict=True):
        pairs = zip(x.guidances, own_keys, strict=True)
        predictions.append([replace(done[x, key], guidance=g, scale=scale_at(g, x.progress)) for g, key in pairs])
    return predictions


def predict_each(runner: Runner, queries: Sequence[Query], errors: GuidanceErrors) -> list[GuidedPasses]:
    """Like `predict`, for queries with one guidance each. Queries that differ only in guidance share their passes."""
    groups: dict[Hashable, list[Query]] = {}
    for x in queries:
        state = x.seed, x.prompt_format.chat, x.grid, x.progress, tuple(x.ids.tolist()), tuple(x.targets.tolist())
        groups.setdefault(x if x.has_state else state, []).append(x)
    merged = [replace(group[0], guidances=[query.guidances[0] for query in group]) for group in groups.values()]
    found: dict[Query, GuidedPasses] = {}
    for group, predictions in zip(groups.values(), predict(runner, merged, errors=errors), strict=True):
        found.update(zip(group, predictions, strict=True))
    return [found[query] for query in queries]
