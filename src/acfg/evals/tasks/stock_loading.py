"""Loads lm-evaluation-harness's own tasks, with their data from the Hub or a folder."""

import random
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import lm_eval.utils
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from acfg.errors import GatedError
from acfg.evals.tasks import code, ifeval
from acfg.evals.tasks.presets import GPQA_ACCESS, STOCK, SUITES
from acfg.evals.tasks.splits import read_splits
from acfg.util.checks import check_choice

GPQA_COLUMNS = ["Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"]
SCIQ_COLUMNS = ["question", "distractor1", "distractor2", "distractor3", "correct_answer", "support"]
# A data set's path and name on the Hub (None for any name): its folder under --data-dir, and the columns it needs.
LOCAL: dict[tuple[str, str | None], tuple[str, list[str]]] = {
    ("allenai/ai2_arc", "ARC-Challenge"): ("arc_challenge", ["question", "choices", "answerKey"]),
    ("baber/piqa", None): ("piqa", ["goal", "sol1", "sol2", "label"]),
    ("Rowan/hellaswag", None): ("hellaswag", ["activity_label", "ctx_a", "ctx_b", "endings", "label"]),
    ("allenai/winogrande", "winogrande_xl"): ("winogrande", ["sentence", "option1", "option2", "answer"]),
    ("truthfulqa/truthful_qa", "multiple_choice"): ("truthfulqa", ["question"]),
    ("openai/gsm8k", "main"): ("gsm8k", ["question", "answer"]),
    ("cais/mmlu", None): ("mmlu", ["question", "subject", "choices", "answer"]),
    ("Idavidrein/gpqa", "gpqa_main"): ("gpqa", GPQA_COLUMNS),
    ("allenai/sciq", None): ("sciq", SCIQ_COLUMNS),
    ("EleutherAI/lambada_openai", "default"): ("lambada_openai", ["text"]),
    ("openai/openai_humaneval", None): ("humaneval", ["prompt", "test", "entry_point"]),
    ("evalplus/humanevalplus", None): ("humaneval_plus", ["prompt", "test", "entry_point"]),
    ("google-research-datasets/mbpp", "full"): ("mbpp", ["text", "test_list", "test_setup_code"]),
    ("evalplus/mbppplus", None): ("mbpp_plus", ["prompt", "test_list"]),
    ("google/IFEval", None): ("ifeval", ["key", "prompt", "instruction_id_list", "kwargs"]),
}
# The harness's folders whose code reaches for the network when it is imported, and what loads their tasks without it.
OFFLINE = dict.fromkeys(code.FOLDERS, code.code_config) | dict.fromkeys(ifeval.FOLDERS, ifeval.ifeval_config)
# The harness compiles a template anew for each row and shot, which would be most of the time that its prompts take.
lm_eval.utils.env.from_string = lru_cache(maxsize=1024)(lm_eval.utils.env.from_string)
HARNESS_SEED = 42  # the one that its GPQA task shuffles with


def load_stock(
    name: str, data_dir: str | Path | None, include_path: str | None = None
) -> tuple[dict[str, Any], Any, str]:
    """The tasks that `name` stands for, its group if it is one, and where their data came from."""
    manager = _manager_for(name, include_path)
    if name not in manager.task_index:
        check_choice(
            "task", name, [*SUITES, *SUITES["paper"], *manager.all_tasks], hint="`lm-eval ls tasks` lists the harness's"
        )
    source = _Source(name, data_dir)
    try:
        built = _Factory(source).build(manager.task_index[name], registry=manager.task_index)
        loaded = manager.load(built)
        for task in loaded["tasks"].values():
            _process_once(task)
    except ValueError:
        raise
    except Exception as error:  # from a task's own code, on data that it does not expect or a package that it lacks
        raise ValueError(f"task {name} could not be set up from {source.where}: {error!r:.300}") from error
    source.read.cache_clear()  # the tasks keep `source`, and have their own copies of its rows
    return loaded["tasks"], loaded["groups"].get(name), source.where


