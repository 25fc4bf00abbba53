"""Every patch of lm-evaluation-harness, and every use of its private parts.

A new version may move any of them: tests/evals/test_lm_eval_internals.py then says which.
This module needs lm-eval, so the core must not import it until a harness task is asked for.
"""

import io
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask

from acfg.errors import missing_extra
from acfg.evals.tasks.task import pass_at
from acfg.util.programs import run_programs

try:
    from lm_eval.tasks._factory import TaskFactory
    from lm_eval.tasks._index import Entry, Kind
    from lm_eval.tasks._yaml_loader import load_yaml
    from lm_eval.utils import env as templates
except ImportError as error:
    raise ImportError(
        f"this version of lm-eval has moved a part that acfg uses ({error}): install lm-eval 0.4.13, "
        f"or update {__name__}"
    ) from error

TASKS_FOLDER = Path(lm_eval.tasks.__file__).parent
CODE_FOLDERS = ("humaneval", "humaneval_infilling", "mbpp")
IFEVAL_FOLDERS = ("ifeval", "leaderboard/ifeval")  # leaderboard/ifeval imports ifeval's checks
SHUFFLE_SEED = 42  # the seed with which the harness shuffles GPQA's choices
NO_PUNKT = "IFEval splits sentences with NLTK's data, which is missing: run `python -m nltk.downloader punkt_tab`"
LoadConfig = Callable[[], dict[str, Any]]

# The harness compiles a template again for each row and few-shot example, which takes most of the time of a prompt.
templates.from_string = lru_cache(maxsize=1024)(templates.from_string)


class Factory(TaskFactory):
    """Builds the harness's tasks as subclasses of `base`."""

    def __init__(self, base: type) -> None:
        super().__init__()
        self.base = base

    def _load_full_config(self, entry: Any, overrides: Any = None) -> Any:
        load = partial(super()._load_full_config, entry, overrides)
        # An unresolved `!function` is a path, so this also finds a user's task that includes one of the harness's.
        config_text = str(load_yaml(entry.yaml_path, resolve_func=False)) if entry.yaml_path else ""
        # Tasks in these folders use the network when their code is imported. Each loader avoids that.
        loaders = dict.fromkeys(CODE_FOLDERS, _code_config) | dict.fromkeys(IFEVAL_FOLDERS, _ifeval_config)
        for folder, loader in loaders.items():
            if repr(str(TASKS_FOLDER.resolve() / folder / "utils."))[1:-1] in config_text:
                return loader(load)
        return load()

    def _build_task(self, entry: Any, overrides: Any) -> Any:
        custom = self._load_full_config(entry, overrides).get("class")
        task_class = type(custom.__name__, (custom, self.base), {}) if custom else self.base
        return super()._build_task(entry, (overrides or {}) | {"class": task_class})

    def _build_group_members(self, members: list[Any], group: str, overrides: Any, registry: Any) -> Any:
        # A task that is defined inside its group would skip `_build_task`, unless it is registered.
        for i, member in enumerate(members):
            if isinstance(member, dict) and "group" not in member and member.get("task") not in registry:
                name = f"{group}::{member['task']}"
                members[i] = member | {"task": name}
                registry = registry | {name: Entry(name, Kind.TASK, None, cfg=members[i])}
        return super()._build_group_members(members, group, overrides, registry)


def process_splits_once(task: Any) -> None:
    """Make few-shot examples, prompts and grading share one processed copy of each split.

    The harness processes a split again at each access, and GPQA's processing shuffles the choices.
    """
    configs: list[Any] = [task.config, getattr(task, "fewshot_cfg", None)]
    configs = [config for config in configs if getattr(config, "process_docs", None)]
    processed: dict[tuple[int, int], Any] = {}

    def once(process: Callable[[Any], Any], split: Any) -> Any:
        key = id(process), id(split)
        if key not in processed:
            # With a fixed seed, a resumed run sees the same order of choices. The caller's random state is restored.
            state = random.getstate()
            for rng in (random, *getattr(process, "__globals__", {}).values()):
                if rng is random or isinstance(rng, random.Random):
                    rng.seed(SHUFFLE_SEED)
            processed[key] = process(split), split  # keeping the split stops Python from reusing its id
            random.setstate(state)
        return processed[key][0]

    for config in configs:
        config.process_docs = partial(once, config.process_docs)
    if configs:
        task.task_docs = task.eval_docs
        if hasattr(task, "sampler"):
            task.sampler.replace_df(list(task.fewshot_docs()))


def skip_fewshot_examples(task: Any, doc: Any, shots: int) -> None:
    """Advance the task's few-shot sampler, as building the prompt of `doc` would."""
    is_same_split = task.fewshot_cfg.split == task.config.test_split
    task.sampler.sample(n=shots, eval_doc=doc if is_same_split else None)


@contextmanager
def examples_other_than(task: Any, doc: Any) -> Iterator[None]:
    """Keep `doc` and its repeats out of the few-shot examples that the task draws.

    The harness does so only if the task names its test split as its few-shot split. Other prompts stay as they are.
    """
    if not hasattr(task, "sampler"):
        yield
        return
    draw, known = task.sampler.sample, vars(task).setdefault("questions_by_id", {})

    def question(row: Any) -> str:
        choices = task.doc_to_choice(row) if task.config.doc_to_choice else ()
        return repr([task.doc_to_text(row), sorted(map(str, choices)), None if choices else task.doc_to_target(row)])

    def example_question(row: Any) -> str | None:
        if id(row) not in known:
            known[id(row)] = None, row  # keeping the row stops Python from reusing its id
            with suppress(Exception):  # examples that the task's file lists may have other fields than its items
                known[id(row)] = question(row), row
        return known[id(row)][0]

    def sample(n: int, **options: Any) -> list[Any]:
        drawn, own = draw(n=n, **options), question(doc)
        kept = [row for row in drawn if example_question(row) != own]
        if len(kept) < n:
            others = [row for row in task.sampler.df if example_question(row) != own and row not in kept]
            if len(others) < n - len(kept):
                raise ValueError(f"it has only {len(kept) + len(others)} rows besides the item itself")
            kept += random.Random(own).sample(others, n - len(kept))
        return kept

    task.sampler.sample = sample
    try:
        yield
    finally:
        del task.sampler.sample


