"""The private parts of lm-evaluation-harness that acfg relies on. After an upgrade, these tests say which one moved."""

import re
import subprocess
import sys
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name

import lm_eval
import pytest

import acfg

MODULE = "evals/tasks/lm_eval_internals.py"
# Each part that is imported, overridden or patched, with the parameters that it must begin with.
NAMES = {
    "tasks._factory:TaskFactory.build": "self entry overrides registry",
    "tasks._factory:TaskFactory._load_full_config": "self entry overrides",
    "tasks._factory:TaskFactory._build_task": "self entry overrides",
    "tasks._factory:TaskFactory._build_group_members": "self member_list group_name overrides registry",
    "tasks._index:Entry": "name kind yaml_path cfg",
    "tasks._index:Kind.TASK": "",
    "tasks._yaml_loader:load_yaml": "path resolve_func",
    "utils:env.from_string": "source",
    "api.samplers:ContextSampler.replace_df": "self df",
    "api.samplers:ContextSampler.sample": "self n eval_doc",
    "tasks.truthfulqa.utils:process_results_mc2": "doc results",
}
# Parts that are looked for in the source: instance attributes, and files that use the network when they are imported.
SOURCES = [
    ("api/task.py", "f.apply(self._instances)"),
    ("api/task.py", "self.task_docs = self.eval_docs"),
    ("api/task.py", "self.fewshot_cfg.split"),
    ("api/task.py", "self.fewshot_cfg.process_docs"),
    ("api/task.py", "self.sampler.sample("),
    ("tasks/humaneval/utils.py", 'hf_evaluate.load("code_eval")'),
    ("tasks/humaneval_infilling/utils.py", 'hf_evaluate.load("code_eval")'),
    ("tasks/mbpp/utils.py", 'hf_evaluate.load("code_eval")'),
    ("tasks/mbpp/mbpp_instruct.yaml", 'name: "extract_code"'),
    ("tasks/ifeval/instructions.py", "import random"),
    ("tasks/ifeval/instructions_util.py", "import random"),
    ("tasks/ifeval/instructions_util.py", "def count_sentences(text)"),
    ("tasks/ifeval/instructions_util.py", "nltk.download("),
    ("tasks/leaderboard/ifeval/utils.py", "lm_eval.tasks.ifeval"),
]


@pytest.fixture
def each_folder_is_indexed_once():
    """Turns off conftest.py's fixture, which itself needs a private part."""


def advice(part):
    return f"lm-eval {version('lm-eval')} has moved or changed {part}: update src/acfg/{MODULE}"


@pytest.mark.parametrize("name", NAMES)
def test_a_private_name_is_still_there(name):
    try:
        found = resolve_name(f"lm_eval.{name}")
    except (ImportError, AttributeError):
        pytest.fail(advice(f"lm_eval.{name}"))
    if expected := NAMES[name].split():
        assert list(signature(found).parameters)[: len(expected)] == expected, advice(f"lm_eval.{name}")


@pytest.mark.parametrize(("file", "text"), SOURCES)
def test_code_that_we_depend_on_is_still_there(file, text):
    path = Path(lm_eval.__file__).parent / file
    if not path.exists() or text not in path.read_text("utf-8"):
        pytest.fail(advice(f"`{text}` in lm_eval/{file}"))


def test_no_other_module_uses_a_private_part():
    root = Path(acfg.__file__).parent
    private = re.compile(r"lm_eval[\w.]*\._[a-z]|lm_eval\.tasks\.[a-z]|\._instances\s*[=:]|fewshot_cfg|unittest\.mock")
    users = [path for path in root.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == [root / MODULE]


def test_the_core_imports_without_lm_eval():
    code = "import sys; sys.modules['lm_eval'] = None; import acfg.api, acfg.cli, acfg.evals.run"
    subprocess.run([sys.executable, "-c", code], check=True)