def _manager_for(name: str, include_path: str | None) -> Any:
    """Indexing one folder is much quicker than indexing all of the harness's tasks."""
    if include_path and name in (own := _manager(include_path, defaults=False)).task_index:
        if name in STOCK:
            raise ValueError(f"{include_path} holds a task named {name}, like one of the paper's: rename it")
        if name in own.all_subtasks:  # a group may also hold stock tasks
            return own
    root, stem = Path(lm_eval.tasks.__file__).parent, re.split(r"[\W_]", name)[0]
    if name in STOCK:
        return _manager(root / STOCK[name].harness_folder, defaults=False)
    # Most tasks lie in a folder that their name begins with, as lambada_openai does.
    folder = root / (STOCK[stem].harness_folder if stem in STOCK else stem)
    if stem and folder.is_dir() and name in (near := _manager(folder, defaults=False)).all_subtasks:
        return near
    return _manager(include_path, defaults=True)


@cache
def _manager(folder: str | Path | None, defaults: bool) -> Any:
    return lm_eval.tasks.TaskManager(include_defaults=defaults, include_path=folder)


class _Source:
    def __init__(self, task: str, data_dir: str | Path | None) -> None:
        self.task, self.data_dir, self.where = task, data_dir, "the Hub"
        self.first: tuple[str, str | None] | None = None  # the data set that the task's own folder stands for
        self.read = cache(_read_splits)  # MMLU's 57 tasks share their files

    def _own_folder(self, path: str, name: str | None) -> str:
        """The task's name, and below that the data set's where a group's members read different ones."""
        if not self.data_dir or not Path(self.data_dir, self.task).is_dir():
            return self.task
        if name and Path(self.data_dir, self.task, name).is_dir():
            return f"{self.task}/{name}"
        self.first = self.first or (path, name)
        if self.first != (path, name):
            raise ValueError(f"{self.task} reads several data sets: give each a folder, such as {self.task}/{name}/")
        return self.task

    def _has(self, folder: str) -> bool:
        return bool(self.data_dir) and Path(self.data_dir or "", folder).is_dir()

    def load(self, task: str, path: str, name: str | None, has_files: bool, download: Callable[[], Any]) -> Any:
        shared = LOCAL.get((path, name)) or LOCAL.get((path, None))
        if shared and task == self.task and self._has(task) and not self._has(shared[0]):
            shared = None  # a variant's rows may also lie under its own name
        folder, columns = shared or (self._own_folder(path, name), [])
        if self.data_dir and self._has(folder):
            self.where = str(Path(self.data_dir, folder))
            splits = self.read(Path(self.where), tuple(columns))
            if folder == "mmlu" and name != "all":
                splits = {split: [row for row in rows if row["subject"] == name] for split, rows in splits.items()}
            if missing := [split for split, rows in splits.items() if not rows]:
                raise ValueError(f"the {missing[0]} split in {self.where} has no rows of the subject {name}")
            return _Splits(self.where, {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
        if has_files:
            self.where = "the files that the task names"
        try:
            return download()
        except Exception as error:  # the library raises its own errors, the hub's and its HTTP client's
            is_gated = "gpqa" in str(path)
            advice = GPQA_ACCESS if is_gated else f"or put its splits in {folder}/ under --data-dir"
            raise (GatedError if is_gated else ValueError)(
                f"{path} could not be had from {self.where} ({' '.join(str(error).split()):.200}); {advice}"
            ) from None


class _Factory(TaskFactory):
    """A task reads its data while it is constructed, so each is given a class that asks `source` first."""

    def __init__(self, source: _Source) -> None:
        class Redirected(ConfigurableTask):
            no_shots: ValueError | None = None

            def __init__(self, *args: Any, config: Any = None, **options: Any) -> None:
                config = config and {key: value for key, value in config.items() if key != "class"}
                super().__init__(*args, config=config, **options)

            def download(self, dataset_kwargs: Any = None, **_: Any) -> None:
                def by_itself() -> Any:
                    ConfigurableTask.download(self, dataset_kwargs)
                    return self.dataset

                has_files = "data_files" in (dataset_kwargs or {})
                self.dataset: Any = source.load(
                    self.config.task, self.DATASET_PATH, self.DATASET_NAME, has_files, by_itself
                )

            def fewshot_docs(self) -> Any:
                """The harness reads the shots' split even for a task that takes none."""
                try:
                    return super().fewshot_docs()
                except _MissingSplit as error:
                    if self.config.num_fewshot:
                        raise
                    self.no_shots = error
                    return []

            def set_config(self, key: str, value: Any, update: bool = False) -> None:
                if key == "num_fewshot" and value and self.no_shots:
                    raise ValueError(f"{self.no_shots}, and {self.config.task} takes its shots from it")
                super().set_config(key, value, update)

        super().__init__()
        self.redirected = Redirected

    def _load_full_config(self, entry: Any, overrides: Any = None) -> Any:
        load = partial(super()._load_full_config, entry, overrides)
        # Unresolved, a `!function` is its path. So a user's task that includes one of the harness's is found too.
        named = str(load_yaml(entry.yaml_path, resolve_func=False)) if entry.yaml_path else ""
        root = Path(lm_eval.tasks.__file__).resolve().parent
        for folder, offline in OFFLINE.items():
            if repr(str(root / folder / "utils."))[1:-1] in named:
                return offline(load)
        return load()

    def _build_task(self, entry: Any, overrides: Any) -> Any:
        own = self._load_full_config(entry, overrides).get("class")
        kind = type(own.__name__, (own, self.redirected), {}) if own else self.redirected
        return super()._build_task(entry, (overrides or {}) | {"class": kind})

    def _build_group_members(self, members: list[Any], group: str, overrides: Any, registry: Any) -> Any:
        for i, member in enumerate(members):  # a task that is written inside its group would skip `_build_task`
            if isinstance(member, dict) and "group" not in member and member.get("task") not in registry:
                members[i] = member | {"task": (name := f"{group}::{member['task']}")}
                registry = registry | {name: Entry(name, Kind.TASK, None, cfg=members[i])}
        return super()._build_group_members(members, group, overrides, registry)


class _MissingSplit(ValueError):
    pass


class _Splits(dict[str, Any]):
    def __init__(self, folder: str, splits: dict[str, Any]) -> None:
        super().__init__(splits)
        self.folder = folder

    def __missing__(self, split: str) -> Any:
        raise _MissingSplit(f"{Path(self.folder, split)}.jsonl is missing")


def _read_splits(folder: Path, columns: tuple[str, ...]) -> dict[str, list[dict[str, Any]]]:
    return read_splits(folder, columns, lambda subject: f"mmlu_{subject}" in _manager_for("mmlu", None).task_index)


def _process_once(task: Any) -> None:
    """Make shots, prompts and grading share one processed copy of each split.

    The harness processes a split anew at each access, and GPQA's processing shuffles the choices.
    """
    configs: list[Any] = [
        c for c in (task.config, getattr(task, "fewshot_cfg", None)) if getattr(c, "process_docs", None)
    ]
    processed: dict[tuple[int, int], Any] = {}

    def once(process: Callable[[Any], Any], split: Any) -> Any:
        if (key := (id(process), id(split))) not in processed:
            # From a known state, so that a resumed run sees the same choices. The caller's own is put back.
            state = random.getstate()
            for rng in (random, *getattr(process, "__globals__", {}).values()):
                if rng is random or isinstance(rng, random.Random):
                    rng.seed(HARNESS_SEED)
            processed[key] = process(split), split  # holding the split keeps its id its own
            random.setstate(state)
        return processed[key][0]

    for config in configs:
        config.process_docs = partial(once, config.process_docs)
    if configs:
        task.task_docs = task.eval_docs
        if hasattr(task, "sampler"):
            task.sampler.replace_df(list(task.fewshot_docs()))
