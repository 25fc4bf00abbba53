"""Verdicts at equal cost, on simulated scores. A guided step costs two unguided ones."""

import numpy as np
import pytest

import acfg
from acfg.evals import stats
from acfg.report import verdicts
from acfg.report.study import Study
from tests.report.simulated import cell

GUIDED = acfg.Adaptive()


def study_of(rng, unguided, guided, items=200, tune_sampler=False):
    """`unguided` and `guided` map steps to an ability. Items differ in difficulty, and each setting has its noise."""
    difficulty, cells = rng.normal(size=items), []
    for guidance, abilities in ((None, unguided), (GUIDED, guided)):
        for steps, ability in abilities.items():
            scores = ability + rng.normal(size=items) > difficulty
            cells.append(cell(guidance, scores, steps, steps * (2 if guidance else 1), tune_sampler))
    return Study(cells, tune=0.3)


def found(study):
    return [(c.ours.name, c.theirs.name, c.verdict) for c in study.at_equal_cost]


def headline(study):
    return ". ".join(": ".join(sentence) for sentence in verdicts.headline(study))


@pytest.mark.parametrize("tune_sampler", [False, True])
@pytest.mark.parametrize(
    ("unguided", "guided"), [((5, 10), (5, 10)), ((5, 10, 20, 40), (5, 10, 20)), ((4, 40), (4, 8))]
)
def test_a_guidance_that_only_equals_more_compute_rarely_wins(unguided, guided, tune_sampler):
    rng, runs, wins, helps = np.random.default_rng(0), 100, 0, 0
    for _ in range(runs):
        abilities = {steps: np.log2(steps / 10) for steps in unguided}, {steps: np.log2(steps / 5) for steps in guided}
        study = study_of(rng, *abilities, items=120, tune_sampler=tune_sampler)
        wins += any(c.verdict == "better" for c in study.at_equal_cost)
        helps += any(c.verdict == "better" and c.is_of_guidance_alone for c in study.comparisons)
    assert wins / runs <= stats.ALPHA
    assert tune_sampler or helps / runs > 0.9  # at the same steps, its gain is real


def test_no_win_is_claimed_against_a_setting_of_half_the_cost():
    study = study_of(np.random.default_rng(1), {5: -1, 10: 0}, {5: 0, 10: 1})
    assert found(study) == [("adaptive (steps=5)", "none (steps=10)", "cannot tell")]
    assert "Guidance helps" in headline(study) and "beats" not in headline(study)
    (note,) = (note for note in verdicts.study_tables(study)[0].notes if "equal cost" in note)
    assert "as much as adaptive (steps=10)" in note and "add an unguided setting with more steps" in note


def test_a_real_win_and_a_real_loss_are_both_in_the_headline():
    study = study_of(np.random.default_rng(2), {10: 0, 20: 2}, {5: 1.2, 10: 0.5})
    assert found(study) == [
        ("adaptive (steps=5)", "none (steps=10)", "better"),
        ("adaptive (steps=10)", "none (steps=20)", "worse"),
    ]
    assert "adaptive (steps=5) beats unguided" in headline(study) and "adaptive (steps=10) loses to" in headline(study)


def test_a_cheaper_unguided_setting_that_is_as_good_prevents_a_win():
    study = study_of(np.random.default_rng(3), {5: 1, 10: -1}, {5: 1})
    assert found(study) == [("adaptive (steps=5)", "none (steps=5)", "cannot tell")]


def test_a_loss_needs_no_setting_of_equal_cost():
    assert found(study_of(np.random.default_rng(4), {5: 1}, {5: -1}))[0][2] == "worse"


def test_a_tuned_sampler_does_not_hide_a_loss_at_equal_cost():
    study = study_of(np.random.default_rng(5), {10: 0, 20: 1.5}, {10: 0.3, 20: 1.6}, items=400, tune_sampler=True)
    assert [c.verdict for c in study.comparisons] == ["cannot tell"]
    assert found(study) == [("adaptive (steps=10)", "none (steps=20)", "worse")]


def test_a_gain_from_more_steps_is_not_put_down_to_guidance():
    study = study_of(np.random.default_rng(6), {5: -1}, {20: 1})
    assert headline(study).startswith("Against none (steps=5), adaptive (steps=20) is better")
