"""Reads run folders into cells (the scores of one setting on one task), and finds how runs differ."""

import json
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from acfg.evals.records import (
    GUIDANCE_KEYS,
    INDEPENDENT_DRAWS,
    revision_of,
    stored_name,
    stored_unit,
    upgrade_manifest,
    with_options,
)
from acfg.evals.replies import ended_at_stop_string, stopped_in_reasoning
from acfg.evals.store import ITEMS, MANIFEST, RESULTS, RunFolder
from acfg.evals.tasks.task import digest
from acfg.report.labels import guidance_label, metric_label, percent_metrics, sampler_label, setting_label
from acfg.settings import TUNE
from acfg.util.reading import read_json
from acfg.util.reasoning import without_reasoning


class Run(NamedTuple):
    name: str
    path: Path
    results: dict[str, Any]

    def sampler_labels(self) -> set[str]:
        return {sampler_label(cost["sampler"]) for cost in self.results["costs"] if cost.get("sampler")}


@dataclass(eq=False)
class Cell:
    """One guidance setting's scores on one task: one cell of the table of scores."""

    task: str
    guidance: dict[str, Any]
    run: Run
    cost: dict[str, Any]  # this cell's row in the run's costs
    variant: str = ""  # the run's name and sampler settings, if the task ran in ways that differ in more than guidance
    origin: str = ""  # the part of `variant` that names the run
    group: str = ""  # the part of `variant` that tuning does not choose
    model: str = ""  # a digest of the model's weights
    is_generation: bool = False  # whether the task is a generation task
    total: int = 0  # items in the whole benchmark
    tuning: set[str] | None = None  # the tuning items, if the run made the split itself
    by_seed: dict[str, dict[int, dict[str, list[float]]]] = field(default_factory=dict)  # by metric, seed and item
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by metric and item
    rates: set[str] = field(default_factory=set)  # the metrics that are shown in percent
    offsets: dict[str, int] = field(default_factory=dict)  # where each item's line starts in items.jsonl
    later_offsets: dict[str, list[int]] = field(default_factory=dict)  # the same for its other seeds and repeats
    parts: list[dict[str, Any]] = field(default_factory=list)  # the task's records, such as one for each level
    rows: list[dict[str, Any]] = field(default_factory=list)  # this cell's rows in the run's results
    prompts: dict[str, int] = field(default_factory=dict)  # a hash of each item's prompt
    levels: set[int | None] = field(default_factory=set)
    has_shared_draws: bool = False  # whether its likelihoods were estimated with the same maskings for every item
    has_old_replies: bool = False  # whether an earlier release stopped or parsed some replies differently
    has_old_repeats: bool = False  # whether the stored intervals treated repeated questions as independent

    def per_item(self, cost: str) -> float | None:
        """The cost per item and seed, or None if the run did not record this kind of cost."""
        seeds = max(map(len, self.by_seed.values()), default=1)
        return None if self.cost.get(cost) is None else self.cost[cost] / len(self.offsets) / seeds

    @property
    def kind(self) -> str:
        return self.parts[0]["kind"] if self.parts else ""

    @property
    def grading(self) -> dict[str, Any]:
        return self.parts[0].get("grading", {}) if self.parts else {}

    def settings(self, ignored: Collection[str] = ()) -> set[str]:
        """Digests of the sampler settings of this cell's requests."""
        used = (each for part in self.parts for each in part["settings"])
        return {digest({name: value for name, value in each.items() if name not in ignored}) for each in used}

    @property
    def has_only_tuning_items(self) -> bool:
        return self.tuning == set(self.offsets)

    @property
    def name(self) -> str:
        """The guidance's name and the variant, without the guidance's options."""
        return f"{self.guidance['guidance']} ({self.variant})" if self.variant else self.guidance["guidance"]

    @property
    def label(self) -> str:
        return guidance_label(self.guidance, self.variant)

    def records(self, item: str) -> list[dict[str, Any]]:
        records = []
        with (self.run.path / ITEMS).open("rb") as file:
            for offset in (self.offsets[item], *self.later_offsets.get(item, ())):
                file.seek(offset)
                records.append(json.loads(file.readline()))
        return records


def read_runs(paths: Sequence[Path]) -> list[Run]:
    paths = list({path.resolve(): path for path in paths}.values())
    has_unique_names = len({path.resolve().name for path in paths}) == len(paths)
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
            raise ValueError(f"{path / RESULTS} lacks {min(missing)}: run `acfg grade` to rebuild it")
        runs.append(Run(path.resolve().name if has_unique_names else str(path), path, upgrade_manifest(results)))
    return runs


