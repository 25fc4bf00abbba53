"""The manual's examples run, and print what the manual shows in the `text` block after them.

An example with no such block names a model or task that is too large for a test, so a tiny one takes its place.
"""

import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
import yaml
from lm_eval.tasks import TaskManager

import acfg
from acfg.cli import app
from acfg.settings import SAMPLER_KEYS
from tests.server.test_server import KEY, serving
from tests.support import results_of, write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK_MODEL = re.compile("SDAR|LLaDA2")
DECIMAL = re.compile(r"[-+]?\d+\.(\d+)")
RESULTS = {}  # by command, since two pages show the same slow one
SMALL = {
    "generate": ["--length", 4],
    "speed": ["--length", 4, "--rounds", 1],
    "eval": ["--tasks", "sudoku_generated:12", "--data-dir", "data", "--limit", 2, "--shots", 0, "--length", 2],
}


def examples(page, language):
    """Each block of that language, with the output that the page shows for it, or None."""
    blocks = [*re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.S), ("", "")]
    return [
        (code, blocks[i + 1][1] if blocks[i + 1][0] == "text" else None)
        for i, (kind, code) in enumerate(blocks)
        if kind == language
    ]


def with_examples(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page, language)], ids=lambda p: p.name)


def assert_prints(printed, shown, whole=True):
    """Line breaks may differ, and so may a decimal's last digit, since another processor rounds differently."""
    printed, shown = " ".join(printed.split()), " ".join(shown.split())
    pattern = r"([-+]?\d+\.\d+)".join(map(re.escape, DECIMAL.split(shown)[::2]))
    match = re.fullmatch(pattern, printed) if whole else re.search(pattern, printed)
    assert match, f"the manual shows {shown!r}, and the example prints {printed!r}"
    for number, expected in zip(match.groups(), DECIMAL.finditer(shown), strict=True):
        assert float(number) == pytest.approx(float(expected[0]), abs=6 / 10 ** len(expected[1])), printed


@pytest.mark.parametrize("printed", ["gain +9.0 points", "loss +8.0 points", "gain +8.0 points, and more", ""])
def test_other_output_is_noticed(printed):
    assert_prints("gain +8.1\npoints", "gain +8.0 points")
    with pytest.raises(AssertionError):
        assert_prints(printed, "gain +8.0 points")


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    sys.modules.pop("mine", None)  # other tests have a module of that name
    for split in ("train", "validation"):
        write_rows(tmp_path / f"data/piqa/{split}.jsonl", [{"goal": "Sit", "sol1": "a", "sol2": "b", "label": 0}])
    (tmp_path / "prompts.csv").write_text("prompt\nHello\n")
    (tmp_path / "study.yaml").write_text(examples(ROOT / "docs/configs.md", "yaml")[0][0])
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    for name, text in re.findall(r"cat > (\S+) <<'EOF'\n(.*?)^EOF", manual, re.S | re.M):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("mine", None)


@with_examples("python")
def test_python_examples_print_what_the_manual_shows(page, modernbert, capsys, monkeypatch):
    # The examples bring their tasks, so the harness need not index its thousands.
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", partial(TaskManager, include_defaults=False))
    load, namespace = acfg.load, {}
    monkeypatch.setattr("acfg.load", lambda name, **more: modernbert if name == modernbert.name else load(name, **more))
    for code, shown in examples(page, "python"):
        served = load("builtin:puzzles") if page.name == "serving.md" else modernbert
        with serving(served, "--length", 20) if "openai" in code else nullcontext() as server:
            exec(code.replace(":8000", f":{server.port}").replace("unused", KEY) if server else code, namespace)
        assert_prints(capsys.readouterr().out, shown or "")


