"""What a study needs: tuning first, seeds, lists of the sampler's settings, a system prompt, and prompts that fit."""

import copy
from collections import Counter
from statistics import fmean

import pytest

import acfg
from acfg.evals.store import RunFolder
from acfg.util.progress import Progress
from tests.support import counting, regraded

QUIZ = [{"prompt": f"Question {i}: which?", "choices": ["a", "b", "c"], "answer": "abc"[i % 3]} for i in range(40)]
GRID = [None, *(kind(scale) for kind in (acfg.Static, acfg.Adaptive, acfg.RandomRemask) for scale in (1, 4, 16))]
COSTS = ("passes", "passes_against", "seconds", "seconds_against", "network_tokens", "network_tokens_against")


def findings(run):
    return [{key: value for key, value in row.items() if key not in COSTS} for row in acfg.compare(run).comparisons]


@pytest.mark.parametrize("tune_random", [False, True])
def test_tuning_first_gives_the_whole_grids_verdicts_from_fewer_answers(tiny, tune_random):
    rows = QUIZ + QUIZ[:4]  # repeats of a question fall on one side
    whole, staged = (
        acfg.evaluate(tiny, rows, GRID, tune=0.25, tune_first=first, tune_random=tune_random, metric="acc")
        for first in (False, True)
    )
    assert findings(staged) == findings(whole) and {row["n"] for row in findings(staged)} == {30}
    held_out = Counter((item["guidance"], item["scale"]) for item in staged.items if not item["tuning"])
    assert sorted(name for name, _ in held_out) == ["adaptive", "none", "random", "static"]
    assert len(RunFolder(staged.path).answers()) == 3 * (10 * len(GRID) + 30 * 4)
    assert regraded(staged.path)["rows"] == staged.rows
    with pytest.raises(ValueError, match=r"already tuned with tune=0\.25"):
        acfg.compare(staged, tune=0.5)


def test_tune_only_skips_the_test_items_and_its_answers_are_reused(tiny, tmp_path, monkeypatch):
    tuned = acfg.evaluate(tiny, QUIZ, GRID, tmp_path, tune_only=True)
    assert {row["n"] for row in tuned.rows} == {12} and not acfg.compare(tuned).comparisons
    assert "only the tuning items" in repr(tuned)
    passes = counting(tiny, monkeypatch)
    final = acfg.evaluate(tiny, QUIZ, GRID[:4], tmp_path, tune_first=True, metric="acc")
    # Two passes for each held-out item's inputs: its candidates have two tokens, and share the first and the masks.
    assert len(passes) == 2 * 5 * 28 and "ran in this folder before" not in repr(final)
    # A lone setting, picked by the user from the tuning run, is still scored on the other items alone.
    report = acfg.compare(acfg.evaluate(tiny, QUIZ, GRID[:2], tmp_path, tune_first=True))
    assert {(row["n"], row["held_out"]) for row in report.comparisons} == {(28, True)}


def test_one_progress_bar_covers_both_stages_of_tuning(tiny, monkeypatch):
    shown, show = [], Progress.show

    def watched(progress, text, share):
        show(progress, text, share)
        if "item runs" in text:
            shown.append(("tuning item" in text, progress.row.completed))

    monkeypatch.setattr(Progress, "show", watched)
    acfg.evaluate(tiny, QUIZ[:10], GRID[1:4], tune_first=True, metric="acc")
    shares = [share for _, share in shown]
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)
    # Static guidance takes two passes for any number of scales, and 3 of the 10 items are for tuning.
    assert max(share for is_first, share in shown if is_first) == pytest.approx(0.3, abs=0.01)


def test_seeds_run_the_same_items_and_the_item_stays_the_unit(tiny):
    rows = [row | {"choices": ["aaaa", "bbbb", "cccc"], "answer": row["answer"] * 4} for row in QUIZ]
    settings = {"limit": 12, "samples": 1, "metric": "acc"}
    pooled = acfg.evaluate(tiny, rows, [None, acfg.Static(4)], seeds=[0, 1, 2], **settings)
    alone = acfg.evaluate(tiny, rows, [None, acfg.Static(4)], **settings)
    assert Counter(item["item"] for item in pooled.items) == {item["item"]: 6 for item in alone.items}
    for row, single in zip(pooled.rows, alone.rows, strict=True):
        assert row["n"] == 12 and row["by_seed"]["0"] == single["value"]
        assert row["value"] == pytest.approx(fmean(row["by_seed"].values()))
    assert any(len(set(row["by_seed"].values())) > 1 for row in pooled.rows)
    (comparison,) = acfg.compare(pooled).comparisons
    assert comparison["n"] == 12 and "seeds: " in repr(acfg.compare(pooled))
    assert comparison["difference"] == pytest.approx(pooled.rows[1]["value"] - pooled.rows[0]["value"])


