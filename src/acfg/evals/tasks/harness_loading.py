"""Loads lm-evaluation-harness's own tasks, with their data from the Hub or a folder."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from acfg.errors import GatedError, check_choice, log
from acfg.evals.spec import BENCHMARKS, GPQA_ACCESS, PAPER_BENCHMARKS, SUITES
from acfg.evals.tasks.lm_eval_internals import TASKS_FOLDER, Factory, examples_other_than, process_splits_once
from acfg.util import group_by
from acfg.util.reading import SHEET_ENDINGS, read_rows, tables_in
from acfg.util.rows import Row, is_blank, parse_cell, parse_list_or_object, without_point_zero

DATA_SETS = BENCHMARKS["data_sets"]
LOCAL = {(each["path"], each.get("name")): (folder, each["columns"]) for folder, each in DATA_SETS.items()}
CHOICES = ("choices", "endings", "mc1_targets", "mc2_targets")
LIST_ITEM_TYPES = {"test_list": str, "instruction_id_list": str, "kwargs": dict}
STRUCTURED = (*CHOICES, *LIST_ITEM_TYPES)
MAY_BE_EMPTY = ("ctx_b", "support", "test_setup_code")
SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(-\w+)?")  # as the Hub names its files


def load_harness_tasks(
    name: str, data_dir: str | Path | None, include_path: str | None = None
) -> tuple[dict[str, Any], Any, str]:
    """Load the harness tasks for `name`. Also returns its group, if it is one, and where the data came from."""
    manager = _manager_for(name, include_path)
    if name not in manager.task_index:
        names = [*SUITES, *SUITES["paper"], *manager.all_tasks]
        check_choice("task", name, names, hint="`lm-eval ls tasks` lists the harness's tasks")
    source = _Source(name, data_dir)
    try:
        built = Factory(_task_class(source)).build(manager.task_index[name], registry=manager.task_index)
        loaded = manager.load(built)
        for task in loaded["tasks"].values():
            process_splits_once(task)
    except ValueError:
        raise
    except Exception as error:  # a task's own code can fail on unexpected data or a missing package
        raise ValueError(f"task {name} could not be set up from {source.where}: {error!r:.300}") from error
    source.read.cache_clear()  # the tasks keep `source`, and have their own copies of its rows
    return loaded["tasks"], loaded["groups"].get(name), source.where


def _manager_for(name: str, include_path: str | None) -> Any:
    """A task manager that knows `name`. It indexes one folder if it can, which is much quicker than all of them."""
    if include_path and name in (user_manager := _manager(include_path, defaults=False)).task_index:
        if name in PAPER_BENCHMARKS:
            raise ValueError(f"{include_path} holds a task named {name}, like one of the paper's: rename it")
        if name in user_manager.all_subtasks:  # a group is not enough, since it may hold the harness's built-in tasks
            return user_manager
    if name in PAPER_BENCHMARKS:
        return _manager(TASKS_FOLDER / PAPER_BENCHMARKS[name]["harness_folder"], defaults=False)
    # Most tasks are in a folder named like the first word of their name, as lambada_openai is.
    stem = re.split(r"[\W_]", name)[0]
    folder = TASKS_FOLDER / (PAPER_BENCHMARKS[stem]["harness_folder"] if stem in PAPER_BENCHMARKS else stem)
    if stem and folder.is_dir() and name in (manager := _manager(folder, defaults=False)).all_subtasks:
        return manager
    return _manager(include_path, defaults=True)


def _manager(folder: str | Path | None, defaults: bool) -> Any:
    # A user's folder is named by a string. Its files may be added to or edited at any time.
    files = sorted(Path(folder).rglob("*.yaml")) if isinstance(folder, str) else []
    return _index(folder, defaults, tuple((path, path.read_bytes()) for path in files))


@cache
def _index(folder: str | Path | None, defaults: bool, contents: object) -> Any:
    return TaskManager(include_defaults=defaults, include_path=folder)


class _Source:
    """Gives a task its data: from --data-dir if it is there, and otherwise by a download."""

    def __init__(self, task: str, data_dir: str | Path | None) -> None:
        self.task, self.data_dir, self.where = task, data_dir, "the Hub"
        self.first_dataset: tuple[str, str | None] | None = None  # the data set that the task's folder is used for
        self.read = cache(read_splits)  # MMLU's 57 tasks share their files

    def _task_folder(self, path: str, name: str | None) -> str:
        """The folder for a data set: the task's name, with a subfolder if a group reads several data sets."""
        if not self._has_folder(self.task):
            return self.task
        if name and self._has_folder(f"{self.task}/{name}"):
            return f"{self.task}/{name}"
        self.first_dataset = self.first_dataset or (path, name)
        if self.first_dataset != (path, name):
            raise ValueError(f"{self.task} reads several data sets: give each a folder, such as {self.task}/{name}/")
        return self.task

    def _has_folder(self, folder: str) -> bool:
        return bool(self.data_dir) and Path(self.data_dir or "", folder).is_dir()

    def load(self, task: str, path: str, name: str | None, has_files: bool, download: Callable[[], Any]) -> Any:
        known = LOCAL.get((path, name)) or LOCAL.get((path, None))
        if known and task == self.task and self._has_folder(task) and not self._has_folder(known[0]):
            known = None  # a variant's rows may also be in a folder with the variant's name
        folder, columns = known or (self._task_folder(path, name), [])
        if self.data_dir and self._has_folder(folder):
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
        except Exception as error:  # the error may come from `datasets`, the Hub or the HTTP client
            is_gated = "gpqa" in str(path)
            advice = GPQA_ACCESS if is_gated else f"or put its splits in {folder}/ under --data-dir"
            raise (GatedError if is_gated else ValueError)(
                f"{path} could not be loaded from {self.where} ({' '.join(str(error).split()):.200}); {advice}"
            ) from None


