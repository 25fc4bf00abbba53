"""The report's first screen, and what goes into a paper. A scripted model gives known scores."""

import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch

import acfg
from tests.report.test_report import opened
from tests.support import scripted

GRID = [None, acfg.Static(0.1), acfg.Static(2), acfg.ShortContext(2, keep=0)]


def rows(easy, hard, lost=0):
    """`a` is right. The first letter says whether the model knows that, needs guidance for it, or never will."""
    kinds = "e" * easy + "h" * hard + "l" * lost
    return [{"prompt": f"{kind}{i:03}:", "choices": [" a", " b"], "answer": "A"} for i, kind in enumerate(kinds)]


@pytest.fixture(scope="module")
def model(tiny):
    lead, (a, b, easy, hard) = len(tiny.tokenizer.prefix), tiny.tokenizer.encode("abeh")

    def logits(ids):
        table = torch.zeros(len(ids), 272)
        table[:, b] = 2
        table[:, a] = {easy: 3, hard: 1.5}.get(int(ids[lead]), 0)
        return table

    return scripted(tiny, logits)


@pytest.fixture(scope="module")
def study(model, tmp_path_factory):
    tasks = {"gains_50%": rows(40, 30, 10), "barely": rows(38, 2, 10)}
    return acfg.evaluate(model, tasks, GRID, tmp_path_factory.mktemp("study"), samples=3, metric="acc", tune_first=True)


@pytest.mark.parametrize(("name", "is_stored"), [("judged", True), ("math_verify", False)])
def test_a_rate_is_in_percent_whatever_its_name(study, tmp_path, name, is_stored):
    """Earlier releases did not store `is_binary`."""
    shutil.copytree(study.path, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "results.json", tmp_path / "items.jsonl"):
        text = path.read_text().replace('"acc"', f'"{name}"')
        path.write_text(text if is_stored else text.replace("is_binary", "other"))
    for format in ("markdown", "paper-markdown"):
        renamed, original = (acfg.compare(run).text(format) for run in (tmp_path, study))
        assert re.findall(r"\d[\d.]*", renamed) == re.findall(r"\d[\d.]*", original)


def test_a_run_with_shared_maskings_gets_no_verdict(model, tmp_path):
    items = [row | {"choices": [" aaa", " bbb"]} for row in rows(0, 12)]
    old, new = (acfg.evaluate(model, items, GRID[:3:2], tmp_path / name, samples=2).path for name in ("old", "new"))
    assert acfg.compare(old).answer.startswith("Guidance helps")
    results = json.loads((old / "results.json").read_text())
    (old / "results.json").write_text(json.dumps(results | {"revision": 1}))
    alone, both = acfg.compare(old), acfg.compare(old, new)
    assert alone.answer.startswith("No verdict") and "same maskings" in alone.cautions[0]
    assert {c["verdict"] for c in alone.comparisons} == {"cannot tell"}
    assert {(c["setting"], c["against"]) for c in both.comparisons if c["verdict"] != "cannot tell"} == {
        ("static w=2 (new)", "none (new)")
    }


def test_the_answer_and_the_papers_table_agree_with_the_items(study):
    report = acfg.compare(study)
    test_items = [item for item in study.items if item["task"] == "gains_50%" and not item["tuning"]]
    kinds = [item["prompt"][0] for item in test_items if item["guidance"] == "none"]
    plain, guided = 100 * kinds.count("e") / 56, 100 * (56 - kinds.count("l")) / 56
    assert report.answer.startswith(
        f"Guidance helps on 1 of 2 benchmarks: the largest difference is +{guided - plain:.1f} ["
    )
    assert "times the cost. Better on gains_50%. No verdict on barely." in report.answer
    table = [line.strip("| ").split(" | ") for line in report.text("paper-markdown").split("\n\n")[1].split("\n")]
    assert table[0] == ["Method", r"gains_50%", "barely", "Average", "Cost"]
    assert table[2][:2] == ["No guidance", f"{plain:.1f}"] and table[3][:2] == ["Static CFG", f"**{guided:.1f}↑**"]
    assert "↑" not in table[3][2] and table[3][4].startswith("2.00") and float(table[4][4][:-1]) < 1.7
    assert float(table[2][3]) == pytest.approx((float(table[2][1]) + float(table[2][2].strip("*"))) / 2, abs=0.1)
    assert re.search(r"\| w \| 0.1 \| 2 \|\n.*\n\| score \| [\d.]+ \| \*\*[\d.]+\*\* \|", report.text("paper-markdown"))
    assert "p (Holm)" in repr(report) and "this benchmark is too small" in repr(report)