def test_lists_of_steps_and_caches_give_what_each_gives_alone(tiny):
    settings = {"limit": 2, "shots": 0, "length": 4, "stop_at_eos": False}
    tasks = ["countdown_generated:3", {"quiz": QUIZ}]
    run = acfg.evaluate(tiny, tasks, ["none", "adaptive"], steps=[2, 4], cache=["none", "dual"], refresh=3, **settings)
    assert Counter(item["task"] for item in run.items) == {"countdown_generated": 2 * 2 * 4, "quiz": 2 * 2}
    alone = acfg.evaluate(tiny, tasks[0], ["none", "adaptive"], steps=2, cache="dual", refresh=3, **settings)
    own = [item for item in run.items if item["sampler"] == {"steps": 2, "cache": "dual"}]
    assert [(i["outputs"][0]["text"], i["passes"]) for i in own] == [
        (i["outputs"][0]["text"], i["passes"]) for i in alone.items
    ]
    pairs = {(row["setting"], row["against"]) for row in acfg.compare(run).comparisons}
    assert ("adaptive w=0.5 rho=0.7 (steps=4 cache=dual)", "none (steps=4 cache=dual)") in pairs
    assert ("none (steps=4 cache=dual)", "none (steps=2 cache=none)") in pairs


def test_cost_counts_tokens_so_a_short_context_is_cheap(tiny):
    run = acfg.evaluate(tiny, QUIZ[:1], [None, acfg.Static(), acfg.ShortContext(keep=2)])
    whole = len(tiny.tokenizer.prefix) + len(QUIZ[0]["prompt"]) + 2
    tokens = {
        row["guidance"]: row["network_tokens"] / row["network_tokens_against"] for row in acfg.compare(run).comparisons
    }
    assert tokens == pytest.approx({"static": 2, "short": 1 + (len(tiny.tokenizer.prefix) + 4) / whole})


def test_a_system_prompt_comes_first_in_text_and_conversations(tiny_chat):
    own = [{"messages": [{"role": "system", "content": "Own."}, {"role": "user", "content": "Q"}], "answer": "a"}]
    prompts = [
        acfg.evaluate(tiny_chat, rows, None, system="Be brief.", length=1, chat=chat).items[0]["prompt"]
        for rows, chat in ((QUIZ[:1], False), (QUIZ[:1], True), (own, False))
    ]
    assert prompts[0] == f"Be brief.\n\n{QUIZ[0]['prompt']}"
    assert [message["content"] for message in prompts[1]] == ["Be brief.", QUIZ[0]["prompt"]]
    assert [message["content"] for message in prompts[2]] == ["Be brief.\n\nOwn.", "Q"]


def with_context(model, tokens):
    model = copy.copy(model)
    model.max_length = tokens
    return model


def test_a_prompt_that_is_too_long_loses_its_earliest_examples(tiny):
    long = {"prompt": "A long\n\nquestion " + "x" * 30, "choices": ["a", "b" * 12], "answer": "a"}
    rows = [*QUIZ[:3], QUIZ[3], long]
    run = acfg.evaluate(with_context(tiny, 100), rows, None, shots=3, samples=1, system="Sys")
    short, cut = run.items
    assert short["shortened"] == 0 and short["prompt"].count("Question") == 4
    assert cut["prompt"] == f"Sys\n\nQuestion 2: which? c\n\n{long['prompt']}" and "prompt" not in cut["outputs"][0]
    assert {row["shortened"] for row in run.rows} == {1} and "1 prompts lost their earliest examples" in repr(run)
    assert regraded(run.path)["rows"] == run.rows
    with pytest.raises(ValueError, match="item 5: the input is too long"):  # the question itself is never cut
        acfg.evaluate(with_context(tiny, 50), rows, None, shots=3, samples=1)


def test_shortening_keeps_the_tasks_instruction(tiny):
    (whole,) = acfg.evaluate(tiny, "countdown_generated:3", None, limit=1, length=2).items
    (cut,) = acfg.evaluate(
        with_context(tiny, len(whole["prompt"])), "countdown_generated:3", None, limit=1, length=2
    ).items
    instruction, _, *rest = whole["prompt"].split("\n\n")
    assert cut["prompt"].split("\n\n") == [instruction, *rest]


def test_a_conversation_that_is_too_long_loses_its_earliest_turns(tiny_chat, made_up_benchmarks):
    settings = {"data_dir": made_up_benchmarks, "limit": 1, "chat": True, "length": 2, "system": "Sys"}
    (whole,) = acfg.evaluate(tiny_chat, "gsm8k", None, **settings).items
    size = len(tiny_chat.tokenizer.encode_chat(whole["prompt"])) + 2
    (cut,) = acfg.evaluate(with_context(tiny_chat, size - 1), "gsm8k", None, **settings).items
    assert cut["prompt"] == whole["prompt"][:1] + whole["prompt"][3:]
