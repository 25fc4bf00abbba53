"""The study's configs run, on a tiny model and made-up rows."""

import shutil
import sys
from itertools import product
from pathlib import Path

import pytest

import acfg
from acfg.cli.config_file import read_config
from acfg.cli.evaluate import FLAGS
from acfg.cli.study import Study
from acfg.evals.records import guidance_record, settings_record
from acfg.evals.run import regrade
from acfg.evals.store import RunFolder
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.options import Options
from acfg.method.importing import import_class
from acfg.report.paper import paper_figure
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


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_the_papers_config_has_the_papers_protocol(name):
    path = STUDY / f"paper-{name}.yaml"
    defaults = {flag: default for flag, (_, default) in FLAGS.items()}
    study = Study(defaults, read_config(path, FLAGS), {})
    (guidances,) = {tuple(own) for own in study.task_guidances(acfg.load).by_entry(study.options).values()}
    settings = settings_record(study.options, [], {})
    results = {"model": {"name": study.flags["model"], "commit": "a"}, "settings": settings, "tasks": []}
    assert len(study.options.entries()) == 10 and len(guidances) == {"llada": 9, "dream": 5}[name]
    for entry, guidance in product(study.options.entries(), guidances):
        task, _, level = entry.partition(":")
        row = guidance_record(guidance) | {"task": task, "level": int(level) if level else None, "subset": False}
        assert paper_figure(results, row), row


def test_a_suite_goes_on_without_gated_gpqa(tiny, made_up_benchmarks, tmp_path, monkeypatch, caplog):
    shutil.copytree(made_up_benchmarks / "gsm8k", tmp_path / "gsm8k")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: 1 / 0)
    run = acfg.evaluate(tiny, "reasoning", None, tmp_path / "run", limit=1, shots=0, data_dir=tmp_path, length=1)
    assert {row["task"] for row in run.rows} == {"gsm8k"} and "could not be downloaded: gpqa_main_n_shot" in repr(run)
    assert not regrade(RunFolder(run.path), str(made_up_benchmarks))["ungraded"]  # where GPQA can be had
    assert "goes on without gpqa_main_n_shot" in caplog.text and "hf auth login" in caplog.text
    with pytest.raises(ValueError, match="GPQA is gated"):
        build_tasks(Options(["gpqa_main_n_shot"], str(tmp_path), limit=1))
