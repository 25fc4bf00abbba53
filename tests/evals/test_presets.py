"""The authors' evaluation protocols, and the work that is skipped when one metric is selected."""

import json
import re
from copy import copy
from pathlib import Path

import lm_eval.tasks
import pytest

import acfg
from acfg.evals.identity import with_identities
from acfg.evals.keywords import spec_of
from acfg.evals.spec import PRESETS, Spec
from tests.support import regraded, resolved, scripted, write_rows


def built(name, data, **options):
    (task,) = resolved(Spec([name], str(data), limit=1, **options))
    return task, task.items[0].requests[0]


def test_each_author_runs_gsm8k_in_their_own_way(made_up_benchmarks):
    task, request = built("gsm8k", made_up_benchmarks, preset="llada")
    assert (task.name, task.shots, request.settings["length"], request.prompt.count("####")) == ("gsm8k", 5, 1024, 5)
    task, request = built("gsm8k", made_up_benchmarks, preset="dream")
    assert (task.name, task.shots, request.prompt.count("The answer is")) == ("gsm8k_cot", 8, 8)
    assert request.settings.items() >= {"length": 256, "schedule": "dream", "order": "entropy", "top_p": 0.95}.items()
    _, request = built("gsm8k", made_up_benchmarks, preset="llada-instruct")
    assert len(request.prompt) == 2 * 4 + 1 and request.settings.items() >= {"length": 512, "defer_eos": True}.items()
    asked = {"shots": 1, "chat": False, "sampler": {"block": 16}}
    task, request = built("gsm8k", made_up_benchmarks, preset="llada-instruct-blocks", **asked)
    assert (task.shots, type(request.prompt), request.settings["length"], request.settings["block"]) == (
        1,
        str,
        256,
        16,
    )


def test_every_recipe_names_a_task_of_the_harness_and_valid_settings():
    root = Path(lm_eval.tasks.__file__).parent  # indexing all of it would take seconds
    folders = "arc bbh benchmarks gpqa gsm8k hellaswag humaneval ifeval mbpp mmlu piqa race truthfulqa winogrande"
    files = [path for folder in folders.split() for path in (root / folder).rglob("*.yaml")]
    known = {name for path in files for name in re.findall(r"(?m)^(?:task|group): *\W?(\w+)", path.read_text())}
    for name, preset in PRESETS.items():
        for task in preset.recipes:
            assert task in known
            assert Spec([task], preset=name).for_task(task).sampler == preset.recipes[task].sampler


def test_static_takes_lladas_scale_for_each_task_unless_one_is_given():
    spec = spec_of("general,sudoku", ["static", acfg.Static(3), acfg.Adaptive()], {}, None, None, preset="llada")
    by_task = {task: [each.guidance for each in own] for task, own in with_identities(spec, "").guidances_of.items()}
    scales = {task: guidances[0].scale for task, guidances in by_task.items()}
    assert (
        scales.items() >= {"mmlu": 0, "arc_challenge": 0.5, "truthfulqa_mc2": 2, "winogrande": 0, "sudoku": 0.5}.items()
    )
    assert all(guidances[1:] == [acfg.Static(3), acfg.Adaptive()] for guidances in by_task.values())


def test_the_command_applies_that_scale(cli, tiny_folder, made_up_benchmarks, tmp_path):
    flags = "--tasks truthfulqa_mc2,piqa --preset llada --guidance static --limit 1 --samples 1"
    assert (
        cli("eval", *flags.split(), "--model", tiny_folder, "--data-dir", made_up_benchmarks, "--out", tmp_path)[0] == 0
    )
    assert {(row["task"], row["scale"]) for row in acfg.open_run(tmp_path).rows} == {
        ("truthfulqa_mc2", 2),
        ("piqa", 0.5),
    }


@pytest.mark.parametrize(("preset", "solved"), [("paper", 0), ("dream", 1)])
def test_dreams_sudoku_grader_drops_spaces(preset, solved):
    task, _ = built("sudoku_generated:10", ".", preset=preset)
    assert task.grade([[{"text": " ".join(task.items[0].target)}]])[0][0].value == solved


