"""The manual's examples run, on a tiny model in place of the one that they name."""

import re
import runpy
import shlex
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml
from lm_eval.tasks import TaskManager

import acfg
from acfg.cli import app
from acfg.settings import SamplerKeywords
from tests.server.test_server import KEY, serving
from tests.support import write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK_MODEL = re.compile("SDAR|LLaDA2")
SMALL = {
    "generate": ["--length", 4],
    "speed": ["--length", 4, "--rounds", 1],
    "eval": ["--tasks", "sudoku_generated:12", "--data-dir", "data", "--limit", 2, "--shots", 0, "--length", 2],
}


def examples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


def with_examples(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page, language)], ids=lambda p: p.name)


@pytest.fixture(autouse=True)
def workplace(tiny_chat, small, monkeypatch, tmp_path):
    sys.modules.pop("mine", None)  # other tests have a module of that name
    block_model = small("sdar").model
    for split in ("train", "validation"):
        write_rows(tmp_path / f"data/piqa/{split}.jsonl", [{"goal": "Sit", "sol1": "a", "sol2": "b", "label": 0}])
    (tmp_path / "prompts.csv").write_text("prompt\nHello\n")
    (tmp_path / "my-tasks").mkdir()
    (tmp_path / "study.yaml").write_text(examples(ROOT / "docs/configs.md", "yaml"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, text in re.findall(r"cat > (\S+) <<'EOF'\n(.*?)^EOF", "".join(map(Path.read_text, PAGES)), re.S | re.M):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    monkeypatch.chdir(tmp_path)
    for name in ("acfg.load", "acfg.models.loading.load_outline"):
        monkeypatch.setattr(name, lambda named="", *_, **__: block_model if BLOCK_MODEL.search(named) else tiny_chat)
    yield
    sys.modules.pop("mine", None)


@with_examples("python")
def test_python_examples_run(page, capsys, monkeypatch):
    # The examples bring their tasks, so the harness need not index its thousands.
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", partial(TaskManager, include_defaults=False))
    code = examples(page, "python")
    with serving(acfg.load()) if "openai" in code else nullcontext() as server:
        exec(code.replace(":8000", f":{server.port}").replace("unused", KEY) if server else code, {})
    assert capsys.readouterr().out


@with_examples("sh")
def test_commands_run(page, cli):
    script = examples(page, "sh").replace("\\\n", " ")
    for line in re.findall(r"(?:^|-m )acfg ([^>\n]*)", script, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        if name in ("serve", "chat", "check"):  # these wait for a user or need trained weights: only flags are checked
            typer.main.get_command(app).commands[name].make_context(name, arguments)
        else:
            for flag in ("--tasks", "--metric", "--judge"):  # a small task takes their place
                if flag in arguments:
                    del arguments[arguments.index(flag) : arguments.index(flag) + 2]
            small = SMALL.get(name, [])
            small = ["--steps", 2] if "--infill" in arguments else small
            if any(argument.startswith(("study/", "runs/paper")) for argument in arguments):
                continue  # tests/test_study.py runs these
            status, _, errors = cli(name, *arguments, *(small[2:] if "--config" in arguments else small))
            assert status == 0, (line, errors)
    for module in re.findall(r"-m (benchmarks\.\w+)", script):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()


def test_the_python_reference_is_what_the_docstrings_give(monkeypatch):
    import acfg.harness

    monkeypatch.undo()  # the real `load`
    builder = runpy.run_path(ROOT / "docs/build_reference.py")
    public = [*acfg.__all__, *(f"harness.{name}" for name in acfg.harness.__all__)]
    assert sorted(" ".join(builder["SECTIONS"].values()).split()) == sorted(public)
    assert builder["page"]() == builder["PAGE"].read_text("utf-8"), "run python docs/build_reference.py"


def test_the_manual_names_every_setting_and_the_citation_the_version():
    manual = "".join(page.read_text() for page in PAGES if page.name != "python.md")
    assert [name for name in SamplerKeywords.__annotations__ if f"`{name}" not in manual] == []
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == acfg.__version__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall("(?m)^#+ (.*)", linked.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], heading