def _task_class(source: _Source) -> type:
    """A base class for tasks that get their data from `source`. A task reads its data while it is constructed."""

    class Redirected(ConfigurableTask):
        missing_fewshot_split: ValueError | None = None

        def __init__(self, *args: Any, config: Any = None, **options: Any) -> None:
            config = config and {key: value for key, value in config.items() if key != "class"}
            super().__init__(*args, config=config, **options)

        def download(self, dataset_kwargs: Any = None, **_: Any) -> None:
            def download() -> Any:
                ConfigurableTask.download(self, dataset_kwargs)
                return self.dataset

            has_files = "data_files" in (dataset_kwargs or {})
            self.dataset: Any = source.load(self.config.task, self.DATASET_PATH, self.DATASET_NAME, has_files, download)

        def fewshot_docs(self) -> Any:
            """Allow a zero-shot task to lack its few-shot split, which the harness always reads."""
            try:
                return super().fewshot_docs()
            except _MissingSplit as error:
                if self.config.num_fewshot:
                    raise
                self.missing_fewshot_split = error
                return []

        def fewshot_context(self, doc: Any, *args: Any, **options: Any) -> Any:
            with examples_other_than(self, doc):
                return super().fewshot_context(doc, *args, **options)

        def set_config(self, key: str, value: Any, update: bool = False) -> None:
            if key == "num_fewshot" and value and (error := self.missing_fewshot_split):
                raise ValueError(f"{error}, and {self.config.task} takes its few-shot examples from it")
            super().set_config(key, value, update)

    return Redirected


class _MissingSplit(ValueError):
    pass


class _Splits(dict[str, Any]):
    def __init__(self, folder: str, splits: dict[str, Any]) -> None:
        super().__init__(splits)
        self.folder = folder

    def __missing__(self, split: str) -> Any:
        raise _MissingSplit(f"{Path(self.folder, split)}.jsonl is missing")


