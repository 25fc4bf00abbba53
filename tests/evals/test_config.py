"""`--config`, repeated flags, and `acfg config`."""

import sys
from contextlib import nullcontext

import pytest
import yaml

import acfg
from acfg.cli.config_file import read_config
from acfg.cli.evaluate import FLAGS
from acfg.cli.merging import Merged
from tests.support import counting, results_of, write_rows

CLASS = """
import acfg

class Stride(acfg.Guidance):
    def __init__(self, scale=0.5, stride=2, word="a"):
        self.scale, self.stride, self.word = scale, stride, word

    def hide(self, view):
        return view.visible[:: self.stride]
"""
STUDY = """
limit: 2
samples: 2
length: 2
scale: 3
guidance:
  none:
  static: {scale: [0.25, 1]}
  adaptive: {rho: 0.5}
tasks:
  quiz.jsonl:
    limit: 3
    suffix: "."
  countdown_generated:3:
    shots: 0
    guidance: [none, {mine.py:Stride: {stride: [2, 3], word: "1"}}]
"""


@pytest.fixture
def run(cli, tiny, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.load", lambda *arguments, **options: tiny)
    monkeypatch.setattr("acfg.report.report.can_compare", lambda: False)  # these tests read results.json
    (tmp_path / "mine.py").write_text(CLASS)
    write_rows(tmp_path / "quiz.jsonl", [{"prompt": f"Q{i}", "choices": ["a", "b"], "answer": "a"} for i in range(6)])

    def evaluate(config, *flags, out="run", encoding="utf-8"):
        (tmp_path / "study.yaml").write_text(config, encoding=encoding)
        status, _, errors = cli("eval", "--config", "study.yaml", "--model", tiny_folder, "--out", out, *flags)
        return results_of(tmp_path / out) if status == 0 else errors

    return evaluate


def cells(results):
    return {(row["task"], row["guidance"], row["scale"], row["n"]) for row in results["rows"]}


def test_each_task_and_guidance_has_its_settings(run):
    results = run(STUDY)
    assert cells(results) == {
        *(
            ("quiz", name, scale, 3)
            for name, scale in [("none", None), ("static", 0.25), ("static", 1), ("adaptive", 3)]
        ),
        ("countdown_generated", "none", None, 2),
        ("countdown_generated", "Stride", 3, 2),
    }
    assert [task["settings"][0].get("suffix") for task in results["tasks"]] == [".", None]
    options = [row["options"] for row in results["rows"] if row["guidance"] == "Stride"]
    assert [(each["stride"], each["word"]) for each in options] == [(2, "1"), (3, "1")]


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ("scale: 0,5", "0.5"),
        ("final-scale: '1,25'", "1.25"),
        ("scale: 0,5, 1,5", "0.5"),
        ("scale: [1, 1,5]", "1.5"),
        ("scale:\n- 1\n- 2,5", "2.5"),
        ("tasks:\n  piqa:\n    plausibility: 0,1", "0.1"),
        ("guidance:\n  mine.py:Stride:\n    share: 0,3", "0.3"),
        ("option: share=0,3", "0.3"),
        ("steps: 1,024", "1024"),
        *[(f"scale: {text}", None) for text in ("0.5", "0.5,1", "1,2.5", "0, 5", "1,2,4", "[1,2]", "[1, 2]  # 0,5")],
        *[(text, None) for text in ("steps: 64,128", "seeds: 1,2", "interval: 0,1", "suffix: 0,5")],
    ],
)
def test_a_decimal_comma_is_refused(tmp_path, config, meant):
    (tmp_path / "study.yaml").write_text(f"system: Café\n{config}", encoding="utf-8")
    with pytest.raises(ValueError, match=f"write {meant} or") if meant else nullcontext():
        assert read_config(tmp_path / "study.yaml", FLAGS)


def test_a_flag_overrides_the_config(run):
    flags = ["--tasks", "quiz.jsonl", "--guidance", "static", "--guidance", "adaptive", "--limit", 1, "--scale", 2]
    results = run(STUDY, *flags)
    assert cells(results) == {("quiz", "static", 2, 1), ("quiz", "adaptive", 2, 1)}
    assert results["rows"][-1]["rho"] == 0.5 and results["tasks"][0]["settings"][0]["suffix"] == "."


def test_repeated_flags_add_to_their_lists(run):
    tasks = ["--tasks", "quiz.jsonl", "--tasks", "sudoku_generated:12", "--limit", 1, "--length", 2, "--shots", 0]
    lists = ["--scale", 1, "--scale", 2, "--measure", "max,token", "--scope", "all", "--scope", "prompt"]
    results = run("seed: 0", *tasks, *lists, "--interval", "0,0.5", "--interval", "0,1")
    assert [task["task"] for task in results["tasks"]] == ["quiz", "sudoku_generated"]
    assert len(results["settings"]["guidances"]) == 2 * 2 * 2 * 2


