"""Lists of sampler settings, tuning over them, verdicts at equal cost, and what a flipped item shows."""

import json
import re
import shutil

import pytest
import torch

import acfg
from acfg.report.plots import cost_curves, score_against_cost
from tests.made_up import write_benchmarks
from tests.report.test_report import opened, read_csv
from tests.support import edit_json, results_of, scripted, write_rows

ROWS = [{"prompt": f"q{i:02}:", "answer": "abcd"} for i in range(40)]
GENERATION = {"length": 4, "metric": "exact_match"}


@pytest.fixture(scope="module")
def model(tiny):
    """It writes "abcd" one letter a step. Two letters at once are right only under static guidance."""
    lead, letters, (wrong,) = len(tiny.tokenizer.prefix), tiny.tokenizer.encode("abcd"), tiny.tokenizer.encode("x")

    def logits(ids):
        table, has_prompt = torch.zeros(len(ids), 272), ids[lead] != tiny.mask_id
        for i, letter in enumerate(letters):
            at = len(ids) - 4 + i
            is_next = i == 0 or ids[at - 1] != tiny.mask_id
            table[at, letter] = (30 if is_next else 9 - i) if has_prompt else 0
            table[at, wrong] = 10 - i
        return table

    return scripted(tiny, logits)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    own = {"none": {"steps": [2, 4]}, "static": {"steps": [1, 2]}}
    return acfg.evaluate(
        model, ROWS, [None, acfg.Static(1)], tmp_path_factory.mktemp("run"), per_guidance=own, **GENERATION
    )


def settings_of(rows):
    return [(row["guidance"], row["sampler"]) for row in rows]


def test_each_guidance_runs_at_its_own_settings(run):
    scores = {(row["guidance"], row["sampler"]["steps"]): row["value"] for row in run.rows}
    assert scores == {("none", 2): 0, ("none", 4): 1, ("static", 1): 1, ("static", 2): 1}


def test_guidance_does_not_win_at_equal_cost_if_more_steps_do_as_well(model, run):
    report = acfg.compare(run)
    found = {c["setting"]: c for c in report.comparisons if c["guidance_against"] == "none" != c["guidance"]}
    two, one = (found[f"static w=1 (steps={steps})"] for steps in (2, 1))
    assert (two["verdict"], two["equal_cost_against"], two["equal_cost_verdict"]) == (
        "better",
        "none (steps=4)",
        "cannot tell",
    )
    assert (one["against"], one["verdict"], one["equal_cost_verdict"]) == ("none (steps=2)", "better", "better")
    assert (
        "At equal cost, static (steps=1) beats unguided decoding" in report.answer
        and "Does it help at equal cost?" in repr(report)
    )


def test_the_cost_plot_has_a_point_for_each_setting(run):
    study = acfg.compare(run).study
    (choice,) = study.contests
    curves = cost_curves(choice, study.cells, list(study.cells[0].offsets), "passes")
    points = {name: sorted(point[:2] for point in own) for name, own in curves.items()}
    assert points == {"none": [(2, 0), (4, 100)], "static": [(2, 100), (4, 100)]}
    assert len(score_against_cost(study)) == 1


@pytest.mark.parametrize("label", ["none (steps=4)", "No guidance (steps=4)", "none\n(steps=4)"])
def test_a_printed_label_can_be_the_baseline(run, label):
    report = acfg.compare(run, baseline=label)
    assert [c["against"] for c in report.comparisons] == ["none (steps=4)"] * 3
    assert "none (steps=4)" in report.answer


def test_every_printed_label_is_accepted_and_no_other(run):
    for label in set(re.findall(r"(?:none|static)(?: w=1)? \(steps=\d\)", repr(acfg.compare(run)))):
        assert {c["against"].replace(" w=1", "") for c in acfg.compare(run, baseline=label).comparisons} == {
            label.replace(" w=1", "")
        }
    with pytest.raises(ValueError, match="unknown baseline"):
        acfg.compare(run, baseline="none (steps=3)")


