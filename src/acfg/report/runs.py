"""Reads run folders, and tells in what they differ."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from acfg.evals.store import ITEMS, RESULTS, RunFolder
from acfg.evals.task import digest
from acfg.report.labels import GUIDANCE_KEYS, guidance_label, metric_label
from acfg.tables import read_json


class Run(NamedTuple):
    name: str
    path: Path
    results: dict[str, Any]


@dataclass(eq=False)
class Cell:
    """One guidance setting's scores on one task."""

    task: str
    guidance: dict[str, Any]
    variant: str = ""  # names its run, where the task was run in ways that differ in more than guidance
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by metric, by item
    passes: float = 0  # an item, on average
    seconds: float = 0
    items_file: Path = Path()
    offsets: dict[str, int] = field(default_factory=dict)  # where each item's line starts in that file

    @property
    def label(self) -> str:
        return guidance_label(self.guidance, self.variant)

    def record(self, item: str) -> dict[str, Any]:
        with self.items_file.open("rb") as file:
            file.seek(self.offsets[item])
            return json.loads(file.readline())


def read_runs(paths: Sequence[Path]) -> list[Run]:
    paths = list({path.resolve(): path for path in paths}.values())
    short = len({path.resolve().name for path in paths}) == len(paths)
    runs = []
    for path in paths:
        if not path.is_dir() or RunFolder(path).manifest is None:
            raise ValueError(f"{path} is not a run folder")
        if not (path / RESULTS).exists():
            raise ValueError(
                f"{path} has no results yet: finish the run, or grade its finished tasks with `acfg grade`"
            )
        results = read_json(path / RESULTS)
        if missing := {"rows", "costs", "ungraded", "model", "settings", "tasks", "revision"} - results.keys():
            raise ValueError(f"{path / RESULTS} lacks {min(missing)}: `acfg grade` writes it anew")
        runs.append(Run(path.resolve().name if short else str(path), path, results))
    return runs


def variant(runs: Sequence[Run], run: Run, task: str) -> str:
    """The first run that gave `task` the same model and requests as `run` did, or "" if all did."""

    def protocol(other: Run) -> str | None:
        model, parts = other.results["model"], [part for part in other.results["tasks"] if part["task"] == task]
        same = [model["fingerprint"], model["dtype"], model.get("quantize"), other.results["revision"]]
        return digest([same, [(part["prompts"], part["settings"]) for part in parts]]) if parts else None

    if len(set(map(protocol, runs)) - {None}) == 1:
        return ""
    return next(other.name for other in runs if protocol(other) == protocol(run))


def read_cells(runs: Sequence[Run]) -> list[Cell]:
    """A setting that several runs hold in the same variant counts once."""
    cells: dict[tuple[str, str], Cell] = {}
    for run in runs:
        means = {(row["task"], metric_label(row)) for row in run.results["rows"] if row["is_mean"]}
        own = {}
        for cost in run.results["costs"]:
            guidance = {key: cost.get(key) for key in GUIDANCE_KEYS}
            cell = Cell(cost["task"], guidance, variant(runs, run, cost["task"]), items_file=run.path / ITEMS)
            own[cell.task, guidance_label(guidance)] = cell, cost
        try:
            for offset, record in _records(run.path / ITEMS):
                cell, _ = own[record["task"], guidance_label(record)]
                # An id alone could be another question in a run with other data.
                candidates = [output.get("candidate", "").strip() for output in record["outputs"]]
                item = f"{record['item']} {digest([record['target'], candidates])[:8]}"
                cell.offsets[item] = offset
                for score in record["scores"]:
                    if (cell.task, metric := metric_label(score)) in means:
                        cell.scores.setdefault(metric, {})[item] = float(score["value"])
            for cell, cost in own.values():
                cell.passes, cell.seconds = (cost[name] / len(cell.offsets) for name in ("passes", "seconds"))
                cells.setdefault((cell.task, cell.label), cell)
        except (KeyError, TypeError, ValueError, ZeroDivisionError, OSError):
            raise ValueError(f"{run.path / ITEMS} is missing or damaged: `acfg grade` writes it anew") from None
    return list(cells.values())


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    offset = 0
    with path.open("rb") as file:
        for line in file:
            yield offset, json.loads(line)
            offset += len(line)


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Everything but guidance in which the runs are not all alike, with each one's value."""
    flat = []
    for run in runs:
        parts = {name: run.results.get(name) for name in ("model", "settings", "environment", "revision")}
        parts["settings"] = {name: value for name, value in run.results["settings"].items() if name != "guidances"}
        prompts: dict[str, Any] = {}
        for part in run.results["tasks"]:
            prompts.setdefault(part["task"], []).append(part["prompts"][:8])
        flat.append(dict(_flatten(parts | {"prompts": prompts})))
    table = {name: [each.get(name) for each in flat] for name in dict.fromkeys(name for each in flat for name in each)}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}


def _flatten(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
