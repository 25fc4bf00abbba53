"""Prophet (Li et al., arXiv 2508.19982): once the model is sure of the answer, write all the rest in one step.

acfg generate "The history of the city begins" --sampler examples/samplers/prophet.py:prophet
"""


def top_two_gaps(logits):
    best, second = logits.topk(2).values.cpu().T
    return best - second


def prophet(x, early=7.5, middle=5.0, late=2.5, last=None):
    """Finish when the mean gap between the two best logits reaches the threshold for this third of the denoising.

    The gap is read at all remaining masks. The authors read it only at the final answer's positions. For that, set
    `last` to read only the last `last` positions.
    """
    for block in x.blocks:
        step = 0
        while len(in_block := x.masks_in(block.positions)) and not x.is_finished:
            p = yield x.predict()  # every mask, also in later blocks
            gaps = top_two_gaps(p.logits)
            if gaps.isinf().any():  # `plausibility` has left some position only one token
                gaps = gaps.where(gaps.isfinite(), top_two_gaps(p.unguided))
            watched = p.positions >= x.answer[max(x.length - (last or x.length), 0)]
            third = 3 * (len(x.answer) - len(x.masks)) // len(x.answer)
            if not watched.any() or gaps[watched].mean() >= (early, middle, late)[third]:
                x.write(p.positions, p.tokens)
                return

            chosen = p.choose(block.count(step), among=in_block)  # otherwise, a step of the default sampler
            x.write(p.positions[chosen], p.tokens[chosen])
            step += 1
