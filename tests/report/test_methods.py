"""Named methods, a user's sampler as a method, and what may be compared with what."""

import cProfile
import pstats
import re
import shlex
import sys
from xml.etree import ElementTree

import pytest

import acfg
from acfg.report import plots
from tests.report.test_fair_comparisons import GENERATION, ROWS, model  # noqa: F401
from tests.report.test_report import opened
from tests.support import counting, regraded, results_of, write_rows

CONFIG = """
tasks: q.jsonl
length: 4
metric: exact_match
methods:
  plain: {guidance: none, steps: [2, 4]}
  CFG, tuned: {guidance: static, scale: [0.01, 1], steps: 2}
  best of 2: {temperature: 1, sampler: {smc: {particles: 2, every: 0}}}
"""


def hasty(x, w=0.3):
    prediction = yield x.predict()
    x.write(x.masks, prediction.tokens)


@pytest.fixture
def workplace(model, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("acfg.load", lambda *arguments, **options: model)
    write_rows(tmp_path / "q.jsonl", ROWS)
    return tmp_path


def table_of(report):
    lines = report.text("paper-markdown").split("\n\n")[1].split("\n")[2:]
    return {cells[0]: cells[1].strip("*") for cells in (line.strip("| ").split(" | ") for line in lines)}


def test_each_method_is_tuned_by_itself_and_has_its_row_verdict_and_curve(model):  # noqa: F811
    methods = [
        acfg.Method("plain", steps=[1, 4]),
        acfg.Method("CFG", "static", scale=[0.01, 1], steps=2),
        acfg.Method("Mine", sampler=hasty, sampler_options={"w": [0.1, 0.2]}),
    ]
    run = acfg.evaluate(model, ROWS, methods, **GENERATION)
    assert [row["method"] for row in run.rows] == ["plain"] * 2 + ["CFG"] * 2 + ["Mine"] * 2
    assert {item["method"] for item in run.items} == {"plain", "CFG", "Mine"}
    report = acfg.compare(run)
    assert [(c["method"], c["method_against"], c["setting"], c["verdict"]) for c in report.comparisons] == [
        ("CFG", "plain", "CFG (static w=1 steps=2)", "cannot tell"),
        ("Mine", "plain", "Mine (hasty(w=0.1))", "worse"),
    ]
    assert table_of(report) == {"plain": "100.0", "CFG": "100.0", "Mine": "0.0↓"}
    (contest,) = report.study.contests
    drawn = plots.cost_curves(contest, contest.cells, list(contest.cells[0].offsets), "passes")
    assert {name: [p.is_chosen for p in own] for name, own in drawn.items()} == {
        "plain": [False, True],
        "CFG": [False, True],
        "Mine": [True, False],
    }
    assert {c["method_against"] for c in acfg.compare(run, baseline="Mine").comparisons} == {"Mine"}


@pytest.mark.parametrize("tune_sampler", [False, True])
def test_a_users_sampler_is_a_method_under_its_own_name(model, tune_sampler):  # noqa: F811
    settings = {"sampler": ["default", hasty], "sampler_options": {"w": 0.3}, "tune_sampler": tune_sampler}
    report = acfg.compare(acfg.evaluate(model, ROWS, [None, acfg.Adaptive(0.01)], **settings, **GENERATION))
    name = "hasty" if tune_sampler else "hasty(w=0.3)"
    assert table_of(report) == {"No guidance": "100.0", "A-CFG": "100.0", name: "0.0↓", f"A-CFG + {name}": "0.0↓"}
    assert "@" not in repr(report) + report.text() and "Against none, hasty(w=0.3) and" in report.answer
    assert {c["method_against"] for c in report.comparisons if c["method"] == name} == {"none", "adaptive"}


def test_methods_in_a_config_run_grade_and_repeat(cli, workplace, model, monkeypatch):  # noqa: F811
    (workplace / "c.yaml").write_text(CONFIG)
    assert cli("eval", "--config", "c.yaml", "--out", "run")[0] == 0
    rows = results_of(workplace / "run")["rows"]
    assert [(row["method"], row["scale"], row["sampler"].get("steps")) for row in rows] == [
        ("plain", None, 2),
        ("CFG, tuned", 0.01, 2),
        ("CFG, tuned", 1, 2),
        ("plain", None, 4),
        ("best of 2", None, None),
    ]
    assert regraded(workplace / "run")["rows"] == rows
    (workplace / "again.yaml").write_text(cli("config", "run")[1])
    assert cli("eval", "--config", "again.yaml", "--out", "again")[0] == 0
    assert results_of(workplace / "again")["rows"] == rows


def test_two_methods_with_one_setting_share_its_answers(model, monkeypatch):  # noqa: F811
    passes = counting(model, monkeypatch)
    run = acfg.evaluate(model, ROWS[:2], [None, acfg.Method("same")], **GENERATION)
    assert len(passes) == 2 * 4 and [row["method"] for row in run.rows] == ["none", "same"]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        (lambda: [acfg.Method("a"), acfg.Method("a", steps=2)], "two methods are named a"),
        (lambda: [None, acfg.Method("none", steps=2)], "two methods are named none"),
        (lambda: acfg.Method(acfg.Static()), "name must be text"),
        (lambda: acfg.Method("a", acfg.Static(), scale=1), "give it to the class"),
        (lambda: acfg.Method("a", "static", rho=1), "rho does not apply"),
        (lambda: acfg.Method("a", [acfg.Static(s) for s in range(101)], steps=range(1, 101)), "10,100 settings"),
    ],
)
def test_a_bad_method_is_refused(tiny, methods, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.evaluate(tiny, ROWS, methods())


def test_an_edited_metric_is_not_compared_with_its_earlier_self(cli, workplace):
    for name, guidance, value in (("a", "none", 1), ("b", "static", 17)):
        (workplace / name).mkdir()
        (workplace / name / "mine.py").write_text(f"def quality(prompt, text):\n    return {value}\n")
        flags = ["--guidance", guidance, "--length", 4, "--metric", f"{name}/mine.py:quality"]
        assert cli("eval", "--tasks", "q.jsonl", *flags, "--out", f"{name}/run")[0] == 0
    report = acfg.compare("a/run", "b/run")
    assert {c["metric"] for c in report.comparisons} == {"exact_match", "contains"} and "helps on" not in report.answer
    assert "quality: a/run and b/run were graded by different code" in repr(report)


def test_a_metric_that_reads_an_edited_file_is_another_metric(model, tmp_path):  # noqa: F811
    def quality(prompt, text):
        return float((tmp_path / "weight").read_text())

    def run(guidance, weight):
        (tmp_path / "weight").write_text(weight)
        return acfg.evaluate(model, ROWS[:2], guidance, length=4, metric=quality)

    first = run(None, "1")
    for weight, is_compared in (("1", True), ("2", False)):
        assert (
            "quality" in {c["metric"] for c in acfg.compare(first, run("static", weight)).comparisons}
        ) == is_compared


class Idle(acfg.Guidance):
    def hide(self, view):
        return view.visible[:0]


@pytest.mark.parametrize("guidance", [Idle(), acfg.Static(0)])
@pytest.mark.parametrize("more", [{}, {"choices": ["abcd", "x"]}])
def test_a_guidance_that_never_acted_is_named(tiny, guidance, more):
    report = acfg.compare(acfg.evaluate(tiny, [row | more for row in ROWS[:3]], [None, guidance, "adaptive"], length=2))
    against_none = {c["guidance"] == "adaptive": c["verdict"] for c in report.comparisons if c["against"] == "none"}
    assert against_none == {False: "no step guided", True: "cannot tell"} and "No step was guided by" in report.answer


def test_the_report_names_a_column_that_the_model_was_not_shown(tiny):
    with pytest.warns(UserWarning, match="not shown"):
        run = acfg.evaluate(tiny, [ROWS[0] | {"hint": "a"}], None, length=1)
    assert "the model was not shown the columns hint" in acfg.compare(run).text()


def test_the_work_of_a_report_grows_with_the_number_of_settings(tiny):
    def calls(count):
        run = acfg.evaluate(tiny, ROWS[:2], [None, "static"], top_k=range(1, count + 1), length=1, metric="contains")
        with cProfile.Profile() as profile:
            acfg.compare(run).text("paper-markdown")
        return pstats.Stats(profile).total_calls

    calls(1)  # for the imports
    assert calls(100) < 13 * calls(10)


@pytest.mark.parametrize(
    ("option", "values"),
    [
        (r"pattern=\d{1,3}", [r"\d{1,3}"]),
        ("word=007", ["007"]),
        ('word="a,b",c,[1,2],(x,y),.5,2', ["a,b", "c", [1, 2], "(x,y)", 0.5, 2]),
    ],
)
def test_an_options_text_stays_whole(cli, workplace, option, values):
    (workplace / "mine.py").write_text(
        "def mine(x, pattern='', word=''):\n    x.write(x.masks, (yield x.predict()).tokens)\n"
    )
    flags = ["--sampler", "mine.py:mine", "--sampler-option", option, "--limit", 1, "--length", 1]
    assert cli("eval", "--tasks", "q.jsonl", *flags, "--out", "run")[0] == 0
    stored = results_of(workplace / "run")["loading"]["samplers"].values()
    assert [value for each in stored for value in each["options"].values()] == values


def test_a_sweeps_plots_keep_their_labels_and_set_the_settings_apart(model):  # noqa: F811
    run = acfg.evaluate(
        model, ROWS[:8], [None, "static"], steps=[2, 4], order=["confidence", "sequential"], **GENERATION
    )
    texts = [
        [" ".join(" ".join(group.itertext()).split()) for group in ElementTree.fromstring(svg).iterfind(".//*[@id]")]
        for svg in (plots.figure([panel], "svg") for panel in plots.differences(acfg.compare(run).study))
    ]
    of_guidance, of_settings = ({text for text in own if text.count(" vs ") == 1} for own in texts)
    assert len(of_guidance) == 4 and all(re.fullmatch(r"static vs none \(steps=\d order=\w+\)", t) for t in of_guidance)
    assert len(of_settings) == 6 and all(text.split()[0] == text.split(" vs ")[1].split()[0] for text in of_settings)


def test_the_page_alone_repeats_the_run_and_the_report(cli, workplace, browser, monkeypatch):
    (workplace / "c.yaml").write_text(CONFIG)
    cli("eval", "--config", "c.yaml", "--out", "run")
    printed = cli("report", "run", "--tune", 0.6, "--baseline", "CFG, tuned")[1]
    with opened(browser, workplace / "run/report.html") as page:
        page.set_viewport_size({"width": 375, "height": 667})
        assert page.locator("#answer").bounding_box()["height"] < 667 / 3
        name = re.search(r"Save this as (\S+):", page.inner_text("#repeat"))[1]
        (workplace / name).write_text(page.text_content("#repeat .config"))
        commands = page.text_content("#repeat .command").split("\n")
    outputs = [cli(*shlex.split(command)[1:])[1] for command in commands]
    assert outputs[-1].partition("Cost of each")[0] == printed.partition("Cost of each")[0]


def test_the_page_gives_the_length_that_was_used(tmp_path):
    puzzles = acfg.load("builtin:puzzles")
    acfg.compare(acfg.evaluate(puzzles, "countdown_generated:3", None, limit=1)).write(tmp_path)
    assert re.findall(r"length&#34;: (\d+)", (tmp_path / "report.html").read_text()) == ["20"]
    with pytest.raises(ValueError, match="length 32 cannot be compared"):
        acfg.evaluate(puzzles, "countdown_generated:3", None, limit=1, length=[16, 32])


def test_equal_cost_counts_every_unguided_setting_that_ran(model, tiny):  # noqa: F811
    def verdicts(*runs, **options):
        return [(c["against"], c["verdict"]) for c in acfg.compare(*runs, **options).at_equal_cost]

    cfg = acfg.Method("CFG", acfg.Static(1), steps=2)
    run = acfg.evaluate(model, ROWS, [acfg.Method("plain", steps=[2, 4]), cfg], **GENERATION)
    assert verdicts(run) == verdicts(run, baseline="plain (steps=2)") == [("plain (steps=4)", "cannot tell")]
    few = acfg.evaluate(tiny, ROWS, [None, acfg.Static(1)], steps=2, **GENERATION)
    more = acfg.evaluate(tiny, ROWS, None, steps=4, **GENERATION)
    assert (verdicts(few), [verdict for _, verdict in verdicts(few, more)]) == ([], ["cannot tell"])


def test_a_method_is_compared_with_the_unguided_one_that_has_its_settings(model):  # noqa: F811
    methods = [acfg.Method("two", steps=2), acfg.Method("four", steps=4), acfg.Method("CFG", "static", steps=4)]
    report = acfg.compare(acfg.evaluate(model, ROWS, methods, **GENERATION))
    assert (
        report.answer.startswith("These items cannot tell whether guidance helps")
        and table_of(report)["CFG"] == "100.0"
    )


def test_joining_runs_loses_no_setting(tiny):
    runs = [
        acfg.evaluate(
            tiny, ROWS[:4], [None, "static"], steps=n, per_guidance={"none": {"steps": [n, 2 * n]}}, **GENERATION
        )
        for n in (1, 2)
    ]
    assert sum(name.startswith("Static") for name in table_of(acfg.compare(*runs))) == 2


def test_a_task_files_grader_that_reads_an_edited_file_is_another_grader(model, workplace):  # noqa: F811
    (workplace / "tasks").mkdir()
    (workplace / "tasks/utils.py").write_text(
        "def grade(doc, texts):\n    return {'good': float(open('value').read())}\n"
    )
    (workplace / "tasks/mine.yaml").write_text(
        "task: mine\ndataset_path: json\ndataset_kwargs: {data_files: {test: q.jsonl}}\ntest_split: test\n"
        "doc_to_text: prompt\ndoc_to_target: answer\nprocess_results: !function utils.grade\n"
        "metric_list: [{metric: good, aggregation: mean, higher_is_better: true}]\n"
    )

    def run(guidance, value):
        (workplace / "value").write_text(value)
        return acfg.evaluate(model, "mine", guidance, limit=2, length=4, include_path="tasks")

    first = run(None, "0")
    assert [len(acfg.compare(first, run("static", value)).comparisons) for value in "01"] == [1, 0]
