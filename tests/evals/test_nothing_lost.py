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
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import acfg
from acfg.evals.store import RunFolder
from acfg.util.progress import Progress
from tests.support import items_of, recording_through, regraded, results_of, scripted, write_rows

ROWS = [{"prompt": f"Question {i}: ", "choices": ["x", "y"], "answer": "AB"[i % 2]} for i in range(5)]
EDITS = {
    "reworded": lambda rows: [rows[0] | {"prompt": f"So {rows[0]['prompt']}"}, *rows[1:]],
    "rekeyed": lambda rows: [rows[0] | {"answer": "AB"[rows[0]["answer"] == "A"]}, *rows[1:]],
    "all A": lambda rows: [row | {"answer": "A"} for row in rows],
    "all B": lambda rows: [row | {"answer": "B"} for row in rows],
    "shortened": lambda rows: rows[:-1] or rows,
    "lengthened": lambda rows: [*rows, ROWS[0] | {"prompt": f"New {len(rows)}: "}],
    "reversed": lambda rows: rows[::-1],
    "restored": lambda rows: ROWS,
}
HOLDER = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def scale_sensitive_model(tiny):
    """A model that picks x, and y under a scale above 1. So the answer key decides which scale wins."""
    lead, (x, y) = len(tiny.tokenizer.prefix), tiny.tokenizer.encode("xy")

    def logits(ids):
        table = torch.zeros(len(ids), 272)
        table[:, x], table[:, y] = 5, 3 if ids[lead] == tiny.mask_id else 4
        return table

    model = scripted(tiny, logits)
    model.source = tiny.source  # so that its answers are reused
    return model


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


def winner(results):
    (scale,) = (row["scale"] for row in results if not row["tuning_only"])
    return scale


def test_a_corrected_key_may_change_the_winner(tiny, tmp_path):
    quiz, folder = tmp_path / "quiz.jsonl", tmp_path / "run"
    arguments = scale_sensitive_model(tiny), quiz, [acfg.Static(0.1), acfg.Static(4)], folder
    for answer, scale in (("A", 0.1), ("B", 4)):
        write_rows(quiz, [row | {"answer": answer} for row in ROWS])
        assert winner(acfg.evaluate(*arguments, tune_first=True, metric="acc").rows) == scale
    write_rows(quiz, [row | {"answer": "A"} for row in ROWS])
    assert winner(regraded(folder)["rows"]) == 0.1
    assert [winner(results_of(each)["rows"]) for each in sorted(folder.glob("earlier/*"))] == [0.1, 4]


def test_a_wider_grid_resumes_after_a_kill_and_a_grading(tiny, tmp_path):
    arguments = scale_sensitive_model(tiny), ROWS, [acfg.Static(scale) for scale in (0.1, 4, 8)], tmp_path
    acfg.evaluate(*arguments[:2], arguments[2][:2], tmp_path, metric="acc")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "show", interrupt_after_an_answer)
        acfg.evaluate(*arguments, tune_first=True, metric="acc")
    assert [row["n"] for row in regraded(tmp_path)["rows"]] == [5, 5]
    assert sorted(row["n"] for row in acfg.evaluate(*arguments, tune_first=True, metric="acc").rows) == [2, 2, 5]


def interrupt_after_an_answer(progress, text, share):
    if share and "done" in text:
        raise KeyboardInterrupt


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
    monkeypatch.setattr("acfg.report.plots.data_url", lambda panel: "")  # they take most of a report's time
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    interruptions = st.none() | st.integers(0, 12)
    model, grids = scale_sensitive_model(tiny), st.sampled_from([[0.1, 4], [0.1, 4, 8], [4]])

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
            for owner, name in [(Path, "replace"), (Path, "rename"), (Path, "unlink")]:
                patch.setattr(owner, name, interruptible(getattr(owner, name)))
            patch.setattr(RunFolder, "recording", recording_through(interruptible))
            command()
            return True
        return False

    class Folder(RuleBasedStateMachine):
        @initialize(scales=grids, tune_first=st.sampled_from([True, True, False]))
        def start(self, scales, tune_first):
            self.home = Path(mkdtemp(dir=tmp_path))
            self.run, self.rows = self.home / "run", ROWS
            self.answers, self.finished, self.foreign = set(), [], {}
            write_rows(self.home / "quiz.jsonl", self.rows)
            self.evaluate(scales, None, tune_first, None)

        def scores_in(self, folder):
            with suppress(FileNotFoundError):
                return results_of(folder)["rows"], [(i["item"], i["prompt"], i["scores"]) for i in items_of(folder)]

        @rule(scales=grids, limit=st.sampled_from([None, 2]), tune_first=st.booleans(), interrupt_at=interruptions)
        def evaluate(self, scales, limit, tune_first, interrupt_at):
            self.last = scales, limit, tune_first
            arguments = model, self.home / "quiz.jsonl", [None, *map(acfg.Static, scales)], self.run, limit
            if attempt(lambda: acfg.evaluate(*arguments, tune_first=tune_first, metric="acc"), interrupt_at):
                self.finished.append(self.scores_in(self.run))
                whole = [row["n"] for row in self.finished[-1][0] if not row["tuning_only"]]
                assert whole == [min(limit or 99, len(self.rows))] * (2 if tune_first else 1 + len(scales))

        @rule(edit=st.sampled_from(["all B", "all A", None]), graded=st.booleans())
        def resume(self, edit, graded):
            """Whatever came before, the last command runs again."""
            if edit:
                self.edit(edit)
            if graded:
                self.grade(None)
            self.evaluate(*self.last, None)

        @rule(interrupt_at=interruptions)
        def grade(self, interrupt_at):
            before = self.scores_in(self.run)
            with suppress(ValueError):
                if attempt(lambda: regraded(self.run), interrupt_at):
                    self.finished.append(self.scores_in(self.run))
                    assert not before or self.last[2] or len(self.finished[-1][1]) >= len(before[1])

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

    run_state_machine_as_test(Folder, settings=settings(max_examples=15, stateful_step_count=12))
