"""Evaluation from Python, and a user's own guidance in runs, reports and commands."""

import csv
import json
import random
import shutil
import sys
from dataclasses import InitVar, dataclass, field
from html import unescape
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch

import acfg
from reference.checkpoint import write_checkpoint
from tests.support import counting, items_of, results_of, write_rows

ROWS = [{"prompt": f"Question number {i}:", "choices": [f"a{i}", f"{i}b"], "answer": "AB"[i % 2]} for i in range(12)]
STRIDE = """
import acfg

START = 0

def every(positions, step):
    return positions[START::step]

class Stride(acfg.Guidance):
    def __init__(self, stride=2):
        self.step = stride

    def hide(self, view):
        return every(view.visible, self.step)
"""


def in_a_notebook(cell, module="__main__"):
    namespace = {"__name__": module} if module else {}
    exec(cell, namespace)
    return namespace["Stride"]


@pytest.fixture
def command(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_rows(tmp_path / "quiz.jsonl", ROWS)
    (tmp_path / "mine.py").write_text(STRIDE)

    def run(*flags):
        return cli("eval", "--model", tiny_folder, "--device", "cpu", "--tasks", "quiz.jsonl", "--out", "run", *flags)

    yield run
    sys.modules.pop("mine", None)


def values_of(items):
    return [output["value"] for item in items for output in item["outputs"]]


def test_python_and_the_command_share_a_run(command, tiny, tmp_path, monkeypatch):
    flags = ["--guidance", "none,adaptive,short,mine.py:Stride", "--scale", 2, "--keep", 3, "--temperature", 1]
    assert (
        command(*flags, "--tasks", "quiz.jsonl,countdown_generated:3", "--limit", 2, "--length", 2, "--shots", 0)[0]
        == 0
    )
    before, passes = results_of(tmp_path / "run"), counting(tiny, monkeypatch)
    stride = import_module("mine").Stride()
    stride.scale = 2
    guidances = [None, acfg.Adaptive(2), acfg.ShortContext(2, 3), stride]
    tasks = ["quiz.jsonl", "countdown_generated:3"]
    run = acfg.evaluate(tiny, tasks, guidances, "run", limit=2, shots=0, length=2, temperature=1)
    assert not passes and not (tmp_path / "run/earlier").exists()
    assert (run.rows, run.items) == (before["rows"], items_of(tmp_path / "run"))
    assert acfg.open_run("run").rows == run.rows and len(pd.DataFrame(run.items)) == 2 * 2 * 4


def test_options_form_a_grid_and_belong_to_the_identity(command, cli, tiny, tmp_path):
    status, output, _ = command("--guidance", "none,adaptive,mine.py:Stride", "--option", "stride=2,3", "--scale", 3)
    assert status == 0 and "w=3 stride=2" in output and "w=3 stride=3" in output
    run, kind = acfg.open_run(tmp_path / "run"), in_a_notebook(STRIDE)
    own = [row for row in run.rows if row["guidance"] == "Stride" and row["metric"] == "acc"]
    assert [(row["scale"], row["options"]["stride"]) for row in own] == [(3, 2), (3, 3)]
    for stride in (2, 3):
        guidance = kind(stride)
        guidance.scale = 3
        expected = acfg.loglikelihood(tiny, [(r["prompt"], f" {c}") for r in ROWS for c in r["choices"]], guidance)
        stored = values_of(item for item in run.items if item["options"].get("stride") == stride)
        assert stored == pytest.approx([result.value for result in expected], abs=1e-3)

    comparisons = acfg.compare(run).comparisons
    assert {(c["guidance"], c["guidance_against"], c["held_out"]) for c in comparisons} == {
        ("adaptive", "none", True),
        ("Stride", "none", True),
        ("Stride", "adaptive", True),
    }
    (tmp_path / "mine.py").unlink()  # grading and reporting need neither the class nor the model
    assert cli("grade", "run")[0] == cli("report", "run")[0] == 0
    with open("run/report-comparisons.csv", newline="") as file:
        assert list(csv.DictReader(file)) == [
            {k: "" if v is None else str(v) for k, v in c.items()} for c in comparisons
        ]
    against = acfg.compare(run, baseline=acfg.Adaptive).comparisons
    assert {(c["guidance"], c["guidance_against"]) for c in against} == {("none", "adaptive"), ("Stride", "adaptive")}
    with pytest.raises(ValueError, match="unknown baseline 'static'"):
        acfg.compare(run, baseline="static")


@pytest.mark.parametrize("reference", ["mine.py:Stride", "package.mine:Stride"])
def test_an_edited_file_is_computed_again(command, tmp_path, reference):
    def computed(source):
        (tmp_path / "package").mkdir(exist_ok=True)
        for path in (tmp_path / "mine.py", tmp_path / "package/mine.py"):
            path.write_text(source)
        before = len(list(tmp_path.glob("run/answers/*")))
        try:
            assert command("--guidance", reference, "--limit", 1)[0] == 0
        finally:
            sys.modules.pop("package.mine", None), sys.modules.pop("package", None)
        return len(list(tmp_path.glob("run/answers/*"))) > before

    assert [computed(STRIDE), computed(STRIDE), computed(STRIDE.replace("START = 0", "START = 1 "))] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "edit",
    [("START = 0", "START = 1"), ("[START::step]", "[START:-1:step]"), ("self.step)", "self.step + 1)"), ("=2", "=3")],
)
@pytest.mark.parametrize("module", ["__main__", None])
def test_an_edited_notebook_class_is_computed_again(tiny, tmp_path, monkeypatch, edit, module):
    def passes_for(cell):
        passes.clear()
        acfg.evaluate(tiny, ROWS[:1], in_a_notebook(cell, module)(), tmp_path)
        return len(passes)

    passes = counting(tiny, monkeypatch)
    assert passes_for(STRIDE) > 0 and passes_for(STRIDE) == 0 and passes_for(STRIDE.replace(*edit)) > 0


