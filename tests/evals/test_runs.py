"""`acfg eval` and its run folder, on the generated planning tasks, which need neither data nor the harness."""

import gc
import shutil
import signal
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.spec import Spec
from acfg.evals.stats import summarize
from acfg.evals.store import RunFolder
from acfg.evals.tasks.planning import Planning
from acfg.evals.tasks.task import Request
from tests.evals.processes import hang_at_fourth_answer, started
from tests.support import edit_json, items_of, results_of, scripted, wait_for


def command(model, out, *more):
    task = ["--tasks", "sudoku_generated:10", "--limit", 10, "--shots", 1, "--length", 5]
    return ["eval", "--model", model, "--device", "cpu", "--out", out, *task, *more]


def stored(folder):
    return sum(len(path.read_text().split("\n")) - 2 for path in folder.glob("answers/*"))  # whole lines, less headers


def outcome(folder):
    texts = [(item["item"], item["outputs"][0]["text"], item["passes"]) for item in items_of(folder)]
    return results_of(folder)["rows"], texts


def test_a_run_records_everything(cli, tiny, tiny_folder, tmp_path):
    status, output, errors = cli(*command(tiny_folder, tmp_path, "--guidance", "none,adaptive", "--scale", "0,3"))
    assert status == 0 and "10 of 100*" in output and "* A subset" in output and "[0.0, 27.8]" in output
    assert "left" in errors
    results = results_of(tmp_path)
    assert results["format_version"] == 1 and results["settings"]["sampler"] == {"length": 5}
    assert results["model"]["dtype"] == "float32" and results["environment"]["versions"]["torch"] == torch.__version__
    assert [(row["guidance"], row["scale"], row["rho"], row["level"], row["n"]) for row in results["rows"]] == [
        ("none", None, None, 10, 10),
        ("adaptive", 0, 0.7, 10, 10),
        ("adaptive", 3, 0.7, 10, 10),
    ]
    items = items_of(tmp_path)
    none, zero, guided = ([item["outputs"][0]["text"] for item in items[at : at + 10]] for at in (0, 10, 20))
    assert none == zero != guided
    expected = acfg.generate(tiny, [item["prompt"] for item in items[20:]], acfg.Adaptive(3), length=5, stop="\n\n")
    assert [(r.text, r.passes) for r in expected] == [(i["outputs"][0]["text"], i["passes"]) for i in items[20:]]


