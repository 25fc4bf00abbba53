"""The study's items and configs, on a tiny model and made-up rows."""

import json
import runpy
import shutil
import sys
from itertools import product
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import acfg
from acfg.cli.config_file import read_config
from acfg.cli.evaluate import FLAGS
from acfg.cli.merging import Merged
from acfg.evals.identity import with_identities
from acfg.evals.records import settings_record
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.report.scores import paper_figure
from tests.support import regraded, results_of, write_rows

STUDY = Path(__file__).parent.parent / "study"


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    shutil.copytree(STUDY, tmp_path / "study")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.report.report.can_compare", lambda: False)


@pytest.fixture
def items(workplace, tiny_folder, made_up_benchmarks):
    data = Path("data")
    write_rows(data / "lambada_openai/test.jsonl", [{"text": f"{i} ends in a"} for i in range(2400)])
    choices = {"distractor1": "a", "distractor2": "b", "distractor3": "c", "correct_answer": "d e"}
    write_rows(data / "sciq/test.jsonl", [{"question": f"Q{i}?", "support": ""} | choices for i in range(702)])
    shutil.copytree(made_up_benchmarks / "winogrande", data / "winogrande")
    runpy.run_path("study/items.py")["main"](data, Tokenizer.from_file(str(tiny_folder / "tokenizer.json")))


def test_no_test_item_was_used_before(items):
    def texts(part):
        folder = Path(f"runs/study/{part}-items")
        files = (folder / "lambada_openai/test.jsonl", folder / "stories.jsonl", folder / "sciq/test.jsonl")
        return [[next(iter(json.loads(line).values())) for line in file.read_text().splitlines()] for file in files]

    (passages, stories, questions), tuning = texts("test"), texts("tuning")
    earlier = Spec(["sciq"], limit=1500).indices_within_limit(2400) | set(range(1700, 2400))
    assert sorted(int(text.split()[0]) for text in passages + stories) == sorted(set(range(2400)) - earlier)
    assert len(questions) == 2 and not {*passages, *stories, *questions} & {text for part in tuning for text in part}


def spec_in(path):
    defaults = {name: flag.default for name, flag in FLAGS.items()}
    return with_identities(Merged(defaults, read_config(path, FLAGS), {}).spec(), "")


def settings_in(config):
    """Each task's guidance settings, by the task's name."""
    by_task = spec_in(Path(config)).guidances_of.items()
    return {Path(task).stem: [(g.record["guidance"], g.record["options"]) for g in own] for task, own in by_task}


@pytest.mark.parametrize(
    ("model", "tuned_on"), [("modernbert", "modernbert"), ("roberta", "roberta"), ("large", "modernbert")]
)
def test_the_test_items_meet_one_tuned_setting_of_each_guidance(workplace, model, tuned_on):
    grids = settings_in("study/tune-modernbert.yaml") | settings_in(f"study/tune-{tuned_on}.yaml")
    for task, settings in settings_in(f"study/test-{model}.yaml").items():
        assert len({name for name, _ in settings}) == len(settings) >= 4
        assert [setting for setting in settings if setting not in grids[task]] == []


def test_every_guidance_of_the_study_runs(items, tiny, cli, monkeypatch):
    monkeypatch.setattr("acfg.load", lambda *arguments, **options: tiny)
    flags = ["--tasks", "lambada_openai,sciq,winogrande", "--limit", 1, "--scale", 1]
    status, _, errors = cli("eval", "--config", "study/tune-modernbert.yaml", *flags)
    assert status == 0, errors
    winners = runpy.run_path("study/winners.py")["winners"]("runs/study/tune-modernbert")
    assert len(winners) == 13 + 9 + 9 and winners["lambada_openai", "ShortCut"]["options"]["plausibility"] == 0.05


@pytest.mark.parametrize(("name", "unguided"), [("greedy", 3), ("sampled", 5)])
def test_the_puzzle_configs_run(workplace, cli, name, unguided):
    flags = ["--tasks", "countdown_generated:3", "--limit", 1, "--scale", 1, "--guidance", "none,shallow"]
    status, _, errors = cli("eval", "--config", f"study/puzzles-{name}.yaml", *flags, "--length", 4)
    assert status == 0, errors
    rows = results_of(Path(f"runs/study/puzzles-{name}"))["rows"]
    assert [row["guidance"] for row in rows].count("none") == unguided


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_the_papers_config_has_the_papers_protocol(name):
    path = STUDY / f"paper-{name}.yaml"
    spec = spec_in(path)
    model = {"name": read_config(path, FLAGS)["model"], "commit": "a"}
    results = {"model": model, "settings": settings_record(spec), "tasks": []}
    assert len(spec.entries()) == 10 and "guidances_of" not in results["settings"]
    assert len(spec.guidances) == {"llada": 9, "dream": 5}[name]
    for entry, listed in product(spec.entries(), spec.guidances):
        task, _, level = entry.partition(":")
        row = listed.record | {"task": task, "level": int(level) if level else None, "subset": False}
        assert paper_figure(results, row), row


def test_a_suite_goes_on_without_gated_gpqa(tiny, made_up_benchmarks, tmp_path, monkeypatch, caplog):
    shutil.copytree(made_up_benchmarks / "gsm8k", tmp_path / "gsm8k")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: 1 / 0)
    run = acfg.evaluate(tiny, "reasoning", None, tmp_path / "run", limit=1, shots=0, data_dir=tmp_path, length=1)
    assert {row["task"] for row in run.rows} == {"gsm8k"} and "could not be downloaded: gpqa_main_n_shot" in repr(run)
    assert not regraded(run.path, data_dir=str(made_up_benchmarks))["ungraded"]  # where GPQA can be had
    assert "goes on without gpqa_main_n_shot" in caplog.text and "hf auth login" in caplog.text
    with pytest.raises(ValueError, match="GPQA is gated"):
        build_tasks(Spec(["gpqa_main_n_shot"], str(tmp_path), limit=1))
