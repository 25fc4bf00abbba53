"""No command loses an answer, a finished result or a file that is not ours."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import acfg
from acfg.evals.run import regrade
from acfg.evals.store import Recorder, RunFolder
from tests.support import items_of, results_of, write_rows

ROWS = [{"prompt": f"Question {i}: ", "choices": ["x", "y"], "answer": "AB"[i % 2]} for i in range(5)]
EDITS = {
    "reworded": lambda rows: [rows[0] | {"prompt": f"So {rows[0]['prompt']}"}, *rows[1:]],
    "rekeyed": lambda rows: [rows[0] | {"answer": "AB"[rows[0]["answer"] == "A"]}, *rows[1:]],
    "shortened": lambda rows: rows[:-1] or rows,
    "lengthened": lambda rows: [*rows, ROWS[0] | {"prompt": f"New {len(rows)}: "}],
    "reversed": lambda rows: rows[::-1],
    "restored": lambda rows: ROWS,
}
HOLDER = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def run(tiny, tmp_path):
    write_rows(tmp_path / "quiz.jsonl", ROWS)
    return acfg.evaluate(tiny, tmp_path / "quiz.jsonl", [None, acfg.Static()], tmp_path / "run").path


@pytest.mark.parametrize("edit", ["reworded", "shortened", "lengthened"])
def test_grading_edited_data_leaves_the_results(cli, run, tmp_path, edit):
    before = contents(run)
    write_rows(tmp_path / "quiz.jsonl", EDITS[edit](ROWS))
    status, _, errors = cli("grade", run)
    assert status == 2 and "was left as it is" in errors and contents(run) == before


def test_a_corrected_key_is_graded_and_the_old_scores_are_kept(cli, run, tmp_path):
    before = results_of(run), items_of(run)
    write_rows(tmp_path / "quiz.jsonl", EDITS["rekeyed"](ROWS))
    status, _, errors = cli("grade", run)
    (archive,) = run.glob("earlier/*")
    assert status == 0 and str(archive) in errors and items_of(run)[0]["target"] == 1
    assert cli("grade", archive)[0] == 2  # it holds no answers
    assert (results_of(archive), items_of(archive)) == before


def test_a_report_replaces_only_what_it_wrote(cli, run, tmp_path):
    paper = tmp_path / "paper"
    paper.mkdir()
    (paper / "report.tex").write_text("my own")
    status, _, errors = cli("report", run, "--out", paper)
    assert status == 2 and "report.tex" in errors and contents(paper) == {paper / "report.tex": b"my own"}
    (paper / "report.tex").unlink()
    assert cli("report", run, "--out", paper)[0] == cli("report", run, "--out", paper, "--baseline", "static")[0] == 0
    (paper / "report.md").write_text(edited := (paper / "report.md").read_text() + "My remark.")
    assert cli("report", run, "--out", paper)[0] == 2 and (paper / "report.md").read_text() == edited
    (paper / ".acfg-report.json").unlink()  # as the first release left its reports
    assert cli("report", run, "--out", paper)[0] == 0
    assert [path.read_text() for path in paper.glob("report.md.*.bak")] == [edited]


def test_a_rerun_moves_only_our_files(cli, tiny, run, tmp_path):
    cli("report", run)
    for name in ("report-notes.txt", "report.pdf", "report.md"):
        (run / name).write_text("my own")
    acfg.evaluate(tiny, tmp_path / "quiz.jsonl", None, run)
    assert {path.name for path in run.glob("report*")} == {"report-notes.txt", "report.pdf", "report.md"}
    assert len(list(run.glob("earlier/*/report*"))) == 7


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_lock(cli, tiny, run, tmp_path):
    before, pipes = contents(run), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, run / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        for command in (["eval", "--tasks", tmp_path / "quiz.jsonl", "--model", "./unread", "--out"], ["grade"]):
            status, _, errors = cli(*command, run)
            assert status == 2 and "in use by another run" in errors
        holder.kill()
    assert contents(run) == before and cli("grade", run)[0] == 0


def test_a_run_holds_the_lock_while_it_answers(tiny, tmp_path):
    class Intruder(acfg.Guidance):
        def hide(self, view):
            return acfg.evaluate(tiny, ROWS, None, tmp_path)

    with pytest.raises(ValueError, match="in use by another run"):
        acfg.evaluate(tiny, ROWS, Intruder(), tmp_path)


def test_any_order_of_commands_edits_and_interruptions(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("acfg.report.plots.address", lambda panel: "")  # they take most of a report's time
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    interruptions = st.none() | st.integers(0, 12)

    def attempt(command, interrupt_at):
        """Run it, and end it as by Ctrl-C just before its n-th change to the folder. Whether it finished."""
        changes = count()

        def interruptible(function):
            def call(*arguments, **options):
                if next(changes) == interrupt_at:
                    raise KeyboardInterrupt
                return function(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
            for owner, name in [(Path, "replace"), (Path, "rename"), (Path, "unlink"), (Recorder, "save")]:
                patch.setattr(owner, name, interruptible(getattr(owner, name)))
            command()
            return True
        return False

    class Folder(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.home = Path(mkdtemp(dir=tmp_path))
            self.run, self.rows = self.home / "run", ROWS
            self.answers, self.finished, self.foreign = set(), [], {}
            write_rows(self.home / "quiz.jsonl", self.rows)
            self.evaluate(1, None, None)

        def scores_in(self, folder):
            with suppress(FileNotFoundError):
                return results_of(folder)["rows"], [(i["item"], i["prompt"], i["scores"]) for i in items_of(folder)]

        @rule(scale=st.sampled_from([1, 4]), limit=st.sampled_from([None, 2]), interrupt_at=interruptions)
        def evaluate(self, scale, limit, interrupt_at):
            arguments = tiny, self.home / "quiz.jsonl", [None, acfg.Static(scale)], self.run, limit
            if attempt(lambda: acfg.evaluate(*arguments), interrupt_at):
                self.finished.append(self.scores_in(self.run))
                assert len(self.finished[-1][1]) == 2 * min(limit or 99, len(self.rows))

        @rule(interrupt_at=interruptions)
        def grade(self, interrupt_at):
            before = self.scores_in(self.run)
            with suppress(ValueError):
                if attempt(lambda: regrade(RunFolder(self.run)), interrupt_at):
                    self.finished.append(self.scores_in(self.run))
                    assert not before or len(self.finished[-1][1]) >= len(before[1])

        @rule(interrupt_at=interruptions)
        def report(self, interrupt_at):
            with suppress(ValueError):
                attempt(lambda: acfg.compare(self.run).write(self.run), interrupt_at)

        @rule(edit=st.sampled_from(sorted(EDITS)))
        def edit(self, edit):
            self.rows = EDITS[edit](self.rows)
            write_rows(self.home / "quiz.jsonl", self.rows)

        @rule(edit=st.sampled_from(sorted(EDITS)), interrupt_at=interruptions)
        def edit_and_grade(self, edit, interrupt_at):
            self.edit(edit)
            self.grade(interrupt_at)

        @rule(name=st.sampled_from(["report.tex", "report-notes.txt", "answers/mine.jsonl", "notes.md"]))
        def add_a_file(self, name):
            self.foreign[self.run / name] = f"mine {len(self.finished)}"
            (self.run / name).write_text(self.foreign[self.run / name])

        @invariant()
        def nothing_is_lost(self):
            answers = {json.dumps(each) for each in RunFolder(self.run).answers().items()}
            assert answers >= self.answers
            self.answers = answers
            kept = [self.scores_in(folder) for folder in (self.run, *self.run.glob("earlier/*"))]
            assert all(scores in kept for scores in self.finished if scores[0])
            assert all(path.read_text() == text for path, text in self.foreign.items())

        def teardown(self):
            with suppress(AttributeError):
                shutil.rmtree(self.home)

    run_state_machine_as_test(Folder, settings=settings(max_examples=25, stateful_step_count=12))