def read_cells(runs: Sequence[Run]) -> list[Cell]:
    """Read the cells of all runs. If several runs have the same setting and variant, keep the one with most items."""
    all_cells = [cell for run in runs for cell in _read_run_cells(run)]
    variants: dict[str, list[Cell]] = {}  # for each task, the first cell of each variant
    rates = percent_metrics(row for run in runs for row in run.results["rows"])
    for cell in all_cells:
        cell.rates = {metric for task, metric in rates if task == cell.task}
        first_cells = variants.setdefault(cell.task, [])
        if not any(_have_same_protocol(cell, first) for first in first_cells):
            first_cells.append(cell)
    cells: dict[tuple[str, str], Cell] = {}
    for cell in all_cells:
        if len(first_cells := variants[cell.task]) > 1:
            first = next(first for first in first_cells if _have_same_protocol(cell, first))
            cell.origin = first.run.name if any(other.run is not first.run for other in first_cells) else ""
            cell.variant = f"{cell.origin} {sampler_label(first.cost.get('sampler'))}".strip()
        if any(_is_other_version(cell, earlier) for earlier in cells.values()):
            cell.origin = cell.run.name
            cell.variant = f"{cell.origin} {sampler_label(cell.cost.get('sampler'))}".strip()
        cell.group = cell.variant
        both = cells.get((cell.task, cell.label), cell), cell
        cells[cell.task, cell.label] = max(both, key=lambda each: (len(each.offsets), not each.has_old_replies))
    if any(run.results["settings"].get("tune_sampler") for run in runs):
        _group_across_samplers(list(cells.values()))
    return list(cells.values())


def _group_across_samplers(cells: list[Cell]) -> None:
    """For --tune-sampler: put cells in one group if they differ only in the swept sampler settings."""
    for task in dict.fromkeys(cell.task for cell in cells):
        task_cells = [cell for cell in cells if cell.task == task]
        swept = {name for cell in task_cells for name in cell.cost.get("sampler") or ()}
        for cell in task_cells:
            cell.group = next(
                other.run.name
                for other in task_cells
                if other.run is cell.run or _have_same_protocol(cell, other, swept)
            )
            if any(_is_other_version(cell, other, within_variant=False) for other in task_cells):
                cell.group = cell.run.name
        if len({cell.group for cell in task_cells}) == 1:
            for cell in task_cells:
                cell.group = ""


def _is_other_version(ours: Cell, theirs: Cell, within_variant: bool = True) -> bool:
    """Whether two guidances have the same name, although the class was edited or the weak model has other weights."""
    a, b = ours.guidance, theirs.guidance
    is_same_task = ours.task == theirs.task and (ours.variant == theirs.variant or not within_variant)
    if ours.run is theirs.run or not is_same_task or a["guidance"] != b["guidance"]:
        return False
    return a["source"] != b["source"] or (ours.label == theirs.label and a["fingerprint"] != b["fingerprint"])


def _have_same_protocol(ours: Cell, theirs: Cell, ignored: Collection[str] = ()) -> bool:
    """Whether two cells come from the same model and the same requests, on the items that both have."""

    def protocol(cell: Cell) -> list[Any]:
        model = cell.run.results["model"]
        arguments = True, model["family"], model.get("block")
        latest = max(
            (revision_of(each, *arguments) for part in cell.parts for each in part["settings"]),
            default=INDEPENDENT_DRAWS,
        )
        revision = 1 if cell.has_shared_draws else min(max(cell.run.results["revision"], INDEPENDENT_DRAWS), latest)
        loaded = [model.get(name) for name in ("fingerprint", "dtype", "quantize", "chat_template_kwargs")]
        return [*loaded, revision, cell.settings(ignored), cell.grading]

    if ours.run is theirs.run:  # do not compare items: a cell may have only the tuning items
        return ours.cost.get("sampler") == theirs.cost.get("sampler")
    shared = ours.prompts.keys() & theirs.prompts.keys()
    return (
        protocol(ours) == protocol(theirs)
        and bool(shared)
        and all(ours.prompts[i] == theirs.prompts[i] for i in shared)
    )


