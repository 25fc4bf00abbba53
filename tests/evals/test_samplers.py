"""Samplers in `eval` and configs: their sweeps, and their place in a stored answer's key."""

import sys

import pytest

import acfg
from tests.support import counting, items_of, results_of, write_rows

MINE = """
import functools, acfg

@functools.wraps(acfg.samplers.default)
def disguised(x):
    p = yield x.predict()
    x.write(p.positions, p.tokens)

def rewarded(x, reward):
    return (yield from acfg.samplers.smc(x, 2, reward))

def strided(x, stride=1):
    while len(x.masks):
        p = yield x.predict()
        x.write(p.positions[:stride], p.tokens[:stride])
"""
CONFIG = """
tasks: quiz.jsonl
guidance: none
length: 4
sampler:
  default:
  remdm: {eta: [0.1, 0.2]}
  mine.py:strided: {stride: [2, null]}
"""


@pytest.fixture
def run(cli, tiny, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.load", lambda *arguments, **options: tiny)
    (tmp_path / "mine.py").write_text(MINE)
    write_rows(tmp_path / "quiz.jsonl", [{"prompt": f"Q{i}", "answer": "a"} for i in range(3)])
    passes = counting(tiny, monkeypatch)

    def evaluate(*flags):
        """The passes that it took."""
        passes.clear()
        status, _, errors = cli("eval", "--model", tiny_folder, "--out", "run", *flags)
        assert status == 0, errors
        return len(passes)

    return evaluate


def samplers_in(folder):
    return {row["sampler"]["sampler"].partition("@")[0] for row in results_of(folder)["rows"]}


def test_options_can_be_swept_and_keys_depend_on_code_and_options(run, tmp_path):
    flags = ["--tasks", "quiz.jsonl", "--guidance", "none", "--length", 4, "--sampler", "mine.py:strided"]
    assert run(*flags, "--sampler-option", "stride=1,2") == 3 * (4 + 2)
    assert run(*flags, "--sampler-option", "stride=2,4") == 3 * 1
    assert samplers_in(tmp_path / "run") == {"strided(stride=2)", "strided(stride=4)"}
    (tmp_path / "mine.py").write_text(MINE.replace("[:stride]", "[-stride:]"))
    assert run(*flags, "--sampler-option", "stride=2") == 3 * 2


def test_naming_the_default_sampler_reuses_answers_that_name_none(run):
    flags = ["--tasks", "quiz.jsonl", "--guidance", "none", "--length", 4]
    assert run(*flags) and not run(*flags, "--sampler", "default")
    assert run(*flags, "--sampler", "mine.py:disguised") == 3


def test_a_users_sampler_may_name_its_reward(run):
    flags = ["--tasks", "quiz.jsonl", "--guidance", "none", "--length", 2, "--temperature", 1]
    assert run(*flags, "--sampler", "mine.py:rewarded", "--sampler-option", "reward=builtins:len")


def test_a_config_sweeps_samplers_and_the_run_gives_it_back(run, cli, tmp_path):
    (tmp_path / "study.yaml").write_text(CONFIG)
    assert run("--config", "study.yaml") and len(samplers_in(tmp_path / "run")) == 5
    status, config, _ = cli("config", "run")
    (tmp_path / "again.yaml").write_text(config)
    assert status == 0 and "strided" in config and not run("--config", "again.yaml")
    status, report, _ = cli("report", "run")
    assert status == 0 and "remdm(eta=0.2)" in report


def test_python_takes_a_function_and_stores_what_generate_gives(run, tiny, tmp_path):
    exec(MINE, namespace := {})
    settings = {"sampler": namespace["strided"], "sampler_options": {"stride": 3}, "length": 4}
    acfg.evaluate(tiny, "quiz.jsonl", [None], out=tmp_path / "run", **settings)
    expected = acfg.generate(tiny, [f"Q{i}" for i in range(3)], None, **settings)
    assert [result.passes for result in expected] == [2] * 3
    assert [item["outputs"][0]["text"] for item in items_of(tmp_path / "run")] == [result.text for result in expected]