def test_what_cannot_be_hashed_is_never_reused(tiny, tmp_path, monkeypatch):
    guidance, passes = in_a_notebook(STRIDE)(), counting(tiny, monkeypatch)
    guidance.hidden_state = (i for i in range(3))
    for _ in range(2):
        passes.clear()
        acfg.evaluate(tiny, ROWS[:1], guidance, tmp_path)
        assert passes


def test_subclasses_keep_their_own_options_and_names(tiny):
    class Strided(acfg.Adaptive):  # it inherits an == that ignores its stride
        def __init__(self, stride, **options):
            super().__init__(**options)
            self.stride = 10 * stride

    changed = Strided(4)
    changed.stride = 7
    run = acfg.evaluate(tiny, ROWS[:1], [Strided(2), Strided(3, rho=0.5), Strided(2), changed, "none"])
    assert [(item["guidance"], item["options"].get("stride"), item["rho"]) for item in run.items] == [
        ("Strided", 2, 0.7),
        ("Strided", 3, 0.5),
        ("Strided", 7, 0.7),
        ("none", None, None),
    ]
    secret = Strided(2)
    secret.other = 1
    with pytest.raises(ValueError, match="two different guidances would both be labelled"):
        acfg.evaluate(tiny, ROWS[:1], [Strided(2), secret])


def test_versions_of_a_class_in_two_runs_are_compared_and_not_merged(tiny, tmp_path):
    cells = {"old": STRIDE, "new": STRIDE.replace("START = 0", "START = 1")}
    runs = [acfg.evaluate(tiny, ROWS, [None, in_a_notebook(cell)()], tmp_path / name) for name, cell in cells.items()]
    assert {(c["setting"], c["against"]) for c in acfg.compare(*runs).comparisons} == {
        ("Stride w=0.5 stride=2", "none"),
        ("Stride w=0.5 stride=2 (new)", "none"),
        ("Stride w=0.5 stride=2 (new)", "Stride w=0.5 stride=2"),
    }


def test_the_built_in_guidances_have_flags(command, tiny, weak_folder, tmp_path):
    flags = ["--guidance", "short,negative,model", "--keep", "2,4", "--weak-model", weak_folder, "--limit", 1]
    flags += ["--negative-prompt", "No, never", "--negative-prompt", "x" * 50, "--plausibility", 0.1]
    assert command(*flags)[0] == 0
    weak, items = acfg.load(weak_folder, device="cpu"), items_of(tmp_path / "run")
    guidances = [acfg.ShortContext(keep=2), acfg.ShortContext(keep=4), acfg.NegativePrompt("No, never")]
    guidances += [acfg.NegativePrompt("x" * 50), acfg.WeakModel(weak)]
    for item, guidance in zip(items, guidances, strict=True):
        expected = acfg.loglikelihood(tiny, [(item["prompt"], o["candidate"]) for o in item["outputs"]], guidance)
        assert values_of([item]) == pytest.approx([result.value for result in expected], abs=1e-3)
        assert item["options"]["plausibility"] == 0.1


def test_a_dry_run_counts_the_weak_passes_own_tokens(command, tiny, monkeypatch):
    output = command("--guidance", "short,negative", "--keep", "2,99", "--negative-prompt", "No", "--dry-run")[1]
    lengths = counting(tiny, monkeypatch)
    acfg.evaluate(tiny, ROWS, [acfg.ShortContext(keep=2), acfg.ShortContext(keep=99), acfg.NegativePrompt("No")])
    assert ["all", "12", f"{len(lengths):,}", f"{sum(lengths):,}"] in [line.split()[:4] for line in output.splitlines()]


