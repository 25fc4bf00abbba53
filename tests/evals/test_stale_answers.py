"""What a user's code opens or imports while it runs is part of that code."""

import os
import sys

import pytest

import acfg
from acfg.evals.store import RunFolder
from tests.evals.processes import outcome_of, started
from tests.support import regraded, results_of, write_rows

ROWS = [{"prompt": f"Question {i}:", "answer": "a"} for i in range(4)]
CODE = """
from pathlib import Path
import acfg

def with_helper(x):
    import stale_helper

    yield x.predict()
    x.write(x.masks, stale_helper.TOKEN)

def reward(*arguments):
    return float(Path("stride.txt").read_text())

class Reading(acfg.Guidance):
    def hide(self, view):
        return view.visible[:: int((Path(__file__).parent / "stride.txt").read_text())]
"""
USES = {
    "helper": (["--guidance", "none", "--sampler", "stale_code.py:with_helper"], "stale_helper.py", "TOKEN = 66 + 1"),
    "file": (["--guidance", "stale_code.py:Reading"], "stride.txt", "3"),
    "reward": (
        [
            "--guidance",
            "none",
            "--temperature",
            1,
            "--sampler",
            "smc",
            "--sampler-option",
            "reward=stale_code.py:reward",
        ],
        "stride.txt",
        "3",
    ),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.util.fingerprint._opened", {})
    for name, text in {"stale_code.py": CODE, "stale_helper.py": "TOKEN = 65", "stride.txt": "2"}.items():
        (tmp_path / name).write_text(text)
    write_rows(tmp_path / "q.jsonl", ROWS)
    yield
    for name in ("stale_code", "stale_helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("use", USES)
def test_answers_are_reused_until_a_file_that_the_code_read_is_edited(cli, tiny_folder, tmp_path, use):
    flags, file, edited = USES[use]
    command = ["eval", "--model", tiny_folder, "--tasks", "q.jsonl", "--length", 2, *flags, "--out", "run"]
    assert "0 of 4 answers were reused" in cli(*command)[2]
    os.utime(file)  # only the content counts
    assert "4 of 4 answers were reused" in cli(*command)[2]
    before = RunFolder(tmp_path / "run").answers()
    (tmp_path / file).write_text(edited)
    assert "0 of 4 answers were reused" in cli(*command)[2]
    assert "4 of 4 answers were reused" in cli(*command)[2]
    after = RunFolder(tmp_path / "run").answers()
    assert use != "helper" or [{each["text"] for each in own.values()} for own in (before, after)] == [{"bb"}, {"dd"}]
    assert regraded(tmp_path / "run")["rows"] == results_of(tmp_path / "run")["rows"]


def test_a_new_process_notices_the_edit(cli, tiny_folder, tmp_path):
    flags, file, edited = USES["helper"]
    command = ["eval", "--model", tiny_folder, "--tasks", "q.jsonl", "--length", 2, *flags, "--out", "run"]
    cli(*command)
    (tmp_path / file).write_text(edited)
    with started(command, tmp_path / "log") as process:
        assert "0 of 4 answers were reused" in outcome_of(process, tmp_path / "log")[2]


def test_runs_before_and_after_the_edit_are_two_settings(tiny, tmp_path):
    guidance = acfg.method.options.find("stale_code.py:Reading")()
    first = acfg.evaluate(tiny, ROWS, guidance, "first", length=2)
    assert (first.reused, acfg.evaluate(tiny, ROWS, guidance, "first", length=2).reused) == (0, 4)
    (tmp_path / "stride.txt").write_text("3")
    report = acfg.compare("first", acfg.evaluate(tiny, ROWS, guidance, "second", length=2))
    assert {(c["method"], c["method_against"]) for c in report.comparisons} == {("Reading (second)", "Reading")}


def test_answers_from_before_and_after_the_edit_are_not_graded_together(tiny, tmp_path):
    guidance = acfg.method.options.find("stale_code.py:Reading")()
    acfg.evaluate(tiny, ROWS, guidance, "run", length=2)
    (tmp_path / "stride.txt").write_text("3")
    acfg.evaluate(tiny, ROWS, guidance, "run", length=2)
    newest = max((tmp_path / "run").glob("answers/*"))
    newest.write_text("".join(newest.read_text().splitlines(keepends=True)[:3]))  # as a kill leaves it
    with pytest.raises(ValueError, match="was edited between its answers"):
        regraded(tmp_path / "run")


def test_an_answer_file_is_not_continued_after_the_edit(cli, tiny_folder, tmp_path):
    command = [
        "generate",
        "--model",
        tiny_folder,
        "--input",
        "q.jsonl",
        "--length",
        2,
        *USES["file"][0],
        "--out",
        "a.jsonl",
    ]
    assert cli(*command)[0] == cli(*command)[0] == 0
    (tmp_path / "stride.txt").write_text("3")
    assert "read a file which was edited later" in cli(*command)[2]


def test_a_helper_that_was_imported_before_is_read_again_after_an_edit(tiny, tmp_path):
    sys.path.insert(0, str(tmp_path))
    __import__("stale_helper")
    for text, expected in (("TOKEN = 65", "bb"), ("TOKEN = 66 + 1", "dd")):
        (tmp_path / "stale_helper.py").write_text(text)
        run = acfg.evaluate(tiny, ROWS, None, "run", length=2, sampler="stale_code.py:with_helper")
        assert run.items[0]["outputs"][0]["text"] == expected


def test_a_new_file_in_a_folder_that_the_code_lists_is_an_edit(tiny, tmp_path):
    class Newest(acfg.Guidance):
        def hide(self, view):
            return view.visible[: len(os.listdir("checkpoints"))]

    (tmp_path / "checkpoints").mkdir()
    assert [acfg.evaluate(tiny, ROWS, Newest(), "run", length=2).reused for _ in range(2)] == [0, 4]
    (tmp_path / "checkpoints/1").touch()
    assert acfg.evaluate(tiny, ROWS, Newest(), "run", length=2).reused == 0