def _read_run_cells(run: Run) -> list[Cell]:
    """Read one run's cells. Repeats of a question become one item, with the first's name and their mean score."""
    cells = {}
    first_names: dict[tuple[Cell, str], str] = {}
    repeats: dict[tuple[Cell, str, str], list[float]] = {}
    try:
        settings = run.results["settings"]
        has_own_stop = any("stop" in own for own in (settings["sampler"], *settings.get("per_task", {}).values()))
        mean_metrics = {(row["task"], metric_label(row)) for row in run.results["rows"] if row["is_mean"]}
        for cost in run.results["costs"]:
            cell = Cell(
                cost["task"],
                {key: cost.get(key) for key in (*GUIDANCE_KEYS, "options", "source", "fingerprint")},
                run,
                cost,
            )
            cells[cell.task, setting_label(cost)] = cell
        totals = {(row["task"], row["level"]): row["total"] for row in run.results["rows"]}
        rows: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in run.results["rows"]:
            rows.setdefault((row["task"], setting_label(row)), []).append(row)
        for key, cell in cells.items():
            cell.rows = rows.get(key, [])
            own = cell.task, cell.cost.get("sampler")
            cell.parts = [part for part in run.results["tasks"] if (part["task"], part.get("sampler")) == own]
            cell.model = run.results["model"]["fingerprint"]
            cell.total = sum(total for (task, _), total in totals.items() if task == cell.task)
        for offset, record in read_items(run.path):
            cell = cells[record["task"], setting_label(with_options(record))]
            item = sys.intern(stored_name(record))
            unit = stored_unit(record)
            cell.has_old_repeats |= "unit" not in record and (cell, unit) in first_names
            item = first_names.setdefault((cell, unit), item)
            if cell.offsets.setdefault(item, offset) != offset:
                cell.later_offsets.setdefault(item, []).append(offset)
            cell.prompts.setdefault(item, hash(str(record["prompt"])))
            if record.get("tuning") is not None:
                cell.tuning = cell.tuning or set()
                if record["tuning"]:
                    cell.tuning.add(item)
            cell.is_generation = "text" in record["outputs"][0]
            cell.levels.add(record["level"])
            cell.has_shared_draws |= run.results["revision"] < INDEPENDENT_DRAWS and any(
                output.get("stderr", 0) != 0 and "candidate" in output for output in record["outputs"]
            )
            needs_rest = not isinstance(record["prompt"], str) and not has_own_stop
            needs_rest &= "stop" not in (record.get("sampler") or {})
            cell.has_old_replies |= any(_is_old_reply(output, needs_rest) for output in record["outputs"])
            for score in record["scores"]:
                if (cell.task, metric := metric_label(score)) in mean_metrics:
                    repeats.setdefault((cell, metric, item), []).append(value := float(score["value"]))
                    if (seed := record.get("seed")) is not None:
                        cell.by_seed.setdefault(metric, {}).setdefault(seed, {}).setdefault(item, []).append(value)
        for (cell, metric, item), values in repeats.items():
            cell.scores.setdefault(metric, {})[item] = sum(values) / len(values)
    except (KeyError, TypeError, ValueError, OSError):
        cells.clear()
    if run.results["costs"] and not (cells and all(cell.offsets for cell in cells.values())):
        raise ValueError(f"{run.path / ITEMS} is missing or damaged: run `acfg grade` to rebuild it")
    return list(cells.values())


def _is_old_reply(output: dict[str, Any], needs_rest: bool) -> bool:
    """Whether an earlier release stopped this reply too soon, or graded it together with its reasoning."""
    if "text" not in output:
        return False
    was_misread = "graded_text" not in output and without_reasoning(output["text"]) != output["text"]
    return was_misread or stopped_in_reasoning(output) or (needs_rest and ended_at_stop_string(output))


def count_earlier_settings(run: Run) -> int:
    """How many other guidance settings were run in this folder before."""
    before = [upgrade_manifest(read_json(path))["settings"] for path in run.path.glob(f"earlier/*/{MANIFEST}")]
    now = run.results["settings"]

    def split_settings(settings: dict[str, Any]) -> list[Any]:
        task_limits = {task: each["limit"] for task, each in settings.get("per_task", {}).items() if "limit" in each}
        return [settings.get("tune", TUNE), settings["limit"], settings["seed"], task_limits]

    # An earlier run on only the same tuning items has not seen the test items, so it does not count.
    has_test_split = now.get("tune_first") or now.get("tune_only")
    counted = [
        each
        for each in before
        if not (has_test_split and each.get("tune_only") and split_settings(each) == split_settings(now))
    ]
    labels = {guidance_label(guidance) for settings in counted for guidance in settings.get("guidances", [])}
    return len(labels - {"none", *map(guidance_label, run.results["settings"]["guidances"])})


def read_items(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record of items.jsonl with the byte offset of its line."""
    offset = 0
    with (folder / ITEMS).open("rb") as file:
        for line in file:
            yield offset, json.loads(line)
            offset += len(line)


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Everything except guidance that differs between the runs, with each run's value."""
    flat = []
    for run in runs:
        parts = {name: run.results.get(name) for name in ("model", "settings", "environment", "revision")}
        parts["settings"] = {
            name: value
            for name, value in run.results["settings"].items()
            if name not in ("guidances", "guidances_of", "rows")
        }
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
