"""`acfg report` and both pages. The pages are opened in Chromium, offline."""

import csv
import json
import re
from contextlib import contextmanager

import pytest

import acfg
from acfg.report.scores import paper_figure
from acfg.report.tables import Table, latex, markdown, spreadsheet
from tests.support import counting, edit_json, items_of, random_ids, results_of, write_rows

HOSTILE = '=1+1 </script><script>window.ran=1</script><img src=x onerror="window.ran=1"> $x^2$ 50% a_b & \\input{c} |'
TASK = "=<b>$x_1$ & 50%"


@pytest.fixture
def evaluate(cli, tiny_folder, tmp_path):
    rows = [{"prompt": f"{HOSTILE} {i}", "choices": [f"a{i}", f"{i}b"], "answer": "AB"[i % 2]} for i in range(30)]
    write_rows(tmp_path / f"{TASK}.jsonl", rows)

    def run(name, *flags, tasks=tmp_path / f"{TASK}.jsonl"):
        model = ["--model", tiny_folder, "--device", "cpu", "--samples", 2]
        status, output, errors = cli("eval", "--tasks", tasks, "--out", tmp_path / name, *model, *flags)
        assert status == 0, errors
        return tmp_path / name, output

    return run


@contextmanager
def opened(browser, path):
    """On leaving, checks that the page fetched nothing, logged nothing and ran none of the text in it."""
    page, events = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.on("console", events.append)
    page.on("pageerror", events.append)
    page.goto(path.as_uri())
    yield page
    assert events == [path.as_uri()] and page.evaluate("window.ran") is None


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_comparisons_match_the_item_scores(cli, evaluate):
    run, output = evaluate("run", "--guidance", "none,static,adaptive,random", "--scale", 3)
    assert "Does guidance help?" in output and cli("report", run)[1] == output
    right = {}
    for item in items_of(run):
        right.setdefault(item["guidance"], []).append(item["scores"][0]["value"])
    rows = [row for row in read_csv(run / "report-comparisons.csv") if row["metric"] == "acc"]
    assert len(rows) == 5 and any(int(row["won"]) for row in rows)
    for row in rows:
        pairs = list(zip(right[row["setting"].split()[0]], right[row["against"].split()[0]], strict=True))
        assert (int(row["won"]), int(row["lost"]), row["n"]) == (pairs.count((1, 0)), pairs.count((0, 1)), "30")
        assert float(row["difference"]) == pytest.approx((int(row["won"]) - int(row["lost"])) / 30)
        assert float(row["passes"]) == float(row["passes_against"]) * (2 if row["against"] == "none" else 1)


def test_special_characters_are_escaped_in_every_format(cli, evaluate, browser):
    run, _ = evaluate("run", "--guidance", "none,adaptive", "--scale", "1,4", "--rho", "0.3,0.9")
    assert cli("report", run, "--format", "markdown")[1] == (run / "report.md").read_text()
    flipped = read_csv(run / "report-flipped.csv")
    assert flipped and all(row["prompt"].startswith(f"'{HOSTILE}") and row["task"] == f"'{TASK}" for row in flipped)
    assert r"=\textless{}b\textgreater{}\$x\_1\$ \& 50\%" in (run / "report.tex").read_text()

    from markdown_it import MarkdownIt

    rendered = MarkdownIt("commonmark").enable("table").render((run / "report.md").read_text())
    assert "<td>=&lt;b&gt;$x_1$ &amp; 50%</td>" in rendered and "optimistic" in rendered
    with opened(browser, run / "report.html") as page:
        assert page.locator("#heat-maps table").first.locator("td").count() == 4
        assert page.locator("#heat-maps .chosen").count() == 2  # one for each metric
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        page.locator(".flips summary").first.click()
        assert HOSTILE in page.locator(".flips").first.inner_text()


def test_cells_with_markup_are_escaped():
    table = Table("t", ["a"], [["[x](y) *z* _w_ `v`\nu"]])
    assert r"| [x]\(y) \*z\* \_w\_ \`v\` u |" in markdown([table])
    assert "\n{}[x]" in latex([table])
    assert spreadsheet([{"a": "-1+2", "b": -1.5, "c": " @x"}]).split("\r\n")[1] == "'-1+2,-1.5,' @x"


def test_matching_runs_are_merged_and_other_runs_list_their_differences(cli, evaluate, browser):
    flags = ["--limit", 6, "--length", 4, "--shots", 1]
    none, guided, cached, other = (
        evaluate(name, *flags, *more, tasks="countdown_generated")[0]
        for name, more in {
            "none": ["--guidance", "none"],
            "guided": [],
            "cached": ["--cache", "weak"],
            "other": ["--shots", 2, "--stop", "x"],
        }.items()
    )
    output = cli("report", none, guided)[1]
    assert "differ in more" not in output and re.search(r" 6 items:\nadaptive +none ", output)
    output = cli("report", none, guided, cached, other)[1]
    for line in (r"settings.shots +1 +1 +1 +2", r"sampler.cache +- +- +weak +-", "sampler.stop", "prompts.countdown"):
        assert re.search(line, output)
    compared = {(row["setting"], row["against"], row["n"]) for row in read_csv(none / "report-comparisons.csv")}
    assert ("adaptive w=0.5 rho=0.7 (cached)", "adaptive w=0.5 rho=0.7 (none)", "6") in compared
    with opened(browser, none / "report.html") as page:
        assert page.locator("#levels img").count() == 1 and "settings.shots" in page.inner_text("body")