def test_a_killed_run_resumes_even_after_half_a_record(cli, tiny_folder, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    cli(*command(tiny_folder, whole))
    with started(command(tiny_folder, killed), tmp_path / "log", prepare=hang_at_fourth_answer) as process:
        wait_for(lambda: (tmp_path / "log.out").exists() and (tmp_path / "log.out").read_text() == "hanging\n")
    assert process.exitcode == -signal.SIGKILL and stored(killed) == 3
    with next(killed.glob("answers/*")).open("a") as file:
        file.write('{"key": "0123", "answer": {"te')

    status, _, errors = cli("grade", killed)
    assert status == 2 and "lacks answers to 7 items" in errors
    status, _, errors = cli(*command(tiny_folder, killed, "--batch-size", 3))
    assert status == 0 and "7 of 7" in errors and stored(killed) == 10
    assert outcome(killed) == outcome(whole)


def test_stored_work_is_reused_only_where_nothing_differs(cli, copy, tmp_path, monkeypatch):
    out = tmp_path / "run"

    def computed(*more, model=copy):
        before = stored(out)
        assert cli(*command(model, out, *more))[0] == 0
        return stored(out) - before

    assert [computed(), computed(), computed("--limit", 12), computed("--steps", 5, "--order", "confidence")] == [
        10,
        0,
        2,
        0,
    ]
    assert computed(model=shutil.copytree(copy, tmp_path / "moved")) == 0
    for change in (["--scale", 1], ["--rho", 0.5], ["--scope", "prompt"], ["--shots", 2], ["--steps", 2]):
        assert computed(*change) == 10
    for change in (["--stop", "x"], ["--dtype", "bfloat16"], ["--cache", "weak"], ["--instruction", "sudoku=Go."]):
        assert computed(*change) == 10
    weights = load_file(copy / "model.safetensors")
    save_file(weights | {"model.transformer.ln_f.weight": torch.ones(32)}, copy / "model.safetensors")
    assert computed() == 10
    for module in ("run", "records"):
        monkeypatch.setattr(f"acfg.evals.{module}.revision_of", lambda *_: 99)
    assert computed() == 10
    earliest = min(out.glob("earlier/*"))
    assert results_of(earliest)["rows"][0]["n"] == len(items_of(earliest)) == 10


def test_grading_again_needs_no_model(cli, copy, tmp_path):
    out = tmp_path / "run"
    table = cli(*command(copy, out))[1]
    before = results_of(out), items_of(out)
    shutil.rmtree(copy)
    (out / "results.json").unlink()
    assert cli("grade", out)[:2] == (0, table)
    assert (results_of(out), items_of(out)) == before


def test_finished_tasks_are_graded_while_others_are_not(cli, tiny_folder, tmp_path):
    cli(*command(tiny_folder, tmp_path, "--tasks", "sudoku_generated:9,sudoku_generated:10,countdown_generated:3"))
    assert [cost["passes"] for cost in results_of(tmp_path)["costs"]] == [
        sum(item["passes"] for item in items) for items in (items_of(tmp_path)[:20], items_of(tmp_path)[20:])
    ]
    (answers,) = tmp_path.glob("answers/*")
    answers.write_text("".join(answers.read_text().splitlines(keepends=True)[:-2]))
    for name in ("results.json", "items.jsonl"):  # as when the run was killed
        (tmp_path / name).unlink()
    status, output, errors = cli("grade", tmp_path)
    assert status == 2 and "sudoku_generated:10" in output and "countdown_generated:3" not in output
    assert "countdown_generated (adaptive): the run lacks answers to 2 items" in errors


def test_right_wrong_empty_and_unparsed_answers_are_counted_separately(cli, tiny, tmp_path, monkeypatch):
    items = Planning("countdown_generated:3", Spec(limit=5, shots=0)).items
    texts = [items[0].target, items[1].target, "1+1=2", "", "no idea"]
    replies = {item.requests[0].prompt: text for item, text in zip(items, texts, strict=True)}

    def logits(ids):
        reply = tiny.tokenizer.encode(replies[tiny.tokenizer.decode(ids[:-64].tolist())].ljust(64, "\n"))
        return torch.nn.functional.one_hot(torch.tensor([0] * (len(ids) - 64) + reply), 272).float()

    model = scripted(tiny, logits)
    model.source = tiny.source
    monkeypatch.setattr(acfg, "load", lambda *args, **options: model)
    flags = "--tasks countdown_generated:3 --limit 5 --shots 0 --length 64 --steps 2 --guidance none"
    output = cli("eval", "--out", tmp_path, *flags.split())[1]
    # The empty one began with our stop string, which may have lost its answer.
    (row,), (cost,) = results_of(tmp_path)["rows"], results_of(tmp_path)["costs"]
    assert (row["value"], row["empty"], row["unparsed"]) == (0.4, 1, 2) and "1 empty, 2 unparsed" in output
    # Throughput counts the answers' tokens, not the prompt or the canvas.
    assert (cost["tokens"], cost["passes"]) == (sum(map(len, texts)), 5)


@pytest.mark.parametrize("kind", ["generation", "likelihood", "rolling"])
def test_memory_does_not_grow_with_the_number_of_items(tiny, kind):
    def peak(count):
        settings = {"length": 1} if kind == "generation" else {"samples": 1, "seed": 0}
        requests = [Request(kind, f"{i:04}" * 50, settings, answer="a") for i in range(count)]
        gc.collect()  # which also empties Python's lists of free objects, whose refilling is counted
        tracemalloc.start()
        answered = 0
        for _ in Answerer(tiny, batch_size=8).answer(requests, [None]):
            gc.collect(1)  # garbage that waits to be collected is not kept
            answered += 1
        assert answered == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # Keeping each item's token list alone would take 1,600 bytes.
    assert peak(300) - peak(100) < 200 * 800


def test_intervals():
    assert summarize([1] * 145 + [0] * 847) == pytest.approx((0.146, 0.126, 0.170), abs=6e-4)
    for solved in (0, 3, 20):
        wilson = stats.binomtest(solved, 20).proportion_ci(method="wilson")
        assert summarize([1] * solved + [0] * (20 - solved))[1:] == pytest.approx(tuple(wilson))
    values = [0.2, 0.5, 0.4, 0.7, 0.3]
    assert summarize(values)[1:] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert summarize([0.3]) == (0.3, None, None)
    value, low, high = summarize(list(range(101)), lambda items: sorted(items)[50])
    assert 35 < low < value == 50 < high < 65


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--guidance", "none,fancy"], "fancy"),
        (["--guidance", "static", "--rho", "0.5"], "rho does not apply"),
        (["--scale", "1,big"], "--scale"),
        (["--limit", "0"], "limit"),
        (["--shots", "9"], "shots"),
        (["--tasks", "sudoku_generated:3"], "level"),
        (["--tasks", "sudoku_generated:5,sudoku_generated"], "twice"),
        (["--instruction", "chess=Go."], "chess"),
        (["--data-dir", "nowhere"], "not a folder"),
        (["--length", "4090"], "sudoku_generated, item 10/"),
        (["--chat"], "no chat template"),
    ],
    ids=str,
)
def test_bad_input_leaves_no_folder(cli, tiny_folder, tmp_path, more, cause):
    status, _, errors = cli(*command(tiny_folder, tmp_path / "run", *more))
    assert status == 2 and cause in errors and not (tmp_path / "run").exists()


def test_other_folders_and_later_formats_are_left_alone(cli, tiny_folder, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "not a run folder" in cli(*command(tiny_folder, tmp_path))[2]
    assert (tmp_path / "results.json").read_text() == "mine"
    cli(*command(tiny_folder, tmp_path / "run"))
    edit_json(tmp_path / "run/run.json", format_version=2)
    with pytest.raises(ValueError, match="format version 2"):
        RunFolder(tmp_path / "run")


def test_a_run_folder_of_version_1_still_opens(cli, tmp_path):
    """Never regenerate this folder: it stands for the runs that users have stored."""
    run = shutil.copytree(Path(__file__).parents[1] / "stored/run-v1", tmp_path / "run")
    before = outcome(run)
    assert cli("report", run)[0] == cli("grade", run)[0] == 0
    rows, texts = outcome(run)
    assert texts == before[1] and all(old.items() <= new.items() for old, new in zip(before[0], rows, strict=True))
