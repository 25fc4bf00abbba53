"""Algorithm 1 of the A-CFG paper. Generation, likelihood and `guided_logits` all run `guided_step`."""

from collections.abc import Generator, Sequence
from numbers import Real

import torch

from acfg.method import user_code
from acfg.method.cache import BatchCaches
from acfg.method.guidance import CONTROLS, Guidance, has_weak_pass, scale_at, traits
from acfg.method.mixing import GuidedPasses
from acfg.method.passes import PassQueue, Query
from acfg.method.user_code import GuidanceErrors, collect_errors
from acfg.models.runner import Runner

Work = tuple[Query, Guidance | None]


def guided_step(x: Query, guidance: Guidance | None, queue: PassQueue) -> Generator[None, None, GuidedPasses]:
    """The guided prediction for the sequence x, under the model M.

    This generator only queues forward passes. When it yields or returns, `predict` runs them in a batch with those
    of other sequences.
    """
    # 1. C = M(x), the conditional pass.
    cond = queue.conditional_pass(x)
    w = scale_at(guidance, x.progress)
    if guidance is None or not is_on(guidance, x.progress) or x.reused_step:
        return GuidedPasses(x, cond, guidance, None, w, x.state)

    # 2. The positions that can be re-masked are the n that hold no mask.
    # 3. A position's confidence c is its largest probability in C, so this waits for C. Its doubt is log((1 - c) / c).
    if guidance.measure:
        queue.ask_for_doubts(cond, x, guidance)
        if not x.lags:
            yield

    # 4. In a copy of x, mask the ceil(rho * n) least confident positions: see `Adaptive.hide` in builtin.py.
    #    Other guidances make the copy in other ways.
    weakened, state = yield from user_code.weaken(guidance, x, cond)

    # 5. U = M(copy), the unconditional pass.
    uncond = queue.weak_pass(x, cond, weakened, guidance) if weakened else None

    # 6. The guided logits are U + (w + 1)(C - U). mixing.py computes them when they are needed.
    return GuidedPasses(x, cond, guidance, uncond, w, state)


@torch.no_grad()
def predict(
    runner: Runner, work: Sequence[Work], caches: BatchCaches | None = None, errors: GuidanceErrors | None = None
) -> list[GuidedPasses]:
    """Run the steps side by side. With `errors`, a guidance's error is stored there, and its prediction is unguided."""
    queue, done = PassQueue(runner, caches), dict[int, GuidedPasses]()
    steps = [guided_step(x, guidance, queue) for x, guidance in work]
    while len(done) < len(steps):
        for i in (i for i in range(len(steps)) if i not in done):
            with collect_errors(errors):
                try:
                    next(steps[i])
                except StopIteration as returned:  # a step that failed returns None
                    done[i] = returned.value or GuidedPasses(work[i][0], queue.conditional_pass(work[i][0]))
        queue.run()
    return [done[i] for i in range(len(steps))]


def is_on(guidance: Guidance | None, progress: float | None) -> bool:
    """Whether the guidance acts at this progress, or at any progress if it is None."""
    return bool(scale_at(guidance, progress)) and not (traits(guidance).is_trusted and getattr(guidance, "rho", 1) == 0)


def weak_passes(guidances: Sequence[Guidance | None], progress: float | None = None) -> list[Guidance]:
    """For estimates of the cost: one of each group of guidances that are known to have the same unconditional pass."""
    distinct: dict[object, Guidance] = {}
    for guidance in (each for each in guidances if each and is_on(each, progress) and has_weak_pass(each)):
        options = (value for name, value in vars(guidance).items() if name not in CONTROLS)
        key = type(guidance), *(value if isinstance(value, str | Real) else id(value) for value in options)
        distinct[key if traits(guidance).is_trusted else id(guidance)] = guidance
    return list(distinct.values())


def count_passes(guidances: Sequence[Guidance | None], progress: float | None = None) -> int:
    return 1 + len(weak_passes(guidances, progress))
