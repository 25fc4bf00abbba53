"""The scripts in examples/ run. docs/own-guidance.md, the tutorial, is run by test_docs.py."""

import re
import runpy
from pathlib import Path

import acfg

ROOT = Path(__file__).parent.parent


def test_the_tutorial_shows_the_examples_class():
    source = (ROOT / "examples/far_and_unsure.py").read_text()
    assert source[source.index("class ") :] in (ROOT / "docs/own-guidance.md").read_text()


def test_the_negative_prompt_changes_the_text(modernbert, monkeypatch, capsys):
    monkeypatch.setattr(acfg, "load", lambda name: modernbert)
    runpy.run_path(str(ROOT / "examples/negative_prompt.py"))
    _, unguided, _, guided = capsys.readouterr().out.splitlines()
    assert unguided != guided


def test_evaluation_follows_a_model_as_it_learns(capsys):
    runpy.run_path(str(ROOT / "examples/training_loop.py"))
    scores = [float(score) for score in re.findall(r"'none': ([\d.]+)", capsys.readouterr().out)]
    assert len(scores) == 3 and scores[0] < scores[-1] > 0.9


def test_each_field_has_its_confidence(modernbert, monkeypatch, capsys):
    monkeypatch.setattr(acfg, "load", lambda name: modernbert)
    runpy.run_path(str(ROOT / "examples/field_confidence.py"), run_name="__main__")
    fields = re.findall(r"(\w+): (.*), with probability ([\d.]+)", capsys.readouterr().out)
    assert [field[:2] for field in fields] == [("name", "'Kevin'"), ("age", "36"), ("city", "'Berlin'")]
    assert all(0 < float(field[2]) <= 1 for field in fields) and len({field[2] for field in fields}) > 1
