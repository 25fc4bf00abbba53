"""Algorithm 1 of the A-CFG paper. Generation, likelihood and `guided_logits` all run `guided_step`."""

from collections.abc import Generator

from acfg.method import user_code
from acfg.method.guidance import Guidance, scale_at
from acfg.method.mixing import GuidedPasses
from acfg.method.passes import PassQueue
from acfg.method.query import Query


def guided_step(x: Query, guidance: Guidance | None, queue: PassQueue) -> Generator[None, None, GuidedPasses]:
    """The guided prediction for the sequence x, under the model M.

    This generator only queues forward passes. When it yields or returns, planner.py runs them in a batch with those
    of other sequences.
    """
    # 1. C = M(x), the conditional pass.
    cond = queue.conditional_pass(x)
    w = scale_at(guidance, x.progress)
    if guidance is None or w == 0:
        return GuidedPasses(cond, guidance)

    # 2. The positions that can be re-masked are the n that hold no mask.
    visible = x.visible(queue.mask_id, guidance.scope)

    # 3. A position's confidence c is its largest probability in C, so this waits for C. Its doubt is log((1 - c) / c).
    doubt = yield from queue.doubt(cond, visible, guidance.measure)

    # 4. In a copy of x, mask the ceil(rho * n) least confident positions: see `Adaptive.hide` in builtin.py.
    #    Other guidances make the copy in other ways.
    weakened = user_code.weaken(guidance, x, visible, doubt, queue.runner)
    if weakened is None:
        return GuidedPasses(cond, guidance)

    # 5. U = M(copy), the unconditional pass.
    uncond = queue.weak_pass(x, weakened, guidance)

    # 6. The guided logits are U + (w + 1)(C - U). mixing.py computes them when they are needed.
    return GuidedPasses(cond, guidance, uncond, w)