def test_a_weak_model_with_new_weights_is_computed_again(tiny, tmp_path, monkeypatch):
    module = torch.nn.Embedding(272, 272)
    guidance, passes = acfg.WeakModel(acfg.wrap(module, tiny.tokenizer)), counting(tiny, monkeypatch)
    computed = []
    for change in (0, 0, 1):
        passes.clear()
        module.weight.data[0, 0] += change
        acfg.evaluate(tiny, ROWS[:1], guidance, tmp_path)
        computed.append(bool(passes))
    assert computed == [True, False, True]


def test_a_mistake_shows_the_users_lines_and_moves_no_results(command, tiny, tmp_path):
    command("--limit", 1)
    before = (tmp_path / "run/results.json").read_text()
    status, _, errors = command("--guidance", "mine.py:Stride", "--option", "stride=0")
    assert status == 2 and "acfg: Stride failed: ValueError" in errors
    assert 'mine.py", line 7, in every' in errors and "planner.py" not in errors
    with pytest.raises(ValueError, match="cache needs"):
        wrapped = acfg.wrap(torch.nn.Embedding(272, 272), tiny.tokenizer)
        acfg.evaluate(wrapped, "countdown_generated:3", acfg.Adaptive(), "run", limit=1, cache="weak")
    assert (tmp_path / "run/results.json").read_text() == before and not (tmp_path / "run/earlier").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--guidance", "lost.py:Stride"], "there is no file lost.py"),
        (["--guidance", "mine.py:Strid"], "no subclass of acfg.Guidance named 'Strid': it has Stride"),
        (["--guidance", "no.such:Stride"], "no.such could not be imported"),
        (["--guidance", "mine.py"], "mine.py:Class"),
        (["--guidance", "mine.py:Stride", "--option", "strid=2"], "strid does not apply to guidance 'Stride'"),
        (["--guidance", "mine.py:Stride", "--option", "stride"], "NAME=VALUE"),
        (["--guidance", "negative"], "needs negative_prompt"),
        (["--guidance", "model"], "needs weak_model"),
        (["--guidance", "short", "--keep", "1.5"], "--keep must be whole numbers"),
        (["--weak-model", "./unused"], "weak_model does not apply"),
        (["--plausibility", "2"], "plausibility must be a number from 0 to 1"),
    ],
    ids=str,
)
def test_bad_flags_are_refused_before_the_model_loads(command, flags, cause):
    status, _, errors = command(*flags, "--model", "./not-loaded")
    assert status == 2 and cause in errors


def test_generate_and_score_take_a_class(command, cli, tiny, tiny_folder):
    flags = ["--model", tiny_folder, "--guidance", "mine.py:Stride", "--option", "stride=3", "--json"]
    guidance = in_a_notebook(STRIDE)(3)
    assert json.loads(cli("generate", "Hello", "--length", 4, *flags)[1])["ids"] == (
        acfg.generate(tiny, "Hello", guidance, length=4)[0].ids
    )
    assert json.loads(cli("score", "Hello", "a", *flags)[1])["value"] == (
        acfg.loglikelihood(tiny, [("Hello", "a")], guidance)[0].value
    )
    assert "one value for each option" in cli("generate", "Hello", *flags, "--option", "stride=4")[2]