@pytest.mark.parametrize(
    ("task", "caution"),
    [
        (rows(11, 0, 9), "not clearly above chance on rows (55.0; guessing scores 50.0)"),
        (rows(20, 0), "at the ceiling"),
        (rows(32, 8), None),
    ],
)
def test_a_baseline_at_chance_or_at_the_ceiling_is_pointed_out(model, task, caution):
    shown = repr(acfg.evaluate(model, task, None, samples=3))
    assert caution in shown if caution else "Without guidance" not in shown


def test_the_terminal_starts_with_the_answer_and_fits_100_columns(cli, study, tmp_path):
    output = cli("report", study.path, "--out", tmp_path, "--plots", "pdf,svg")[1]
    assert output.startswith("Guidance helps") and max(map(len, output.split("\n"))) <= 100
    assert re.search(r"static +none +[\d.]+ vs [\d.]+ +\+[\d.]+ \[\+[\d.]+, \+[\d.]+\]", output)
    for plot in ("differences", "cost"):
        assert (tmp_path / f"report-{plot}.pdf").read_bytes().startswith(b"%PDF")
        assert "gains_50%" in "".join(ElementTree.parse(tmp_path / f"report-{plot}.svg").getroot().itertext())
    before = (tmp_path / "report-differences.svg").read_bytes()
    for path in tmp_path.glob("*.pdf"):
        path.unlink()
    assert cli("report", study.path, "--out", tmp_path, "--baseline", "static")[1].startswith("Against static")
    assert (tmp_path / "report-differences.svg").read_bytes() != before


@pytest.mark.parametrize("size", [(1366, 768), (375, 667)])
def test_the_first_screen_has_the_answer_and_a_plot(study, browser, tmp_path, size):
    acfg.compare(study).write(tmp_path)
    with opened(browser, tmp_path / "report.html") as page:
        page.set_viewport_size({"width": size[0], "height": size[1]})
        plot = page.locator("#differences img").first.bounding_box()
        assert page.inner_text("#answer").startswith("Guidance helps") and plot["y"] + plot["height"] < size[1]
        assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles(study, tmp_path):
    acfg.compare(study).write(tmp_path)
    body = r"\input{report-paper}\input{report}"
    (tmp_path / "main.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{adjustbox,booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_models_share_one_table_and_are_compared_only_if_asked(model, tiny):
    first = acfg.evaluate(model, {"q": rows(12, 8), "other": rows(5, 5)}, GRID[::2], samples=3, metric="acc")
    second = acfg.evaluate(tiny, {"q": rows(12, 8)}, GRID[::3], limit=5, samples=3, metric="acc")
    report = acfg.compare(first, second)
    _, table, notes = report.text("paper-markdown").split("\n\n")
    lines = [line.split(" | ") for line in table.split("\n")[2:]]
    assert [line[1] for line in lines] == ["No guidance", "Static CFG", "No guidance", "Short context"]
    assert lines[0][2:5] == ["60.0", "50.0", "55.0"] and lines[2][3:5] == ["", ""] and "Items: q 5." in notes
    assert len(report.comparisons) == 3 and len(acfg.compare(first, second, across_models=True).comparisons) == 4


def test_a_likelihood_score_appears_in_the_row_of_each_step_count(tiny):
    tasks = [{"q": rows(2, 0)}, "countdown_generated:3"]
    run = acfg.evaluate(tiny, tasks, None, limit=2, shots=0, length=2, steps=[1, 2], metric="acc")
    lines = acfg.compare(run).text("paper-markdown").split("\n\n")[1].split("\n")[2:]
    assert [line.split(" | ")[0] for line in lines] == [f"| No guidance (steps={steps})" for steps in (1, 2)]
    assert all(line.split(" | ")[1] for line in lines)


def test_a_baseline_that_lost_the_tuning_is_refused(model):
    study = acfg.evaluate(model, rows(10, 20), GRID, samples=3, tune_first=True)
    with pytest.raises(ValueError, match="ran only on the tuning items"):
        acfg.compare(study, baseline="static w=0.1")
