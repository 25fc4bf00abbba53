"""Reads a benchmark's folder under --data-dir, as rows with the same columns and types as on the Hub."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from acfg.util.logs import log
from acfg.util.reading import SHEET_ENDINGS, read_rows, tables_in
from acfg.util.rows import Row, is_blank, parse_cell, parse_list_or_object, without_point_zero

CHOICES = ("choices", "endings", "mc1_targets", "mc2_targets")
LIST_ITEM_TYPES = {"test_list": str, "instruction_id_list": str, "kwargs": dict}
STRUCTURED = (*CHOICES, *LIST_ITEM_TYPES)
LABELS: dict[str, tuple[str, type, list[str]]] = {
    "piqa": ("label", int, list("01")),
    "mmlu": ("answer", int, list("0123")),
    "hellaswag": ("label", str, list("0123")),
    "winogrande": ("answer", str, list("12")),
}
UNLABELLED_TEST = ("piqa", "hellaswag", "winogrande")  # the Hub's test split has no labels, and no task reads it
MAY_BE_EMPTY = ("ctx_b", "support", "test_setup_code")
SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(-\w+)?")  # as the Hub names its files


def read_splits(
    folder: Path, columns: Sequence[str], is_subject: Callable[[str], bool]
) -> dict[str, list[dict[str, Any]]]:
    """Each split's rows. `columns` lists the required columns of a known benchmark, and is empty for other tasks."""
    splits = {}
    for split, files in _files_by_split(folder).items():
        if columns and split == "test" and folder.name in UNLABELLED_TEST:
            continue
        read = [row for file in files for row in read_rows(file, columns)]
        if columns:
            rows = [_restore_types(row, folder.name, columns, is_subject) for row in read]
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
    shards = [match for name in tables if (match := SHARD.fullmatch(name))]
    splits = {name: [path] for name, path in tables.items() if not SHARD.fullmatch(name)}
    for split in dict.fromkeys(shard[1] for shard in shards):
        split_shards = [shard for shard in shards if shard[1] == split]
        if split in splits:
            raise ValueError(f"{splits[split][0]} and {tables[split_shards[0][0]].name} are the same split: keep one")
        if [int(shard[2]) for shard in split_shards] != list(range(int(split_shards[0][3]))):
            raise ValueError(
                f"{folder} holds {len(split_shards)} files of the {split} split, which has {int(split_shards[0][3])}"
            )
        splits[split] = [tables[shard[0]] for shard in split_shards]
    return splits


def _restore_types(
    row: Row, benchmark: str, columns: Sequence[str], is_subject: Callable[[str], bool]
) -> dict[str, Any]:
    """Check a known benchmark's row, and restore its lists and labels, which a spreadsheet stores as text."""
    listed = [name for name in row.fields if name.lower() in STRUCTURED]
    fields = row.fields | {name.lower(): parse_list_or_object(row, name) for name in listed}
    if benchmark == "mmlu":
        fields["subject"] = "_".join(str(fields["subject"]).lower().split())
        if not is_subject(fields["subject"]):
            raise ValueError(f"{row.where}: {row.fields['subject']!r:.80} is not one of MMLU's subjects")
    if benchmark in LABELS:
        name, kind, allowed = LABELS[benchmark]
        if (label := without_point_zero(str(fields[name]).strip())) not in allowed:
            raise ValueError(f"{row.where}: {name} must be one of {', '.join(allowed)}, not {fields[name]!r:.80}")
        fields[name] = kind(label)
    for name in (name for name in columns if name in LIST_ITEM_TYPES):
        _check_list(row.where, name, fields[name])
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


def _check_list(where: str, name: str, value: Any) -> None:
    if not value or not isinstance(value, list) or not all(isinstance(each, LIST_ITEM_TYPES[name]) for each in value):
        kind = "texts" if LIST_ITEM_TYPES[name] is str else "objects"
        raise ValueError(f"{where}: {name} must be a list of one or more {kind}, not {value!r:.80}")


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