def test_the_papers_figures_appear_only_for_its_model_and_protocol(cli, evaluate):
    run, output = evaluate("run", "--limit", 1, "--length", 2, tasks="sudoku_generated:10")
    results = results_of(run)
    row = results["rows"][0] | {"task": "sudoku", "subset": False}
    results["model"] |= {"name": "GSAI-ML/LLaDA-8B-Base", "commit": "abc"}
    results["settings"]["sampler"], results["tasks"][0]["task"] = {}, "sudoku"
    edit_json(run / "results.json", **results | {"rows": [row]})
    assert "paper" not in output.replace(str(run), "") and "paper: 42.0, inside" in cli("report", run)[1]
    edit_json(run / "results.json", rows=[row | {"high": 0.41}])
    assert "paper: 42.0, outside our interval" in cli("report", run)[1]
    for change in ({"subset": True}, {"level": 9}, {"rho": 0.5}, {"guidance": "random"}, {"interval": [0, 0.5]}):
        assert paper_figure(results, row | change) is None
    for part, change in [
        ("model", {"name": "GSAI-ML/LLaDA-8B-Instruct"}),
        ("model", {"quantize": "int8"}),
        ("model", {"commit": None}),
        ("settings", {"sampler": {"cache": "weak"}}),
        ("settings", {"chat": True}),
    ]:
        assert paper_figure(results | {part: results[part] | change}, row) is None
    for change in ({"shots": 2}, {"kind": "own"}):
        assert paper_figure(results | {"tasks": [results["tasks"][0] | change]}, row) is None


def test_only_the_same_questions_are_paired(cli, evaluate, tmp_path):
    first, _ = evaluate("first", "--guidance", "none,static", "--limit", 12)
    second, _ = evaluate("second", "--guidance", "none,adaptive")
    output = cli("report", first, second)[1]
    assert re.search(r" 12 items:\nadaptive +static ", output) and re.search(r" 30 items:\nadaptive +none ", output)
    assert "18 items that only one of" in output and "(second)" not in output

    path = tmp_path / f"{TASK}.jsonl"
    path.write_text(path.read_text().replace(' 1"', ' one"'))
    third, _ = evaluate("third", "--scale", 2)
    assert cli("report", second, third)[0] == 0
    assert int(read_csv(second / "report-comparisons.csv")[0]["n"]) in (
        20,
        21,
    )  # those not tuned on, minus the edited one
    path.write_text(path.read_text().replace("window", "door"))
    assert "have no items in common" in cli("report", second, evaluate("fourth")[0])[1]


def test_a_setting_picked_from_an_earlier_grid_is_marked_and_the_old_report_moves(cli, evaluate):
    run, _ = evaluate("run", "--limit", 4, "--scale", "1,2,3")
    cli("report", run)
    assert "2 other settings ran in this folder" in evaluate("run", "--limit", 4, "--scale", 2)[1]
    assert not list(run.glob("report*")) and list(run.glob("earlier/*/report.tex"))


def test_a_missing_or_damaged_run_is_refused(cli, evaluate, tmp_path):
    assert "is not a run folder" in cli("report", tmp_path / "nothing")[2]
    run, _ = evaluate("run", "--limit", 2)
    (run / "items.jsonl").write_text("{")
    status, _, errors = cli("report", run)
    assert status == 2 and "acfg grade" in errors
    assert cli("grade", run)[0] == cli("report", run)[0] == 0


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "steps": 4}, {"cache": "dual", "block": 4}])
def test_a_trace_changes_nothing_and_costs_nothing_when_off(tiny, monkeypatch, settings):
    arguments, settings = (tiny, [random_ids(12)], acfg.Adaptive(2)), {"length": 8, "stop_at_eos": False} | settings
    passes = counting(tiny, monkeypatch)
    (plain,) = acfg.generate(*arguments, **settings)
    assert plain.trace is None and len(passes) == plain.passes
    (traced,) = acfg.generate(*arguments, trace=True, **settings)
    revealed = {c.position: c.token for step in traced.trace.steps for c in step.choices if c.revealed}
    assert traced == plain and [revealed[12 + i] for i in range(8)] == plain.ids


