"""Every patch of lm-evaluation-harness, and every use of its private parts.

A new version may move any of them: tests/evals/test_lm_eval_internals.py then says which.
This module needs lm-eval, so the core must not import it until a harness task is asked for.
"""

import io
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import lm_eval.tasks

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
LoadConfig = Callable[[], dict[str, Any]]

# The harness compiles a template again for each row and few-shot example, which takes most of the time of a prompt.
templates.from_string = lru_cache(maxsize=1024)(templates.from_string)


class Factory(TaskFactory):
    """Builds the harness's tasks as subclasses of `base`.

    `loaders` maps a folder of the harness's tasks to a function that wraps the loading of their configs.
    """

    def __init__(self, base: type, loaders: Mapping[str, Callable[[LoadConfig], dict[str, Any]]]) -> None:
        super().__init__()
        self.base, self.loaders = base, loaders

    def _load_full_config(self, entry: Any, overrides: Any = None) -> Any:
        load = partial(super()._load_full_config, entry, overrides)
        # An unresolved `!function` is a path, so this also finds a user's task that includes one of the harness's.
        config_text = str(load_yaml(entry.yaml_path, resolve_func=False)) if entry.yaml_path else ""
        for folder, loader in self.loaders.items():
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
    configs: list[Any] = [
        c for c in (task.config, getattr(task, "fewshot_cfg", None)) if getattr(c, "process_docs", None)
    ]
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


def load_with_code_metric(load: LoadConfig, compute: Callable[..., Any]) -> dict[str, Any]:
    """Load the config of a code task, with `compute` in place of the Hub's `code_eval` metric.

    `load` imports the task's utils.py, which downloads that metric through `evaluate` and runs it once as a test.
    """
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
    metric.compute = compute
    return config


def add_first_word_filter(config: dict[str, Any]) -> None:
    """Add a corrected copy of mbpp_instruct's filter, if the config has that filter.

    The original puts a code fence right before the answer, and then drops `def` as if it named the fence's language.
    """
    for each in list(config.get("filter_list") or ()):
        if each["name"] == "extract_code" and (extract := each["filter"][0].get("filter_fn")):
            step = {"function": "custom", "filter_fn": partial(_extract_after_newline, extract)}
            # It goes first, because averages over tasks use each task's first filter.
            config["filter_list"].insert(0, {"name": "keep_first_word", "filter": [step]})


def _extract_after_newline(extract: Callable[..., Any], responses: list[list[str]], docs: list[Any]) -> Any:
    return extract([[f"\n{text}" for text in texts] for texts in responses], docs)


def load_without_nltk_download(load: LoadConfig) -> dict[str, Any]:
    """Load IFEval's config. That imports its checks, which would download NLTK's data and print a message."""
    with patch("nltk.download"), redirect_stdout(io.StringIO()):
        return load()


@contextmanager
def deterministic_ifeval(prompt: str) -> Iterator[None]:
    checks = "lm_eval.tasks.ifeval.instructions"
    rng = random.Random(prompt)  # a check picks a random value for an argument that is missing or invalid
    patches: dict[str, Any] = {f"{checks}.random": rng, f"{checks}_util.random": rng}
    patches["langdetect.DetectorFactory.seed"] = 0
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        yield
