"""Reads run folders into cells (the scores of one arm), and finds which runs can be compared as one."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from acfg.evals.arms import MethodName, arm_title, guidance_label, sampler_label
from acfg.evals.old_folders import OLD_REPLIES, SHARED_DRAWS, flaws_of, upgrade_results
from acfg.evals.records import INDEPENDENT_DRAWS, Record, revision_of
from acfg.evals.spec import without
from acfg.evals.store import ITEMS, RESULTS, RunFolder, read_items
from acfg.evals.tasks.task import digest, metric_label
from acfg.evals.tuning import Scores
from acfg.report.tables import percent_metrics
from acfg.settings import APPROXIMATIONS, SAMPLER_KEYS
from acfg.util import group_by
from acfg.util.fingerprint import agree
from acfg.util.reading import read_json


class StoredRun(NamedTuple):
    name: str
    path: Path
    results: Record
    arms: dict[str, Record]  # by id


@dataclass(eq=False, kw_only=True)
class Cell(Scores):
    """An arm in a report."""

    run: StoredRun
    cost: Record  # its row in the run's costs
    parts: list[Record]  # the records of its task, such as one for each level
    rows: list[Record]
    total: int  # items in the whole benchmark
    tuning: set[str] | None = None  # the tuning items, if the run made the split itself
    by_seed: dict[str, dict[int, dict[str, list[float]]]] = field(default_factory=dict)  # by metric, seed and item
    rates: set[str] = field(default_factory=set)  # the metrics that are shown in percent
    offsets: dict[str, list[int]] = field(default_factory=dict)  # where each item's lines start in items.jsonl
    prompts: dict[str, int] = field(default_factory=dict)  # a hash of each item's prompt
    flaws: set[str] = field(default_factory=set)  # of an earlier release's answers
    family: str = ""  # the first run with the same model, prompts, graders and settings, except those that are swept
    rivals_family: str = ""  # the same, with any sampler settings

    def __post_init__(self) -> None:
        self.task: str = self.arm["task"]
        self.model: str = self.run.results["model"]["fingerprint"]
        self.kind: str = self.parts[0]["kind"] if self.parts else ""
        self.levels = {row["level"] for row in self.rows if row["level"] is not None}
        self.graders = {metric_label(row): row["grader"] for row in self.rows}
        self.used = [each for part in self.parts for each in part["settings"]]  # the settings of its requests
        self.settings = frozenset(map(digest, self.used))

    @cached_property
    def has_only_tuning_items(self) -> bool:
        return self.tuning == set(self.offsets)

    @cached_property
    def name(self) -> str:
        """Its method and, if it has no name from the user, its sampler settings."""
        return str(MethodName.of(self.arm, origin=self.method.origin))

    @property
    def title(self) -> str:
        return arm_title(self.arm, self.method.origin)

    @property
    def label(self) -> str:
        """Like `title`, in the form that the CSV files have."""
        variant = f"{self.method.origin} {sampler_label(self.arm['sampler'])}".strip()
        return self.title if self.method.given else guidance_label(self.arm, variant)

    def per_item(self, cost: str) -> float | None:
        """The cost per item and seed, or None if the run did not record this kind of cost."""
        seeds = max(map(len, self.by_seed.values()), default=1)
        return None if self.cost.get(cost) is None else self.cost[cost] / len(self.offsets) / seeds

    def records(self, item: str) -> list[Record]:
        records = []
        with (self.run.path / ITEMS).open("rb") as file:
            for offset in self.offsets[item]:
                file.seek(offset)
                records.append(json.loads(file.readline()))
        return records


def cost_ratio(ours: Cell, theirs: Cell) -> float | None:
    for unit in ("network_tokens", "passes"):
        if (our_cost := ours.per_item(unit)) is not None and (their_cost := theirs.per_item(unit)):
            return our_cost / their_cost
    return None


def read_runs(paths: Sequence[Path]) -> list[StoredRun]:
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
        results, name = upgrade_results(results, path), path.resolve().name if has_unique_names else str(path)
        runs.append(StoredRun(name, path, results, {arm["arm"]: arm for arm in results["arms"]}))
    return runs


def read_cells(runs: Sequence[StoredRun]) -> list[Cell]:
    """Read the cells of all runs. If several runs have the same setting, keep the one with most items."""
    tune_sampler = any(run.results["settings"].get("tune_sampler") for run in runs)
    rates = percent_metrics(row for run in runs for row in run.results["rows"])
    kept: dict[tuple[str, str], Cell] = {}
    for task, cells in group_by((cell for run in runs for cell in _read_run(run)), lambda cell: cell.task).items():
        origins = _join_runs(cells)
        for cell in cells:
            cell.rates = {metric for metric in cell.graders if (task, metric) in rates}
            cell.method = MethodName.of(cell.arm, tune_sampler, origins[cell])
            both = kept.get((task, cell.title), cell), cell
            kept[task, cell.title] = max(both, key=lambda each: (len(each.offsets), OLD_REPLIES not in each.flaws))
    return list(kept.values())


def _join_runs(cells: list[Cell]) -> dict[Cell, str]:
    """Label one task's cells as if one run had made them. Returns the run's name for those that still need it."""
    swept = list(dict.fromkeys(name for cell in cells for name in cell.arm["sampler"] or ()))
    if len({each.get("sampler") for cell in cells for each in cell.used}) > 1:
        swept = list(dict.fromkeys([*swept, "sampler"]))
    ignored = {*swept, *(APPROXIMATIONS if "speed" in swept else ())}
    families, wider = _families(cells, ignored), _families(cells, {*SAMPLER_KEYS, "seed", "threshold_given"})
    for cell in cells:
        cell.family, cell.rivals_family = families[cell.run.name], wider[cell.run.name]
    labelled: dict[tuple[str, frozenset[str]], Cell] = {}  # the first with these settings, from a run that sweeps
    for cell in sorted(cells, key=lambda cell: not cell.arm["sampler"]):
        first = labelled.setdefault((cell.family, cell.settings), cell)
        if first.run is not cell.run and not cell.arm["is_named"]:
            cell.arm = cell.arm | {name: first.arm[name] for name in ("sampler", "sampler_name")}
        elif swept and not any(arm["sampler"] for arm in cell.run.arms.values()) and cell.is_generation:
            used = {name: cell.used[0].get(name) for name in swept}
            sampler = used.pop("sampler", None) or ""
            label = used | ({"sampler": sampler} if sampler else {})
            cell.arm = cell.arm | {"sampler": label or None, "sampler_name": sampler.rsplit("@", 1)[0]}
    origins, versions = {}, dict[tuple[str, str], Cell]()
    for cell in cells:
        earlier = [versions.setdefault((cell.family, name), cell) for name in (cell.guidance, arm_title(cell.arm))]
        is_edited = earlier[0].arm["source"] != cell.arm["source"] or not _are_one_setting(cell, earlier[1])
        origins[cell] = cell.run.name if is_edited else cell.family if len(set(families.values())) > 1 else ""
    return origins


def _families(cells: list[Cell], ignored: Collection[str]) -> dict[str, str]:
    """For each run, the first run that differs from it only in the `ignored` settings."""
    firsts = [own[0] for own in group_by(cells, lambda cell: cell.run.name).values()]
    found = {c: next(other for other in firsts if other is c or _have_same_protocol(c, other, ignored)) for c in firsts}
    return {cell.run.name: first.run.name for cell, first in found.items()}


def _are_one_setting(ours: Cell, theirs: Cell) -> bool:
    one, other = ([c.arm["fingerprint"], c.settings, (c.arm["sampler"] or {}).get("sampler")] for c in (ours, theirs))
    return one == other and agree(ours.cost.get("reads", {}), theirs.cost.get("reads", {}))


def _have_same_protocol(ours: Cell, theirs: Cell, ignored: Collection[str]) -> bool:
    """Whether two cells come from the same model, requests and graders, on the items that both have."""

    def protocol(cell: Cell) -> list[Any]:
        model = cell.run.results["model"]
        latest = max(revision_of(each, True, model["family"], model.get("block")) for each in cell.used or [{}])
        is_outdated = max(cell.run.results["revision"], INDEPENDENT_DRAWS) < latest or SHARED_DRAWS in cell.flaws
        loaded = [model.get(name) for name in ("fingerprint", "dtype", "quantize", "chat_template_kwargs")]
        samples = [part.get("grading", {}).get("n") for part in cell.parts[:1]]
        return [*loaded, is_outdated, {digest(without(each, ignored)) for each in cell.used}, samples]

    shared = ours.prompts.keys() & theirs.prompts.keys()
    has_same_prompts = bool(shared) and all(ours.prompts[item] == theirs.prompts[item] for item in shared)
    return has_same_prompts and protocol(ours) == protocol(theirs) and agree(ours.graders, theirs.graders)


def _read_run(run: StoredRun) -> list[Cell]:
    cells, results = {}, run.results
    try:
        rows = group_by(results["rows"], lambda row: row["arm"])
        parts = group_by(results["tasks"], lambda part: (part["task"], digest(part.get("sampler"))))
        totals = {(row["task"], row["level"]): row["total"] for row in results["rows"]}
        for cost in results["costs"]:
            arm, total = run.arms[cost["arm"]], sum(n for (task, _), n in totals.items() if task == cost["task"])
            own, scores = parts.get((arm["task"], digest(arm["sampler"])), []), rows.get(arm["arm"], [])
            cells[arm["arm"]] = Cell(arm, MethodName.of(arm), run=run, cost=cost, parts=own, rows=scores, total=total)
        means = {name: {metric_label(row) for row in cell.rows if row["is_mean"]} for name, cell in cells.items()}
        for offset, record in read_items(run.path):
            cell = cells[record["arm"]]
            item = cell.add(record, means[record["arm"]])
            cell.flaws |= flaws_of(record, results, is_repeat=item in cell.offsets)
            cell.offsets.setdefault(item, []).append(offset)
            cell.prompts.setdefault(item, hash(str(record["prompt"])))
            if record.get("tuning") is not None:
                cell.tuning = cell.tuning or set()
                cell.tuning.update([item] if record["tuning"] else [])
            for metric, values in cell.values.items() if record.get("seed") is not None else ():
                by_item = cell.by_seed.setdefault(metric, {}).setdefault(record["seed"], {})
                by_item.setdefault(item, []).append(values[item][-1])
    except (KeyError, TypeError, ValueError, OSError):
        cells.clear()
    if results["costs"] and not (cells and all(cell.offsets for cell in cells.values())):
        raise ValueError(f"{run.path / ITEMS} is missing or damaged: run `acfg grade` to rebuild it")
    return list(cells.values())
