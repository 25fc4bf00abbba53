"""Paired tests of two settings' scores on the same items."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from scipy import stats

ALPHA = 0.05
POWER = 0.8
SMALLEST_EFFECT = 0.01  # `items_needed` assumes a difference of at least this size


@dataclass(frozen=True)
class Paired:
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
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    n, mean, spread = len(differences), fmean(differences), pstdev(differences)
    wins, losses = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    sign_p = float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    if all(value in (0, 1) for value in (*ours, *theirs)):
        return Paired(n, mean, *_bonett_price(wins, losses, n), sign_p, spread, "McNemar")
    if spread <= 1e-12 * abs(mean):  # the t statistic would be 0 / 0 or infinite
        return Paired(n, mean, None, None, sign_p, spread, "sign")
    result = stats.ttest_1samp(differences, 0)
    low, high = map(float, result.confidence_interval(1 - ALPHA))
    # The t-test's p is too small if nearly all items tie. If k items differ, no exact test gives less than 2^(1 - k).
    smallest_p = 2.0 ** (1 - wins - losses)
    return Paired(n, mean, low, high, max(float(result.pvalue), smallest_p), spread, "paired t")


def _bonett_price(wins: int, losses: int, n: int) -> tuple[float, float]:
    """The Wald interval after adding one win and one loss. Unlike Wald's, it keeps its coverage if few items differ."""
    gain, loss = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    half_width = stats.norm.ppf(1 - ALPHA / 2) * math.sqrt((gain + loss - (gain - loss) ** 2) / (n + 2))
    return max(float(gain - loss - half_width), -1), min(float(gain - loss + half_width), 1)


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
    z = stats.norm.ppf(1 - ALPHA / (2 * comparisons)) + stats.norm.ppf(POWER)
    effect = max(abs(paired.difference), SMALLEST_EFFECT)
    needed = max((z * paired.spread / effect) ** 2, paired.n + 1) / test_fraction
    unit = 10 ** max(int(math.log10(needed)) - 1, 0)  # round up to two significant digits
    return math.ceil(needed / unit) * unit