@with_examples("sh")
def test_commands_print_what_the_manual_shows(page, cli, tiny_chat, small, monkeypatch):
    block_model = small("sdar").model  # before `load` is replaced: other tests share this model

    def stand_in(name="", *_, **__):
        return block_model if BLOCK_MODEL.search(str(name)) else tiny_chat

    def checkpoint(name, *_, **__):
        return SimpleNamespace(without_weights=lambda: stand_in(name))

    for script, shown in examples(page, "sh"):
        printed = ""
        for line in re.findall(r"(?:^|-m )acfg ([^>\n]*)", script.replace("\\\n", " "), re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            if shown:
                if line not in RESULTS:
                    RESULTS[line] = cli(name, *arguments)
                status, printed, errors = RESULTS[line]
                assert status == 0, (line, errors)
            elif name in ("serve", "chat", "check"):  # these wait for a user or need trained weights
                typer.main.get_command(app).commands[name].make_context(name, arguments)
            elif not any(each.startswith(("study/", "runs/")) for each in arguments):  # test_study.py runs those
                with monkeypatch.context() as patch:
                    patch.setattr("acfg.load", stand_in)
                    patch.setattr("acfg.models.loading.Checkpoint", checkpoint)
                    run_on_a_stand_in(cli, name, arguments)
        if shown:
            assert_prints(printed, shown, whole=False)
    for module in re.findall(r"-m (benchmarks\.\w+)", page.read_text("utf-8")):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()


def run_on_a_stand_in(cli, name, arguments):
    """A random model's text and scores mean nothing, but the output must hold what the command asked for."""
    for flag in ("--tasks", "--metric", "--judge"):
        if flag in arguments:
            del arguments[arguments.index(flag) : arguments.index(flag) + 2]
    for flag in ("--scale", "--rho", "--steps"):  # two values make a grid too, and take less time
        if flag in arguments:
            place = arguments.index(flag) + 1
            arguments[place] = ",".join(arguments[place].split(",")[:2])
    flags = dict(pairwise(arguments))
    status, printed, errors = cli(name, *arguments, *SMALL.get(name, [])[2 if "--config" in flags else 0 :])
    assert status == 0, (name, arguments, errors)

    if name == "generate" and "--out" in flags:
        assert json.loads(Path(flags["--out"]).read_text("utf-8"))["prompt"] == "Hello"
    elif name == "generate":
        text = json.loads(cli(name, *arguments, *SMALL[name], "--json")[1])["text"]
        assert printed.strip() and all(part in printed for part in re.findall(r"\w+", text))
    elif name == "eval":
        guidances = [each.rpartition(":")[2] for each in flags.get("--guidance", "adaptive").split(",")]
        if "--dry-run" in arguments:
            assert f"cost of {len(guidances)} guidance settings" in printed
        else:
            assert all(guidance in printed for guidance in guidances), printed
            assert set(guidances) <= {row["guidance"] for row in results_of(Path(flags.get("--out", "run")))["rows"]}
    elif name == "config":
        assert "piqa" in yaml.safe_load(printed)["tasks"][0]
    else:
        assert {"speed": "careful", "report": "cannot tell", "grade": "sudoku_generated"}[name] in printed


def test_the_python_reference_is_what_the_docstrings_give():
    import acfg.harness

    builder = runpy.run_path(ROOT / "docs/build_reference.py")
    public = [*acfg.__all__, *(f"harness.{name}" for name in acfg.harness.__all__)]
    public += [f"samplers.{name}" for name in acfg.samplers.__all__]
    assert sorted(" ".join(builder["SECTIONS"].values()).split()) == sorted(public)
    assert builder["page"]() == builder["PAGE"].read_text("utf-8"), "run python docs/build_reference.py"


def test_the_manual_names_every_setting_and_the_citation_the_version():
    manual = "".join(page.read_text() for page in PAGES if page.name != "python.md")
    assert [name for name in SAMPLER_KEYS if f"`{name}" not in manual] == []
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == acfg.__version__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall("(?m)^#+ (.*)", linked.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], heading


def test_the_manuals_methods_run(cli):
    Path("methods.yaml").write_text(examples(ROOT / "docs/does-it-help.md", "yaml")[0][0])
    status, printed, errors = cli("eval", "--config", "methods.yaml", "--limit", 4)
    assert status == 0 and "best of 2" in printed, errors
