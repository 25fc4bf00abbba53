"""Which maskings of an answer are scored, and how their log-probabilities make an estimate of the bound.

The bound is the mean, over k uniform on 1..L and k tokens masked at random, of L / k times their log-probability.
A block diffusion model's is the sum of that over the answer's blocks, each after the clean blocks before it.
"""

import random
from collections.abc import Sequence
from itertools import combinations, groupby
from math import comb, fsum, sqrt
from statistics import variance
from typing import NamedTuple

from acfg.util import seeds


class Draw(NamedTuple):
    hidden: tuple[int, ...]  # ascending indices into the answer
    weight: float  # the factor on its summed log-probabilities
    stratum: int | None  # None if every masking is enumerated


def is_enumerated(length: int, samples: int) -> bool:
    return 2**length - 1 <= samples


def plan_draws(length: int, samples: int, seed: int) -> list[Draw]:
    if is_enumerated(length, samples):
        weights = {k: 1 / (k * comb(length, k)) for k in range(1, length + 1)}
        return [Draw(hidden, weights[k], None) for k in weights for hidden in combinations(range(length), k)]

    # Stratified sampling of k. Each stratum has two draws (the last has three if `samples` is odd), which is the
    # fewest that still give an estimate of the variance.
    rng, last = random.Random(seed), max(samples // 2 - 1, 0)
    draws = []
    for i in range(samples):
        stratum = min(i // 2, last)
        start, stop = 2 * stratum, samples if stratum == last else 2 * stratum + 2
        k = rng.randrange(start * length, stop * length) // samples + 1
        draws.append(Draw(tuple(sorted(rng.sample(range(length), k))), length / (k * samples), stratum))
    return draws


def plan_block_draws(block: range, samples: int, seed: int) -> list[Draw]:
    """The draws for one block of an answer. Each block gets its own stratum numbers."""
    draws = []
    for hidden, weight, stratum in plan_draws(len(block), samples, seeds.derive(seed, block.start)):
        own = None if stratum is None else block.start * samples + stratum
        draws.append(Draw(tuple(block[i] for i in hidden), weight, own))
    return draws


def estimate(draws: Sequence[Draw], log_probs: Sequence[float]) -> tuple[float, float | None]:
    """The estimate of the bound, and its standard error. That is None for a single draw or an infinite value."""
    terms = [draw.weight * log_prob for draw, log_prob in zip(draws, log_probs, strict=True)]
    value = fsum(terms)
    sampled = [i for i, draw in enumerate(draws) if draw.stratum is not None]
    strata = [[terms[i] for i in members] for _, members in groupby(sampled, lambda i: draws[i].stratum)]
    if strata and (len(strata[0]) == 1 or value == float("-inf")):
        return value, None
    return value, sqrt(fsum(len(stratum) * variance(stratum) for stratum in strata))