def read_splits(folder: Path, columns: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """Each split's rows, with the types that they have on the Hub. Only a known benchmark has required `columns`."""
    splits = {}
    for split, files in _files_by_split(folder).items():
        if columns and split == "test" and DATA_SETS[folder.name].get("unlabelled_test"):
            continue
        read = [row for file in files for row in read_rows(file, columns)]
        if columns:
            rows = [_restore_types(row, folder.name, columns) for row in read]
        elif files[0].suffix.lower() in SHEET_ENDINGS:
            rows = _guess_types([row.fields for row in read])
        else:
            rows = [row.fields for row in read]
        # The data set takes its columns from the first row, so each row must have them all.
        names = list(dict.fromkeys(name for row in rows for name in row))
        splits[split] = [dict.fromkeys(names) | row for row in rows]
    return splits


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    tables = tables_in(folder)
    splits = {name: [path] for name, path in tables.items() if not SHARD.fullmatch(name)}
    for split, shards in group_by(filter(None, map(SHARD.fullmatch, tables)), lambda shard: shard[1]).items():
        files, count = [tables[shard[0]] for shard in shards], int(shards[0][3])
        if split in splits:
            raise ValueError(f"{splits[split][0]} and {files[0].name} are the same split: keep one")
        if [int(shard[2]) for shard in shards] != list(range(count)):
            raise ValueError(f"{folder} holds {len(files)} files of the {split} split, which has {count}")
        splits[split] = files
    return splits


def _restore_types(row: Row, benchmark: str, columns: Sequence[str]) -> dict[str, Any]:
    """Check a known benchmark's row, and restore its lists and labels, which a spreadsheet stores as text."""
    listed = [name for name in row.fields if name.lower() in STRUCTURED]
    fields = row.fields | {name.lower(): parse_list_or_object(row, name) for name in listed}
    if benchmark == "mmlu":
        fields["subject"] = "_".join(str(fields["subject"]).lower().split())
        if f"mmlu_{fields['subject']}" not in _manager_for("mmlu", None).task_index:
            raise ValueError(f"{row.where}: {row.fields['subject']!r:.80} is not one of MMLU's subjects")
    for name, values in DATA_SETS[benchmark].get("labels", {}).items():
        allowed = {str(value): value for value in values}
        if (label := without_point_zero(str(fields[name]).strip())) not in allowed:
            raise ValueError(f"{row.where}: {name} must be one of {', '.join(allowed)}, not {fields[name]!r:.80}")
        fields[name] = allowed[label]
    for name in (name for name in columns if name in LIST_ITEM_TYPES):
        value, kind = fields[name], LIST_ITEM_TYPES[name]
        if not value or not isinstance(value, list) or not all(isinstance(each, kind) for each in value):
            noun = "texts" if kind is str else "objects"
            raise ValueError(f"{row.where}: {name} must be a list of one or more {noun}, not {value!r:.80}")
    if benchmark == "mbpp" and len(fields["test_list"]) < 3:
        raise ValueError(f"{row.where}: test_list must hold three tests, not {len(fields['test_list'])}")
    if benchmark == "ifeval":
        if len(fields["kwargs"]) != len(fields["instruction_id_list"]):
            raise ValueError(f"{row.where}: kwargs must hold one object for each entry of instruction_id_list")
        fields["kwargs"] = [{key: _int_if_whole(value) for key, value in each.items()} for each in fields["kwargs"]]
    for name in columns:
        if name in MAY_BE_EMPTY:
            fields[name] = fields[name] or ""
        elif fields[name] is None:  # a template would print it as "None"
            raise ValueError(f"{row.where}: {name} is missing")
        elif is_blank(fields[name]):
            log.warning(f"{row.where}: {name} is empty, but the row is still used")
    return fields


def _int_if_whole(value: Any) -> Any:
    """Turn 2.0 into 2. pandas writes integers as floats in a column with nulls, and IFEval uses them as indices."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _guess_types(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Restore the lists and integer labels in an unknown task's spreadsheet, where every cell is text."""
    lists = [name for name in (*CHOICES, "options") if all(name in row for row in rows)]
    rows = [row | {name: parse_cell(row[name]) for name in (*lists, *LIST_ITEM_TYPES) if name in row} for row in rows]
    for name in ("label", "gold", "answer") if lists else ("label", "gold"):
        cells = [without_point_zero(row.get(name, "").strip()) for row in rows]
        is_text = bool(lists) and all(row.get(name, "") in row[lists[0]] for row in rows)
        if not is_text and all(re.fullmatch(r"\d", cell) for cell in cells):
            rows = [row | {name: int(cell)} for row, cell in zip(rows, cells, strict=True)]
    return rows
