"""Temporal self-consistency voting (Wang et al., arXiv 2508.09138): every step's predicted answer gets a vote.

acfg generate "Two plus two is" --sampler examples/samplers/temporal_voting.py:temporal_voting
"""

import math
import re
from collections import Counter


def temporal_voting(x, pattern=r"-?\d+(?:\.\d+)?", alpha=5.0):
    """A step votes for the last match of `pattern` in its predicted text, with a weight that grows as exp(alpha t).

    The result is the latest predicted text that has the winning answer.
    """
    votes, latest = Counter(), {}
    for block in x.blocks:
        step = 0
        while len(in_block := x.masks_in(block.positions)) and not x.is_finished:
            p = yield x.predict()
            guess = x.fork()
            guess.write(p.positions, p.tokens)

            chosen = p.choose(block.count(step), among=in_block)
            x.write(p.positions[chosen], p.tokens[chosen])
            step += 1

            if answers := re.findall(pattern, guess.text):
                votes[answers[-1]] += math.exp(alpha * (1 - len(x.masks) / len(x.answer)))
                latest[answers[-1]] = guess
    return latest[votes.most_common(1)[0][0]] if votes else x