@pytest.mark.parametrize("tune_first", [False, True])
def test_tuning_chooses_the_sampler_for_each_guidance(model, tmp_path, tune_first):
    guidances = [None, acfg.Static(0.01), acfg.Static(1)]
    options = {"steps": [1, 2, 4], "tune_sampler": True, "tune_first": tune_first}
    run = acfg.evaluate(model, ROWS, guidances, tmp_path, **options, **GENERATION)
    report = acfg.compare(run)
    (c,) = report.comparisons
    assert (c["setting"], c["against"], c["n"]) == ("static w=1 (steps=1)", "none (steps=4)", 28)
    assert (c["verdict"], c["equal_cost_verdict"]) == ("cannot tell", "better")  # none is as good, at twice the cost
    assert sum(not row["tuning_only"] for row in run.rows) == (4 if tune_first else 9)
    assert "No guidance: steps=4. Static CFG: w=1 steps=1." in report.text("paper-markdown")
    assert "report.html" in report.write(tmp_path)


def test_lists_in_flags_and_in_configs_give_the_same_run(cli, tiny_folder, tmp_path):
    write_rows(tmp_path / "q.jsonl", ROWS[:2])
    common = ["eval", "--model", tiny_folder, "--tasks", tmp_path / "q.jsonl", "--guidance", "none", "--length", 2]
    assert cli(*common, "--temperature", "0,1", "--top-k", "none,3", "--out", tmp_path / "flags")[0] == 0
    (tmp_path / "c.yaml").write_text("temperature: [0, 1]\ntop_k: [null, 3]\n")
    assert cli(*common, "--config", tmp_path / "c.yaml", "--out", tmp_path / "config")[0] == 0
    rows = results_of(tmp_path / "flags")["rows"]
    assert rows == results_of(tmp_path / "config")["rows"]
    assert [row["sampler"] for row in rows[::2]] == [{"temperature": t, "top_k": k} for t in (0, 1) for k in (None, 3)]
    status, _, errors = cli(*common, "--temperature", 0, "--temperature", 1, "--out", tmp_path / "repeated")
    assert status == 0 and "only its last value" in errors  # as when the flag took one value
    assert results_of(tmp_path / "repeated")["settings"]["sampler"]["temperature"] == 1


