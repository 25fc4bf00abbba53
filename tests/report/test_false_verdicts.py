"""With no true effect, how often is there a verdict? Seeded simulations through the real scorer and report."""

import random
from itertools import combinations
from statistics import fmean

import pytest
import torch

import acfg
from acfg.evals import stats
from acfg.evals.records import item_unit
from acfg.evals.stats import summarize
from acfg.evals.tasks.task import Item, Request, with_independent_draws
from tests.support import counting, scripted, write_rows

MASK = 257
# Both choices have the same exact bound. Only the draws decide between them.
TIED = {"choices": ["aaabbb", "bbbaaa"], "answer": "A"}


def verdict_rate(pairs):
    found = [c["verdict"] for runs in pairs for c in acfg.compare(*runs).comparisons if c["metric"] == "acc"]
    assert len(found) == len(pairs)
    return fmean(verdict != "cannot tell" for verdict in found)


@pytest.fixture(scope="module")
def likes_a(tiny):
    row = torch.zeros(272).index_fill(0, torch.tensor(tiny.tokenizer.encode("a")), 3.0)
    return acfg.wrap(lambda ids: row.expand(*ids.shape, -1), tiny.tokenizer)


@pytest.mark.parametrize(("prompt", "copies"), [("Item {}: ", 1), ("Item {}: ", 3), ("Which? ", 1)])
def test_no_guidance_does_not_beat_itself_under_another_seed(likes_a, prompt, copies):
    """With few samples; with every row tripled; and with one prompt for all items, whose choices differ."""
    ends = [f"{i:02}" for i in range(30)]
    rows = [TIED | {"prompt": prompt.format(end), "choices": [c + end for c in TIED["choices"]]} for end in ends]
    runs = [acfg.evaluate(likes_a, rows * copies, None, samples=2, seed=seed) for seed in range(10)]
    assert verdict_rate(list(combinations(runs, 2))) <= stats.ALPHA
    assert {(row["n"], row["units"]) for run in runs for row in run.rows} == {(30 * copies, 30)}


def test_repeats_are_one_unit_in_intervals_tests_and_tuning(tiny):
    rows = [{"prompt": f"Question {i}: ", "choices": ["x", "y"], "answer": "AB"[i % 2]} for i in range(20)]
    retyped = [
        row | {"prompt": row["prompt"].upper(), "choices": ["y", "x"], "answer": "BA"[i % 2]}
        for i, row in enumerate(rows)
    ]
    guidances = [None, acfg.Static(1), acfg.Static(5)]
    once, twice, varied = (acfg.evaluate(tiny, each, guidances) for each in (rows, rows * 2, rows + retyped))
    for ours, theirs in zip(once.rows, twice.rows, strict=True):
        assert [ours[key] for key in ("value", "low", "high")] == pytest.approx(
            [theirs[key] for key in ("value", "low", "high")]
        )
    keys = ("setting", "n", "p", "low", "high", "won", "lost", "passes")
    first, second = ([[c[key] for key in keys] for c in acfg.compare(run).comparisons] for run in (once, twice))
    assert first == second and first[0][1] == 14 == acfg.compare(varied).comparisons[0]["n"]
    assert "Questions repeat in rows" in repr(twice) and "Questions repeat" not in repr(once)


def test_repeats_do_not_narrow_the_intervals_of_other_metrics():
    values = [random.Random(i).random() for i in range(15)]
    for aggregate in (None, lambda items: sum(items) / len(items)):
        assert summarize(values * 2, aggregate, [*range(15)] * 2) == pytest.approx(summarize(values, aggregate))


def test_a_few_differing_items_among_many_ties_give_no_verdict():
    assert stats.compare([0.9] * 5 + [0.5] * 995, [0.1] * 5 + [0.5] * 995).p == 1 / 16  # the t-test gives 0.025


def test_an_items_candidates_share_draws_though_their_prompts_differ(tiny, monkeypatch):
    from acfg.evals.answering import Answerer

    def item(*prompts):
        return [Request("likelihood", prompt, {"samples": 2, "seed": 0}, "x" * 20) for prompt in prompts]

    model = scripted(tiny, lambda ids: torch.zeros(len(ids), 272))
    passes = counting(model, monkeypatch)
    requests = [request for each in with_independent_draws([item("Ann", "Bo"), item("Cy", "Di")]) for request in each]
    list(Answerer(model).answer(requests, [None]))
    assert len(passes) == 8 and len({tuple(token == MASK for token in ids[-20:]) for ids in model.seen}) == 4


def test_items_whose_choices_are_prompts_are_one_unit_only_if_those_are_the_same():
    def unit(shot, story):
        prompts = [f"{shot}\n\nStory {story} {choice}\nVerdict:" for choice in ("one", "two")]
        return item_unit(Item("1", [Request("likelihood", prompt, {}, " true") for prompt in prompts], " true", "0"))

    assert unit("A shot", 7) == unit("Another", 7) != unit("A shot", 8)


def test_old_intervals_that_ignored_repeats_get_a_warning(tiny, tmp_path):
    run = acfg.evaluate(tiny, [{"prompt": "Q: ", "choices": ["x", "y"], "answer": "A"}] * 3, None, tmp_path)
    assert "too narrow" not in acfg.compare(tmp_path).text()
    write_rows(tmp_path / "items.jsonl", [{k: v for k, v in item.items() if k != "unit"} for item in run.items])
    assert "too narrow" in acfg.compare(tmp_path).text()
