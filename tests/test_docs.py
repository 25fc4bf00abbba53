"""The manual's examples run, on a tiny model in place of the one that they name."""

import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import typer
from lm_eval.tasks import TaskManager

import acfg
from acfg.cli import app
from tests.server.test_server import KEY, serving
from tests.support import write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = {
    "generate": ["--steps", 2],
    "eval": ["--tasks", "sudoku_generated:12", "--data-dir", "data", "--limit", 2, "--shots", 0, "--length", 2],
}


def examples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


def with_examples(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page, language)], ids=lambda p: p.name)


@pytest.fixture(autouse=True)
def workplace(tiny_chat, monkeypatch, tmp_path):
    for split in ("train", "validation"):
        write_rows(tmp_path / f"data/piqa/{split}.jsonl", [{"goal": "Sit", "sol1": "a", "sol2": "b", "label": 0}])
    (tmp_path / "prompts.csv").write_text("prompt\nHello\n")
    (tmp_path / "my-tasks").mkdir()
    (tmp_path / "study.yaml").write_text(examples(ROOT / "docs/configs.md", "yaml"))
    boxes = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "boxes.csv"
    boxes.write_text("".join(boxes.read_text().splitlines(keepends=True)[:3]))  # one item to tune on, one to score
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    for name in ("acfg.load", "acfg.models.loading.load_outline"):
        monkeypatch.setattr(name, lambda *args, **options: tiny_chat)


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
        if name in ("serve", "chat"):  # these wait for a user, so only their flags are checked
            typer.main.get_command(app).commands[name].make_context(name, arguments)
        else:
            is_self_contained = "examples/boxes.csv" in arguments
            for flag in ("--tasks", "--metric"):  # a small task takes their place
                if flag in arguments and not is_self_contained:
                    del arguments[arguments.index(flag) : arguments.index(flag) + 2]
            small = [] if is_self_contained else SMALL.get(name, [])
            if any(argument.startswith("study/") for argument in arguments):
                continue  # tests/test_study.py runs these
            status, _, errors = cli(name, *arguments, *(small[2:] if "--config" in arguments else small))
            assert status == 0, (line, errors)
    for module in re.findall(r"-m (benchmarks\.\w+)", script):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall("(?m)^#+ (.*)", linked.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], heading