def test_the_chat_switches_to_a_named_class(command, cli, tiny_chat, monkeypatch):
    lines = iter(["/guidance Stride 2", "/compare Hi", "/guidance mine.py:Stride", "/quit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    flags = ["--model", tiny_chat.name, "--length", 2, "--guidance", "adaptive,mine.py:Stride", "--option", "stride=3"]
    _, output, errors = cli("chat", *flags)
    assert "Now: Stride(step=3, scale=2.0)" in errors and "--- Stride" in output and "unknown guidance" in errors


@pytest.mark.parametrize("form", [list, iter, pd.DataFrame, lambda rows: {"rows": rows}, lambda rows: [rows]])
def test_rows_in_memory_are_a_task_like_their_file(tiny, cli, tmp_path, form):
    rows = [
        {"question": "One?", "A": "x", "B": "y", "C": "z", "answer": "C"},
        {"question": "Two?", "A": "x", "B": "y", "answer": "A"},
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    expected, run = (
        acfg.evaluate(tiny, t, None, o) for t, o in ((tmp_path / "rows.jsonl", None), (form(rows), tmp_path / "run"))
    )
    assert run.rows == expected.rows and values_of(run.items) == values_of(expected.items)
    assert cli("grade", run.path)[0] == 0 and acfg.open_run(run.path).rows == expected.rows


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tasks": []}, "tasks is empty"),
        ({"tasks": [{"prompt": "a", "label": "b"}]}, "rows, row 1: no field named 'answer'"),
        ({"tasks": 5}, "must be rows"),
        ({"guidances": []}, "guidances is empty"),
        ({"guidances": [acfg.Adaptive]}, "guidance must be None or a Guidance"),
        ({"lenght": 3}, "did you mean 'length'"),
        ({"trace": True}, "trace does not apply"),
        ({"model": "a name"}, "model must come from acfg.load"),
    ],
    ids=str,
)
def test_bad_arguments(tiny, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.evaluate(**{"model": tiny, "tasks": ROWS, "guidances": None} | arguments)


def test_a_temporary_run_folder_is_kept_while_it_is_in_use(tiny, tmp_path):
    state = random.getstate(), torch.get_rng_state()
    run = acfg.evaluate(tiny, ROWS, [None, acfg.RandomRemask(3)])
    path, report = run.path, acfg.compare(run)
    del run
    assert "report.html" in report.write(tmp_path)
    del report
    assert not path.exists() and state[0] == random.getstate() and torch.equal(state[1], torch.get_rng_state())


def test_a_run_that_was_replaced_keeps_its_rows_and_is_not_compared_as_the_new_one(tiny, tmp_path):
    old, _ = (acfg.evaluate(tiny, ROWS[:2], [None, acfg.Static(scale)], tmp_path) for scale in (1, 2))
    assert old.items[-1]["scale"] == 1
    with pytest.raises(ValueError, match="run again since"):
        acfg.compare(old)


def test_notebooks_get_tables_in_which_text_stays_text(tiny):
    run = acfg.evaluate(tiny, {"<b>quiz": ROWS}, [None, acfg.NegativePrompt("<script>")])
    for shown in (run, acfg.compare(run)):
        assert "<table>" in shown._repr_html_() and "&lt;script&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_() and "cannot tell" in repr(shown)
    frame = acfg.generate(tiny, '"><b>', length=2, trace=True)[0].trace._repr_html_()
    assert frame.count("<") == 2 and "showHeat" in unescape(frame)


def test_answers_are_not_reused_if_the_weights_changed_on_disk_after_loading(copy, tmp_path, caplog):
    def value(model, out):
        return values_of(acfg.evaluate(model, ROWS[:1], None, out).items)

    old = acfg.load(copy, device="cpu")
    write_checkpoint(copy, kv_heads=2, seed=1)
    before, new = value(old, tmp_path / "run"), acfg.load(copy, device="cpu")
    assert value(new, tmp_path / "run") == value(new, None) != before and "no longer those" in caplog.text
    shutil.rmtree(copy)
    assert value(old, None) == before


def test_options_of_any_type_are_distinguished_and_recorded(tiny):
    @dataclass
    class Choosing(acfg.Guidance):
        pick: object = None
        layers: list = field(default_factory=list)
        start: InitVar[int] = 2

        def __post_init__(self, start):
            self.first = start

        def hide(self, view):
            return view.visible

    guidances = [Choosing(lambda x: 1), Choosing(lambda x: 2), Choosing({2, 1}), Choosing(Path("a/b"), [1], start=5)]
    options = [item["options"] for item in acfg.evaluate(tiny, ROWS[:1], guidances).items]
    assert options[0]["pick"] != options[1]["pick"] and (options[2]["pick"], options[2]["layers"]) == ([1, 2], [])
    assert (options[3]["pick"], options[3]["layers"], options[3]["start"]) == ("a/b", [1], 5)


def test_a_scale_that_the_constructor_drops_is_not_lost(command, tiny, tmp_path):
    forgetful = STRIDE.replace("stride=2)", "stride=2, scale=0.5)")
    (tmp_path / "mine.py").write_text(forgetful)
    assert command("--guidance", "mine.py:Stride", "--scale", "1,4", "--limit", 1)[0] == 0
    first, second = items_of(tmp_path / "run")
    assert (first["scale"], second["scale"]) == (1, 4) and values_of([first]) != values_of([second])
    with pytest.raises(ValueError, match=r"must store it as self\.scale"):
        acfg.evaluate(tiny, ROWS, in_a_notebook(forgetful)(scale=3))


def test_an_instance_as_the_baseline_is_that_setting(tiny):
    run = acfg.evaluate(tiny, ROWS[:4], [None, acfg.Static(1), acfg.Static(2)])
    for scale in (1, 2):
        assert {c["against"] for c in acfg.compare(run, baseline=acfg.Static(scale)).comparisons} == {
            f"static w={scale}"
        }
