"""Seeded simulations of the intervals, the verdicts and the tuning."""

from itertools import pairwise

import numpy as np
import pytest

import acfg
from acfg.evals import stats
from acfg.evals.stats import summarize
from acfg.method.options import grid
from acfg.report.study import Study
from tests.report.simulated import cell

GRID = grid(["none", "static", "adaptive", "random"], {"scale": [0.5, 1, 2], "rho": [0.3, 0.7]})


def flips(rng, n, gain, loss):
    """Right and wrong under two settings, where the first gains and loses these shares of the items."""
    kind = rng.choice(4, n, p=[gain, loss, *[(1 - gain - loss) / 2] * 2])
    return np.isin(kind, (0, 2)).astype(float).tolist(), np.isin(kind, (1, 2)).astype(float).tolist()


def cells(scores, grid=GRID, **more):
    return [cell(guidance, row, **more) for guidance, row in zip(grid, scores, strict=True)]


@pytest.mark.parametrize(
    ("n", "gain", "loss"), [(30, 0.1, 0.1), (150, 0.02, 0.005), (150, 0.15, 0.05), (1000, 0.05, 0.03)]
)
def test_the_interval_of_a_difference_in_rates_covers(n, gain, loss):
    rng = np.random.default_rng(0)
    results = [stats.compare(*flips(rng, n, gain, loss)) for _ in range(600)]
    assert 0.93 <= np.mean([r.low <= gain - loss <= r.high for r in results]) <= 0.995


def test_the_interval_of_a_continuous_difference_covers():
    rng = np.random.default_rng(0)
    bases = rng.beta(0.5, 0.5, (600, 100))  # piled at both ends, like TruthfulQA's
    results = [stats.compare((base ** rng.uniform(0.5, 1.5, 100)).tolist(), base.tolist()) for base in bases]
    many = rng.beta(0.5, 0.5, 2_000_000)
    truth = np.mean(many ** rng.uniform(0.5, 1.5, len(many)) - many)
    assert {r.test for r in results} == {"paired t"}
    assert 0.925 <= np.mean([r.low <= truth <= r.high for r in results]) <= 0.975


@pytest.mark.parametrize("continuous", [False, True])
def test_false_verdicts_are_rare_with_a_tuning_split_and_common_without(continuous):
    rng, runs, fair, naive, covered = np.random.default_rng(1), 300, 0, 0, []
    for _ in range(runs):
        ability = rng.normal(size=120) + rng.normal(size=(len(GRID), 120))  # the items' own, and each setting's noise
        scores = 1 / (1 + np.exp(-ability)) if continuous else (ability > 0).astype(float)
        study = Study(cells(scores), tune=0.3)
        fair += any(comparison.verdict != "cannot tell" for comparison in study.comparisons)
        covered += [comparison.result.low <= 0 <= comparison.result.high for comparison in study.comparisons]
        naive += stats.compare(scores[1 + scores[1:].mean(1).argmax()].tolist(), scores[0].tolist()).p <= 0.05
    assert fair / runs <= stats.ALPHA < naive / runs and np.mean(covered) >= 0.935


def test_a_real_effect_is_found_at_its_setting():
    rng = np.random.default_rng(2)
    best = acfg.Adaptive(1, 0.7)
    rates = [0.8 if each == best else 0.2 if isinstance(each, acfg.Static) else 0.5 for each in GRID]
    study = Study(cells([rng.random(400) < rate for rate in rates]), tune=0.3)
    assert {(c.ours.guidance, c.theirs.guidance): c.verdict for c in study.comparisons} == {
        ("static", "none"): "worse",
        ("adaptive", "none"): "better",
        ("adaptive", "static"): "better",
        ("adaptive", "random"): "better",
        ("random", "none"): "cannot tell",
    }
    (contest,) = study.contests
    assert [chosen.label for chosen in contest.chosen.values()][2:] == ["adaptive w=1 rho=0.7", "random w=1 rho=0.7"]
    assert all(len(c.items) == 280 and not set(c.items) & contest.tuning_items for c in study.comparisons)


def test_the_verdict_is_reversed_if_lower_is_better():
    two = [cells([[1] * 20, [0] * 20], [None, acfg.Static()], higher_is_better=higher) for higher in (True, False)]
    assert [Study(each, 0.3).comparisons[0].verdict for each in two] == ["worse", "better"]


def test_the_items_needed_give_the_stated_power():
    seen = stats.compare([1] * 12 + [0] * 88, [0] * 12 + [1] * 7 + [0] * 81)
    needed, rng = stats.items_needed(seen, comparisons=1), np.random.default_rng(3)
    assert 0.72 <= np.mean([stats.compare(*flips(rng, needed, 0.12, 0.07)).p <= 0.05 for _ in range(400)]) <= 0.88


def distinct_2(texts):
    pairs = [pair for text in texts for pair in pairwise(text)]
    return len(set(pairs)) / len(pairs)


def test_the_interval_of_a_corpus_level_metric_covers():
    corpora = np.random.default_rng(4).zipf(1.5, (150, 20, 6)).tolist()
    found = [summarize(texts, distinct_2) for texts in corpora]
    truth = np.mean([value for value, _, _ in found])
    assert all(0 <= low < value < high <= 1 for value, low, high in found)
    assert 0.92 <= np.mean([low <= truth <= high for _, low, high in found]) < 1
    # The same texts under a second seed are neither less distinct nor more certain.
    assert summarize(corpora[0] * 2, distinct_2, [*range(20)] * 2, [0] * 20 + [1] * 20) == pytest.approx(found[0])


def test_an_interval_does_not_cross_zero_if_no_score_does():
    perplexities = [12, 15, 20, 9000]
    assert summarize(perplexities)[:2] == (2261.75, 0)
    assert summarize([-value for value in perplexities])[2] == 0
    assert summarize([-1, *perplexities])[1] < 0


def test_known_values():
    assert stats.compare([1] * 9 + [0], [0] * 9 + [1]).p == pytest.approx(2 * 11 / 1024)
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    same = stats.compare([0.3, 0.6], [0.3, 0.6])
    assert (same.p, same.low, stats.items_needed(same, 1)) == (1, None, None)