def test_a_traces_first_step_is_algorithm_1(tiny):
    prompt, settings = random_ids(10), {"length": 6, "temperature": 0.5, "trace": True}
    guided, unguided = (
        acfg.generate(tiny, [prompt], g, **settings)[0].trace.steps[0] for g in (acfg.Adaptive(4), None)
    )
    confidence = tiny.logits(prompt + [tiny.mask_id] * 6).softmax(-1).amax(-1)
    assert guided.confidence == pytest.approx(confidence.tolist(), abs=1e-4)
    assert (guided.mean_confidence, guided.min_confidence) == pytest.approx(
        (float(confidence[10:].mean()), float(confidence[10:].min())), abs=1e-4
    )
    assert guided.remasked == sorted(confidence[:10].argsort()[:7].tolist()) and unguided.remasked == []
    instead = [(c.position, c.unguided_token) for c in guided.choices if c.unguided_revealed]
    assert instead == [(c.position, c.token) for c in unguided.choices]


def test_the_trace_page(cli, tiny, tiny_folder, tmp_path, browser):
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": HOSTILE}, {"prompt": "Café 北京 😀"}])
    flags = ["--model", tiny_folder, "--device", "cpu", "--length", 6, "--scale", 4, "--json"]
    status, output, _ = cli("generate", "--input", tmp_path / "prompts.jsonl", "--trace", tmp_path / "t.html", *flags)
    assert status == 0 and "trace" not in json.loads(output.split("\n")[0])
    steps = acfg.generate(tiny, HOSTILE, acfg.Adaptive(4), length=6, trace=True)[0].trace.steps
    with opened(browser, tmp_path / "t.html") as page:
        for i, step in enumerate(steps):
            assert page.inner_text("#counter") == f"Step {i + 1} of 6"
            assert page.text_content("#tokens").startswith(HOSTILE)
            changed = any(
                c.revealed and (c.token, True) != (c.unguided_token, c.unguided_revealed) for c in step.choices
            )
            counts = [page.locator(f"#tokens .{kind}").count() for kind in ("remasked", "mask", "changed")]
            assert counts == [len(step.remasked), 5 - i, changed]
            page.keyboard.press("ArrowRight") if i % 2 else page.click("#forward")
        colours = "id => new Set(new Uint32Array(document.getElementById(id).getContext('2d').getImageData(90, 14, 950, 430).data.buffer)).size"  # noqa: E501
        assert min(page.evaluate(colours, "heat"), page.evaluate(colours, "lines")) > 10
        page.select_option("#which", "1")
        assert page.inner_text("#model") == str(tiny_folder) and page.is_visible("#colour-bar span")
        assert page.text_content("#tokens").startswith("Café 北京 😀")
    status, _, errors = cli("generate", "Hi", "--trace", tmp_path / "missing/t.html", "--model", "./not-loaded")
    assert status == 2 and "cannot be written" in errors


def test_the_trace_page_shows_remasked_tokens_and_the_winning_fork(tiny, tmp_path, browser):
    a, b, c = tiny.tokenizer.encode("abc")

    def changes_its_mind(x):
        yield x.predict()
        x.write(x.answer[:2], a)
        loser, winner = x.fork(), x.fork()
        yield [loser.predict(), winner.predict(x.answer)]
        loser.write(loser.masks, c)
        winner.write(x.answer[:2], [x.mask_id, b])
        winner.insert(x.answer[2], 1)
        yield winner.predict()
        winner.write(winner.masks, c)
        return winner

    (result,) = acfg.generate(tiny, [[a]], sampler=changes_its_mind, length=3, trace=True)
    changes = [(step.fork, step.masked_again, step.replaced, step.inserted) for step in result.trace.steps]
    assert (result.text, changes) == ("cbcc", [(0, [], [], []), (2, [1], [2], [3]), (2, [], [], [])])
    result.trace.save(tmp_path / "t.html")
    with opened(browser, tmp_path / "t.html") as page:
        assert "changes_its_mind. Fork 2 became the answer" in page.inner_text("#about")
        assert page.locator("#tokens > span:visible").count() == 4
        page.click("#forward")
        assert page.locator("#tokens del").all_inner_texts() == ["a", "a"]
        assert page.locator("#tokens .inserted:visible").count() == 1
        page.click("#forward")
        assert page.text_content("#tokens") == "acbcc"


def test_the_trace_does_not_guess_the_positions_of_another_sampler(tiny, tmp_path, browser):
    (line_break,) = tiny.tokenizer.encode("\n")

    def takes_it_back(x):
        p = yield x.predict()
        x.write(p.positions[p.ranking[:1]], p.tokens[p.ranking[:1]])
        x.write(masks := x.masks[:1], line_break)
        x.write(masks, x.mask_id)
        p = yield x.predict()
        x.write(p.positions, p.tokens)

    (result,) = acfg.generate(tiny, "Hi", acfg.Static(2), sampler=takes_it_back, length=3, trace=True)
    assert {choice.unguided_revealed for step in result.trace.steps for choice in step.choices} == {None}
    result.trace.save(tmp_path / "t.html")
    with opened(browser, tmp_path / "t.html") as page:
        assert "changed at least" in page.inner_text("#about") and "unknown" in page.inner_text("#choices")
        assert page.text_content("#tokens del") == "\n"
        assert page.locator("#tokens del").evaluate("each => each.getClientRects()[0].width") > 4