def test_an_old_folder_applies_its_preset_only_to_planning_tasks(tiny, made_up_benchmarks, tmp_path):
    run = acfg.evaluate(tiny, "gsm8k", None, tmp_path, limit=1, length=2, data_dir=made_up_benchmarks)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["loading"]
    manifest["settings"]["preset"] = "dream"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert regraded(tmp_path)["rows"] == run.rows


def test_the_greedy_match_is_what_generation_gives_with_or_without_the_likelihood(tiny, tmp_path):
    guidances, context = [None, acfg.Static(2), acfg.ShortContext(2, 2, plausibility=0.5)], "One two three"
    rows = [{"text": f"{context} {word}"} for word in ("", "a", "bc", "b")]
    write_rows(tmp_path / "lambada_openai/test.jsonl", rows)

    def logits(ids):  # spells " a" after the context
        table = tiny.logits(ids)
        table[-3, tiny.tokenizer.encode(" ")] += 100
        table[-2, tiny.tokenizer.encode("a")] += 100
        return table

    model = scripted(tiny, logits)
    both, match = (
        acfg.evaluate(model, "lambada_openai", guidances, data_dir=tmp_path, suffix=".", metric=metric)
        for metric in (None, "acc")
    )
    flags = [[item["outputs"][0]["greedy"] for item in run.items] for run in (both, match)]
    assert flags[0] == flags[1] == [False, True, False, False] * 3
    assert {row["metric"] for row in match.rows} == {"acc"} and "value" not in match.items[0]["outputs"][0]
    assert both.items[0]["passes"] == 1  # one token's match is read from its likelihood's pass
    assert sum(item["passes"] for item in match.items) < sum(item["passes"] for item in both.items)


@pytest.mark.parametrize(
    ("form", "score"), [("{}. Paris", 1), ("**({})**", 1), ("{}", 1), ("{}.Paris", 1), ("{}ut no", 0), ("E. {}", 0)]
)
def test_llada_instructs_mmlu_reads_the_letter(mmlu_by_letter, form, score):
    (scores,) = mmlu_by_letter.grade([[{"text": form.format(mmlu_by_letter.items[0].target)}]])
    assert scores[0].value == score


@pytest.fixture(scope="module")
def mmlu_by_letter(made_up_benchmarks):
    (task,) = resolved(Spec(["mmlu_anatomy_generative"], str(made_up_benchmarks), limit=1))
    task.recipe = PRESETS["llada-instruct"].recipes["mmlu_generative"]
    return task


def test_zero_shot_math_reports_math_verify_first(tmp_path, monkeypatch):
    rows = [{"problem": "What is 1 + 1?", "solution": r"It is $\boxed{2}$.", "level": "1", "type": "Algebra"}]
    for split in ("train", "test"):
        write_rows(tmp_path / f"minerva_math_algebra/{split}.jsonl", rows)
    task, _ = built("minerva_math_algebra", tmp_path, shots=0)
    task.recipe = PRESETS["llada-instruct"].recipes["minerva_math"]
    (scores,) = task.grade([[{"text": r"So we get $\boxed{2}$."}]])
    assert [(score.metric, score.value) for score in scores] == [("math_verify", 1), ("exact_match", 0)]
    monkeypatch.setattr("acfg.evals.tasks.harness_task.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"acfg\[math\]"):
        built("minerva_math", tmp_path)


def test_dream_is_warned_beyond_its_trained_context_and_its_preset_cuts_only_likelihoods(small, caplog):
    dream = copy(small("dream").model)
    dream.max_length, dream.name = 131072, "a long Dream"
    rows = [{"prompt": f"{i} " + "qz " * 400, "answer": "a"} for i in range(4)]
    (cut,) = acfg.evaluate(
        dream, [row | {"choices": ["a", "b"]} for row in rows], None, shots=3, length=1, preset="dream"
    ).items
    assert cut["shortened"] and len(dream.tokenizer.encode(cut["prompt"])) < 2048 and "trained on" not in caplog.text
    (whole,) = acfg.evaluate(
        dream, rows, None, shots=3, length=1, preset="dream"
    ).items  # its script cuts no prompt here
    assert not whole["shortened"] and "a long Dream was trained on up to 2,048 tokens" in caplog.text
