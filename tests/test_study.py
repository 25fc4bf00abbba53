"""The study's configs run, on a tiny model and made-up rows."""

import shutil
import sys
from pathlib import Path

import pytest

import acfg
from acfg.method.importing import import_class
from tests.support import results_of, write_rows

STUDY = Path(__file__).parent.parent / "study"


@pytest.fixture
def workplace(tiny, tmp_path, monkeypatch):
    shutil.copytree(STUDY, tmp_path / "study")
    write_rows(tmp_path / "data/lambada_openai/test.jsonl", [{"text": f"Passage {i} ends in a"} for i in range(2)])
    choices = {"distractor1": "a", "distractor2": "b", "distractor3": "c", "correct_answer": "d"}
    write_rows(tmp_path / "data/sciq/test.jsonl", [{"question": f"Q{i}?", "support": ""} | choices for i in range(2)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.load", lambda *arguments, **options: tiny)
    monkeypatch.setattr("acfg.cli.report.can_compare", lambda: False)


def test_the_held_out_items_meet_one_setting_of_each_guidance(workplace, cli):
    for step in ("tuning", "test", "large"):
        status, _, errors = cli("eval", "--config", f"study/{step}.yaml", "--data-dir", "data")
        assert status == 0, errors
    rows = results_of(Path("runs/study"))["rows"]
    for task in ("lambada_openai", "sciq", "sciq_no_passage", "sciq_closed_book"):
        ran = [row["guidance"] for row in rows if row["task"] == task]
        assert {ran.count(name) for name in ran if name != "none"} == {12}
        assert [row["guidance"] for row in rows if row["task"] == task and not row["tuning_only"]] == [
            *dict.fromkeys(ran)
        ]


def test_the_idea_that_was_tested_is_short_with_a_plausibility_cut(workplace, tiny):
    idea = import_class("study/ideas.py:ShortPlausible")(4, 3)
    ours, built_in, uncut = (
        acfg.generate(tiny, "The history of the city", guidance, length=8, temperature=1)
        for guidance in (idea, acfg.ShortContext(4, 3, plausibility=0.05), acfg.ShortContext(4, 3))
    )
    assert ours == built_in != uncut
