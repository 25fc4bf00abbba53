"""Compares new results with the old ones that they would replace."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from acfg.evals.records import GUIDANCE_KEYS, Record, to_json
from acfg.evals.tasks.task import digest


class Summary:
    """A run's number of items for each task and guidance, and a digest of every score."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.scores: set[str] = set()

    @classmethod
    def of(cls, items: Path, results: Path) -> "Summary":
        """Summarize as much of the two files as can be read."""
        summary = cls()
        with suppress(OSError, ValueError, KeyError, TypeError):
            for item in _read_lines(items):
                summary.add_item(item)
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary.add_rows(json.loads(results.read_bytes())["rows"])
        return summary

    def add_item(self, item: Record) -> None:
        self.counts[_cell_key(item)] += 1
        values = [[score["metric"], score["filter"], score["value"]] for score in item["scores"]]
        self.scores.add(digest([_cell_key(item), item["item"], item["question"], item["target"], values]))

    def add_rows(self, rows: list[Record]) -> None:
        by_metric: Counter[tuple[tuple[str, str], str, str | None]] = Counter()
        for row in rows:
            by_metric[_cell_key(row), row["metric"], row["filter"]] += row["n"]  # summed over levels
            self.scores.add(
                digest([_cell_key(row), *(row[key] for key in ("metric", "filter", "level", "value", "n"))])
            )
        for (cell, _, _), count in by_metric.items():
            self.counts[cell] = max(self.counts[cell], count)


class Draft(Summary):
    """New results while they are being written."""

    def __init__(self, items_file: TextIO) -> None:
        super().__init__()
        self.items_file = items_file
        self.results: Record = {}

    def add_item(self, item: Record) -> None:
        self.items_file.write((line := to_json(item)) + "\n")
        super().add_item(json.loads(line))

    def check_not_fewer(self, old: Summary, folder: Path) -> None:
        """Raise if the new results cover fewer items than the old ones.

        A setting that no longer wins the tuning keeps only its tuning items, which is allowed.
        """
        tuning_only_cells = {_cell_key(row) for row in self.results["rows"] if row["tuning_only"]}
        tested_tasks = {row["task"] for row in self.results["rows"] if not row["tuning_only"]}
        for cell, count in old.counts.items():
            if self.counts[cell] < count and not (cell in tuning_only_cells and cell[0] in tested_tasks):
                reasons = (row["reason"] for row in self.results["ungraded"] if _cell_key(row) == cell)
                raise ValueError(
                    f"{folder} was left as it is: it has results for {count} items of {cell[0]}, and now there would "
                    f"be {self.counts[cell]}, since {next(reasons, 'its data changed')}. To evaluate changed "
                    "data, run `acfg eval`, which keeps these results in earlier/"
                )


def _cell_key(record: Record) -> tuple[str, str]:
    return record["task"], digest([record.get(key) for key in (*GUIDANCE_KEYS, "source", "fingerprint", "sampler")])


def _read_lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from map(json.loads, file)