@pytest.mark.parametrize(
    "config",
    [
        "tasks: quiz.jsonl\nguidance: none, static\nscale: 1, 2\nbatch_size: 4",
        "Tasks: [quiz.jsonl]\r\nGuidance: [none, static]\r\nSCALE: ['1', 2.0]\r\nbatch-size: 4\r\n",
        '{"tasks": ["quiz.jsonl"], "guidance": ["none", {"static": {"scale": [1, 2]}}], "limit": null}',
        "---\n# Mine\n\ntasks:\n- quiz.jsonl:\nguidance:\n- none\n- static:\n    <<: {scale: [1e0, 2]}\nchat: no",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(run, config, encoding):
    expected = {("quiz", "none", None, 6), ("quiz", "static", 1, 6), ("quiz", "static", 2, 6)}
    assert cells(run(config, encoding=encoding)) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "is empty"),
        ("limit: 2", "give --tasks"),
        ("tasks: quiz.jsonl\nlimt: 2", "line 2: unknown setting 'limt': did you mean 'limit'?"),
        ("tasks: quiz.jsonl\nlimit: 1.5", "line 2: limit must be a whole number"),
        ("tasks: quiz.jsonl\nlimit: 0", "limit must be a whole number of at least 1"),
        ("tasks: quiz.jsonl\nlimit: 1\nlimit: 2", "line 3: limit is given twice"),
        ("tasks: quiz.jsonl\nchat: maybe", "true or false"),
        ("tasks:quiz.jsonl", "a space after the colon"),
        ("tasks:\n\tquiz.jsonl:", "line 2: this is not YAML"),
        ("tasks: {quiz.jsonl: {model: other}}", "unknown setting of one task 'model'"),
        ("tasks: {quiz.jsonl: {temperature: -1}}", "quiz.jsonl: temperature must be"),
        ("tasks:\n- quiz.jsonl:\n  limit: 2", "line 3: limit must be indented"),
        ("tasks: {quiz.jsonl: {metric: f1}}", "quiz has no metric 'f1': choose from acc, acc_norm"),
        ("tasks: quiz.jsonl\nguidance: {static: {rho: 0.5}}", "rho does not apply to guidance 'static'"),
        ("tasks: quiz.jsonl\nguidance: static\nkeep: 3", "keep does not apply"),
        ("tasks: quiz.jsonl\nsuffix: [a, b]", "suffix takes one value"),
        ("tasks: quiz.jsonl\nscale: []", "line 2: scale is an empty list"),
        ("tasks:\xa0quiz.jsonl\nlimit: 1", "Line 1 holds a no-break space"),
        ("tasks: &a [*a]", "nested too deeply"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_loads(run, monkeypatch, config, cause):
    monkeypatch.setattr("acfg.load", None)
    assert cause in run(config)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        [
            "--seeds",
            "1,2",
            "--steps",
            "1,2",
            "--system",
            "no",
            "--tune-first",
            "--tune",
            0.5,
            "--stop",
            "\n",
            "--stop",
            "0",
        ],
        [
            "--guidance",
            "negative,adaptive",
            "--negative-prompt",
            "a, b",
            "--interval",
            "0,0.5",
            "--measure",
            "max,token",
        ],
    ],
)
def test_a_run_prints_the_config_that_repeats_it(run, cli, tiny, monkeypatch, flags):
    first = run(STUDY, *flags)
    status, printed, _ = cli("config", "run")
    passes = counting(tiny, monkeypatch)
    again = run(printed)
    assert status == 0 and not passes and "#" not in printed
    assert (again["rows"], again["tasks"]) == (first["rows"], first["tasks"])


def test_a_config_notes_what_it_cannot_express(cli, tiny, tmp_path):
    class Local(acfg.Guidance):
        def hide(self, view):
            return view.visible

    rows = [{"prompt": "Q", "choices": ["a", "b"], "answer": "a"}]
    acfg.evaluate(tiny, {"mine": rows}, [Local(), acfg.Adaptive(1, 0.3), acfg.Adaptive(2, 0.5)], tmp_path / "run")
    printed = cli("config", tmp_path / "run")[1]
    assert "# The task mine was rows in memory" in printed and "# The class Local cannot be imported" in printed
    off_the_grid = [{"adaptive": {"scale": 1, "rho": 0.3}}, {"adaptive": {"scale": 2, "rho": 0.5}}]
    assert yaml.safe_load(printed)["guidance"][1:] == off_the_grid


def study_of(tmp_path, config, **given):
    (tmp_path / "study.yaml").write_text(config)
    defaults = {name: flag.default for name, flag in FLAGS.items()}
    return Merged(defaults, read_config(tmp_path / "study.yaml", FLAGS), given).spec()


def test_a_task_overrides_its_suite_and_a_bare_guidance_keeps_its_settings(tmp_path):
    config = """
    limit: 100
    guidance: {none: , adaptive: {rho: 0.3}}
    tasks:
      general: {shots: 3, cache: dual, guidance: [adaptive, static]}
      piqa: {scale: 2, limit: null, refresh: 4}
      sudoku: {length: 24}
    """
    for given in ({}, {"tasks": ["piqa,mmlu,sudoku:10"]}):
        study = study_of(tmp_path, config, **given)
        guidances = {task: [each.guidance for each in study.for_task(task).guidances] for task in ("piqa", "mmlu")}
        piqa = study.for_task("piqa")
        assert guidances["piqa"] == [acfg.Adaptive(2, 0.3), acfg.Static(2)]
        assert guidances["mmlu"] == [acfg.Adaptive(0.5, 0.3), acfg.Static()]
        assert (piqa.limit, piqa.shots, piqa.sampler) == (None, 3, {"cache": "dual", "refresh": 4})
    assert study.for_task("sudoku:10").sampler == {"length": 24}


def test_the_tune_first_flag_overrides_tune_only_in_a_config(tmp_path):
    assert not study_of(tmp_path, "tasks: piqa\ntune_only: true", tune_first=True).tune_only