def test_a_config_gives_a_guidance_its_own_sampler_and_is_repeated(cli, tiny_folder, tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", ROWS[:2])
    (tmp_path / "mine.py").write_text(
        "import acfg\nclass Mine(acfg.Guidance):\n"
        "    def __init__(self, scale=1, order=0): self.scale, self.order = scale, order\n"
        "    def hide(self, view): return view.visible[:1]\n"
    )
    guidance = {
        "none": {"sampler": {"default": None, "remdm": {"eta": 0.1}}, "defer_eos": True},
        "static": None,
        f"{tmp_path}/mine.py:Mine": {"order": 2, "steps": [1, 2]},
    }
    tasks = {str(tmp_path / "a.jsonl"): None, str(tmp_path / "b.jsonl"): {"steps": 2}}
    config = {"model": str(tiny_folder), "length": 2, "metric": "contains", "guidance": guidance, "tasks": tasks}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    status, _, errors = cli("eval", "--config", tmp_path / "c.yaml", "--out", tmp_path / "run")
    assert status == 0, errors
    rows = results_of(tmp_path / "run")["rows"]
    unguided = [("none", {"sampler": name, "defer_eos": True}) for name in ("default", "remdm(eta=0.1)")]
    of_a, of_b = (settings_of(row for row in rows if row["task"] == name) for name in "ab")
    assert of_a == [("static", None), *unguided, ("Mine", {"steps": 1}), ("Mine", {"steps": 2})]
    assert of_b == [("static", None), ("Mine", None), *unguided] and rows[-3]["options"]["order"] == 2

    assert cli("grade", tmp_path / "run")[0] == 0 and results_of(tmp_path / "run")["rows"] == rows
    (tmp_path / "again.yaml").write_text(cli("config", tmp_path / "run")[1])
    assert cli("eval", "--config", tmp_path / "again.yaml", "--out", tmp_path / "again")[0] == 0
    assert results_of(tmp_path / "again")["rows"] == rows
    assert "a sampler=remdm" in cli("eval", "--config", tmp_path / "c.yaml", "--dry-run")[1]


def test_a_likelihood_is_run_once_for_each_suffix_and_not_for_other_lists(tiny):
    rows = [{"prompt": "Hi", "choices": [" a", " b"], "answer": 0}]
    run = acfg.evaluate(tiny, rows, None, suffix=["", "."], temperature=[0, 1], metric="acc")
    assert [row["sampler"] for row in run.rows] == [{"suffix": ""}, {"suffix": "."}]
    assert run.items[0]["outputs"][0]["value"] != run.items[1]["outputs"][0]["value"]


def test_settings_for_a_guidance_that_does_not_run_are_refused(tiny):
    with pytest.raises(ValueError, match="unknown guidance in per_guidance 'adaptive'"):
        acfg.evaluate(tiny, ROWS, None, per_guidance={"adaptive": {"steps": 2}})


def test_a_flipped_item_shows_its_question_and_two_different_picks(tiny, tmp_path, browser):
    own = [{"prompt": f"Part one.\n\nPart {i}:", "choices": [f"a{i}", f"{i} bbb bb"], "answer": "A"} for i in range(14)]
    tasks = [{"own": own}, "arc_challenge", "winogrande", "truthfulqa_mc1"]
    data = write_benchmarks(tmp_path / "data")
    run = acfg.evaluate(tiny, tasks, [None, acfg.Static(6)], shots=1, samples=1, seeds=[1, 2], data_dir=data)
    acfg.compare(run).write(tmp_path)
    flipped = read_csv(tmp_path / "report-flipped.csv")
    assert {row["task"] for row in flipped} == {"own", *tasks[1:]}
    assert {"acc", "acc_norm"} <= {row["metric"] for row in flipped} and {row["seed"] for row in flipped} == {"1", "2"}
    for row in flipped:
        marks = [row["mark"], row["mark_against"]]
        assert (
            row["pick"] != row["pick_against"] and marks == ["right", "wrong"][:: 1 if row["outcome"] == "won" else -1]
        )
        assert (
            len(re.findall(r"doubled|Twice|Part \d", row["question"])) == 1 and "life expectancy" not in row["question"]
        )
        if row["task"] == "winogrande":
            assert re.fullmatch(r"Twice \d+ is _ exactly.", row["question"]) and row["pick"].isdigit()
        else:
            assert row["pick" if row["outcome"] == "won" else "pick_against"] == row["answer"]
    assert all(row["question"].startswith("Part one") for row in flipped if row["task"] == "own")

    with opened(browser, tmp_path / "report.html") as page:
        page.set_viewport_size({"width": 390, "height": 700})
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        picks = page.locator(".flip .pick").all_inner_texts()
        assert picks and all(ours != theirs for ours, theirs in zip(picks[::2], picks[1::2], strict=True))
        repeat = page.inner_text("#repeat")
        for text in ("acfg eval --config", "winogrande", results_of(run.path)["model"]["fingerprint"], "torch 2."):
            assert text in repeat
        latex, markdown = page.locator(".for-paper pre").all_text_contents()
        assert latex == (tmp_path / "report-paper.tex").read_text() and not page.locator("a[href^=report]").count()
        assert markdown == (tmp_path / "report-paper.md").read_text()


def test_the_papers_table_keeps_the_level_and_the_subset_and_bolds_no_ties(tiny):
    run = acfg.evaluate(tiny, "countdown_generated:3", [None, acfg.Static()], limit=2, shots=0, length=2)
    text = acfg.compare(run).text("paper-markdown")
    assert r"| Method | countdown_generated:3\* | Cost |" in text and "**" not in text and "Static CFG: w=0.5." in text


def test_a_metric_without_a_verdict_stays_in_the_papers_table(run, tmp_path):
    shutil.copytree(run.path, tmp_path, dirs_exist_ok=True)
    rows = results_of(tmp_path)["rows"]
    corpus = [
        row | {"metric": "bleu", "is_mean": False, "is_binary": False, "value": 20 + i} for i, row in enumerate(rows)
    ]
    edit_json(tmp_path / "results.json", rows=rows + corpus)
    lines = acfg.compare(tmp_path).text("paper-markdown").split("\n\n")[1].split("\n")
    assert "rows bleu†" in lines[0] and [line.split(" | ")[2] for line in lines[2:]] == ["20", "21", "22", "**23**"]


def test_the_trace_shows_line_breaks_and_changed_steps_on_a_phone(tiny, tmp_path, browser):
    (result,) = acfg.generate(tiny, "One\n" + "w" * 90, acfg.Adaptive(4), length=6, trace=True)
    result.trace.save(tmp_path / "t.html")
    changed = [
        i
        for i, step in enumerate(result.trace.steps)
        if any(c.revealed and (c.token, True) != (c.unguided_token, c.unguided_revealed) for c in step.choices)
    ]
    with opened(browser, tmp_path / "t.html") as page:
        page.set_viewport_size({"width": 390, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("#tokens .line-break").first.evaluate("span => span.getClientRects()[0].width") > 4
        assert page.locator("#marks span").count() == len(changed) > 0
        page.locator("#marks span").last.click()
        assert page.inner_text("#counter") == f"Step {changed[-1] + 1} of 6"


def pairs_of(report):
    return [(c["setting"], c["against"]) for c in report.comparisons]


def test_a_guidance_is_compared_with_no_guidance_at_the_same_sampler_settings(model):
    own = {"none": {"steps": [1, 2, 4]}}
    report = acfg.compare(
        acfg.evaluate(model, ROWS[:8], [None, acfg.Static(1)], steps=2, per_guidance=own, **GENERATION)
    )
    assert pairs_of(report)[0] == ("static w=1", "none (steps=2)") and report.answer.startswith("Guidance helps")


def test_a_baselines_label_is_found_in_each_model(model, tiny, tmp_path):
    runs = [
        acfg.evaluate(each, ROWS[:2], None, tmp_path / name, steps=[2, 4], **GENERATION)
        for name, each in (("a", model), ("b", tiny))
    ]
    expected = [(f"none ({name} steps=2)", f"none ({name} steps=4)") for name in "ab"]
    assert pairs_of(acfg.compare(*runs, baseline="none (steps=4)")) == expected


def test_the_sampler_is_tuned_across_runs(tiny):
    runs = [
        acfg.evaluate(tiny, ROWS[:10], guidance, steps=steps, tune_sampler=True, **GENERATION)
        for guidance, steps in ((None, [2, 4]), (acfg.Static(1), [1, 2]))
    ]
    ((ours, theirs),) = pairs_of(acfg.compare(*runs))
    assert ours.endswith("steps=1)") and theirs.endswith("steps=2)")  # all score 0, so the first wins


def test_levels_that_are_tuned_together_need_the_same_lists(tiny):
    own = {f"countdown_generated:{level}": {"steps": [level - 2, level]} for level in (3, 4)}
    with pytest.raises(ValueError, match="tuned together"):
        acfg.evaluate(tiny, list(own), None, limit=2, per_task=own, tune_sampler=True)


def test_a_list_of_suffixes_is_repeated_by_its_config(cli, tiny, tmp_path):
    write_rows(tmp_path / "q.jsonl", ROWS[:1])
    run = acfg.evaluate(tiny, tmp_path / "q.jsonl", None, tmp_path / "run", suffix=[".", " end"], length=1)
    (tmp_path / "c.yaml").write_text(cli("config", run.path)[1])
    assert cli("eval", "--config", tmp_path / "c.yaml", "--out", tmp_path / "again")[0] == 0
    assert results_of(tmp_path / "again")["rows"] == run.rows
