"""Scores with their 95% intervals, and paired tests. Repeats of a question count as one unit.

SciPy is imported only where it is needed, so that the planning tasks run without it.
"""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from statistics import NormalDist, fmean, pstdev, quantiles
from typing import Any, NamedTuple

from acfg.util import group_by

RESAMPLES = 400
Estimate = tuple[float | None, float | None, float | None]  # value, low, high
Aggregate = Callable[[list[Any]], float]
Ids = Sequence[Hashable]  # one for each value
ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
POWER = 0.8
SMALLEST_EFFECT = 0.01  # `items_needed` assumes a difference of at least this size


def summarize(values: list[Any], aggregate: Aggregate | None = None, units: Ids = (), seeds: Ids = ()) -> Estimate:
    """Wilson's interval for a rate, Student's for another mean, and a bootstrap or a jackknife for anything else."""
    units = units or range(len(values))
    groups = _grouped(values, units)
    if aggregate is not None:
        estimate = _resample(values, units, aggregate, seeds or [None] * len(values))
    elif all(value in (0, 1) for value in values):
        # Kish's effective sample size, assuming that the repeats of a question always agree.
        estimate = _wilson(fmean(values), len(values) ** 2 / sum(len(group) ** 2 for group in groups))
    else:
        estimate = _student([float(value) for value in values], groups)
    value, low, high = (float(x) if x is not None and math.isfinite(x) else None for x in estimate)
    return value, low, high


def _grouped(values: Sequence[Any], ids: Ids) -> list[list[Any]]:
    return [[values[i] for i in own] for own in group_by(range(len(values)), ids.__getitem__).values()]


def _wilson(rate: float, n: float) -> Estimate:
    centre, half_width = rate + Z**2 / (2 * n), Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2))
    low, high = ((centre + sign * half_width) / (1 + Z**2 / n) for sign in (-1, 1))
    return rate, 0 if rate == 0 else low, 1 if rate == 1 else high


def _student(values: list[float], groups: list[list[Any]]) -> Estimate:
    mean, count = sum(values) / len(values), len(groups)
    if count < 2 or not math.isfinite(mean):
        return mean, None, None
    # The cluster-robust standard error. With no repeats it is the usual one.
    squares = sum(sum(float(value) - mean for value in group) ** 2 for group in groups)
    return _t_interval(mean, math.sqrt(squares * count / (count - 1)) / len(values), count, values)


def _resample(values: list[Any], units: Ids, aggregate: Aggregate, seeds: Ids) -> Estimate:
    """The estimate for a score that is not a mean over items, such as a perplexity."""

    def aggregate_or_inf(items: list[Any]) -> float:
        try:
            return float(aggregate(items))
        except ArithmeticError:  # a perplexity that overflows a float, or that has no words
            return math.inf

    def mean_over_seeds(indices: list[int]) -> float:
        return fmean(map(aggregate_or_inf, _grouped([values[i] for i in indices], [seeds[i] for i in indices])))

    value = aggregate_or_inf(values)
    if math.isfinite(value) and not math.isclose(value, aggregate_or_inf(values * 2), rel_tol=1e-6):
        # Duplicate texts change this score (distinct-2, for example). Bootstraps and pooled seeds have duplicates.
        return _jackknife(_grouped(range(len(values)), units), mean_over_seeds)
    groups, rng = _grouped(values, units), random.Random(0)  # the bootstrap
    if len(groups) < 2:
        return value, None, None
    resamples = ([each for group in rng.choices(groups, k=len(groups)) for each in group] for _ in range(RESAMPLES))
    cuts = quantiles(map(aggregate_or_inf, resamples), n=40, method="inclusive")
    return value, min(cuts[0], value), max(cuts[-1], value)


def _jackknife(groups: list[list[int]], aggregate: Aggregate) -> Estimate:
    """A jackknife interval, which leaves out one subset of the groups at a time."""
    everything = sorted(chain(*groups))
    value, count = aggregate(everything), min(len(groups), RESAMPLES)
    if len(groups) < 3:  # a score that compares texts needs two of them
        return value, None, None
    shuffled = random.Random(0).sample(groups, len(groups))
    parts = (set(chain(*shuffled[start::count])) for start in range(count))
    scores = [aggregate([i for i in everything if i not in part]) for part in parts]
    mean = sum(scores) / count
    error = math.sqrt(sum((score - mean) ** 2 for score in scores) * (count - 1) / count)
    return _t_interval(value, error, count, [value, *scores])


def _t_interval(value: float, error: float, count: int, observed: list[float]) -> Estimate:
    """Student's interval, clipped at 0 or 1 if the `observed` scores suggest that the metric is bounded there."""
    from scipy.stats import t

    half_width = t.ppf(0.975, count - 1) * error
    low, high = value - half_width, value + half_width
    if min(observed) >= 0:
        low = max(low, 0)
        if max(observed) <= 1 + 1e-9:
            high = min(high, max(value, 1))
    elif max(observed) <= 0:
        high = min(high, 0)
    return value, low, high


class Paired(NamedTuple):
    n: int
    difference: float
    low: float | None
    high: float | None
    p: float
    spread: float  # the standard deviation of the items' differences
    test: str

    @property
    def is_negligible(self) -> bool:
        return self.low is not None and self.high is not None and max(-self.low, self.high) < SMALLEST_EFFECT


def compare(ours: Sequence[float], theirs: Sequence[float]) -> Paired:
    """A paired test of two settings' scores on the same items."""
    from scipy.stats import binomtest, ttest_1samp

    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    n, mean, spread = len(differences), fmean(differences), pstdev(differences)
    wins, losses = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    sign_p = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    if all(value in (0, 1) for value in (*ours, *theirs)):
        return Paired(n, mean, *_bonett_price(wins, losses, n), sign_p, spread, "McNemar")
    if spread <= 1e-12 * abs(mean):  # the t statistic would be 0 / 0 or infinite
        return Paired(n, mean, None, None, sign_p, spread, "sign")
    result = ttest_1samp(differences, 0)
    low, high = map(float, result.confidence_interval(1 - ALPHA))
    # The t-test's p is too small if nearly all items tie. If k items differ, no exact test gives less than 2^(1 - k).
    smallest_p = 2.0 ** (1 - wins - losses)
    return Paired(n, mean, low, high, max(float(result.pvalue), smallest_p), spread, "paired t")


def _bonett_price(wins: int, losses: int, n: int) -> tuple[float, float]:
    """The Wald interval after adding one win and one loss. Unlike Wald's, it keeps its coverage if few items differ."""
    gain, loss = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    half_width = Z * math.sqrt((gain + loss - (gain - loss) ** 2) / (n + 2))
    return max(gain - loss - half_width, -1), min(gain - loss + half_width, 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false verdict is at most ALPHA, even if the tests are dependent."""
    corrected, largest = [1.0] * len(p_values), 0.0
    for rank, i in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[i] = largest = max(largest, min(1.0, (len(p_values) - rank) * p_values[i]))
    return corrected


def items_needed(paired: Paired, comparisons: int, test_fraction: float = 1) -> int | None:
    """Estimate how many items would detect a true difference of the observed size, with probability POWER."""
    if not paired.spread or paired.is_negligible:
        return None
    z = NormalDist().inv_cdf(1 - ALPHA / (2 * comparisons)) + NormalDist().inv_cdf(POWER)
    effect = max(abs(paired.difference), SMALLEST_EFFECT)
    needed = max((z * paired.spread / effect) ** 2, paired.n + 1) / test_fraction
    unit = 10 ** max(int(math.log10(needed)) - 1, 0)  # round up to two significant digits
    return math.ceil(needed / unit) * unit