def apply_filters(task: Any, instances: list[Any]) -> None:
    """Run the task's filters on these instances, in place of those that the harness would build."""
    task._instances = instances
    task.apply_filters()


def is_truthfulqa_mc2(task: Any) -> bool:
    return getattr(task.config.process_results, "__name__", None) == "process_results_mc2"


def _code_config(load: LoadConfig) -> dict[str, Any]:
    """Load the config of HumanEval or MBPP, with our own runner in place of the Hub's `code_eval` metric.

    `load` imports the task's utils.py, which downloads that metric through `evaluate` and runs it once as a test.
    """
    if os.name != "posix":
        raise ValueError("running the code that a model writes needs Linux or macOS: on Windows, use WSL")
    metric = SimpleNamespace(compute=lambda **_: None)  # the test runs nothing
    # The patched modules are kept out of `sys.modules`, so that the harness keeps its metric when it is used alone.
    names = ["evaluate", *(f"lm_eval.tasks.{folder}.utils" for folder in CODE_FOLDERS)]
    originals = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules["evaluate"] = SimpleNamespace(load=lambda _: metric)  # type: ignore[assignment]
    try:
        config = load()
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(originals)
    metric.compute = _code_eval
    # mbpp_instruct's filter puts a code fence right before the answer, and then drops `def` as if it named the fence's
    # language. A corrected copy goes first, because averages over tasks use each task's first filter.
    for each in list(config.get("filter_list") or ()):
        if each["name"] == "extract_code" and (extract := each["filter"][0].get("filter_fn")):
            step = {"function": "custom", "filter_fn": partial(_extract_after_newline, extract)}
            config["filter_list"].insert(0, {"name": "keep_first_word", "filter": [step]})
    return {"class": CodeTask} | config | {"unsafe_code": True}


def _extract_after_newline(extract: Callable[..., Any], responses: list[list[str]], docs: list[Any]) -> Any:
    return extract([[f"\n{text}" for text in texts] for texts in responses], docs)


class CodeTask(ConfigurableTask):
    def doc_to_target(self, doc: Any, *args: Any, **options: Any) -> Any:
        """The tests, after MBPP's set-up code. The harness leaves that code out, and then every answer fails."""
        target = super().doc_to_target(doc, *args, **options)
        setup = None if "is_fewshot" in doc else doc.get("test_setup_code")
        return f"{setup}\n{target}" if setup else target

    def apply_filters(self) -> None:
        """Also run all programs now, in parallel. The metric runs one item at a time, and gets the cached results."""
        super().apply_filters()
        programs = []
        for instance in self.instances:
            for kept in instance.filtered_resps.values():
                programs += _programs([kept] if isinstance(kept, str) else kept, self.doc_to_target(instance.doc))
        run_programs(programs)


def _programs(candidates: list[str], tests: str) -> list[str]:
    return [f"{candidate}\n{tests}" for candidate in candidates]


def _code_eval(references: list[str], predictions: list[list[str]], k: list[int]) -> tuple[dict[str, float], None]:
    verdicts = [run_programs(_programs(*item)) for item in zip(predictions, references, strict=True)]
    fewest = min(map(len, verdicts))
    return {f"pass@{size}": fmean(pass_at(size, each) for each in verdicts) for size in k if size <= fewest}, None


def _ifeval_config(load: LoadConfig) -> dict[str, Any]:
    """Load IFEval's config. That imports its checks, which would download NLTK's data and print a message."""
    if missing := [name for name in ("langdetect", "immutabledict", "nltk") if find_spec(name) is None]:
        raise missing_extra("IFEval", " and ".join(missing), "eval")
    with patch("nltk.download"), redirect_stdout(io.StringIO()):
        # The harness's target is the placeholder 0, and we would search the answers for it. So it is replaced.
        return {"class": IFEvalTask} | load() | {"doc_to_target": "instruction_id_list"}


class IFEvalTask(ConfigurableTask):
    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        for index, doc in enumerate(self.eval_docs):
            try:
                self.process_results(doc, ["A."])  # so that a bad row is found before the model has answered
            except (LookupError, TypeError, ValueError) as error:
                if "punkt" in str(error):
                    raise ValueError(NO_PUNKT) from None
                raise ValueError(
                    f"task {self.config.task}, row {index + 1} (key {doc.get('key')}): its instruction_id_list and "
                    f"kwargs are not valid IFEval instructions ({error!r:.200})"
                ) from error

    def process_results(self, doc: Any, results: list[str]) -> Any:
        """Give the same verdicts every time. A check picks a random value for an argument that it cannot use."""
        checks, rng = "lm_eval.tasks.ifeval.instructions", random.Random(doc["prompt"])
        seeded = patch("langdetect.DetectorFactory.seed", 0)
        with patch(f"{checks}.random", rng), patch(f"{checks}_util.random", rng), seeded:
            return super().process_results(doc, results)
