"""Builds report.html: the tables of the other formats, plus plots, flipped items and how to repeat the run."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from acfg.evals.config_export import config_text
from acfg.evals.labels import metric_label, sampler_label
from acfg.pages import render
from acfg.report import curves, plots
from acfg.report.flips import flipped_items
from acfg.report.runs import StoredRun
from acfg.report.study import Study
from acfg.report.tables import Table, is_number

MAX_FLIPS = 10  # won items shown for each comparison, and as many lost items
MAX_LINES = 20  # in a plot of the levels


def report_page(runs: Sequence[StoredRun], study: Study, flags: list[str], **parts: Any) -> str:
    """Render the page. `flags` are the report's own. `parts` holds texts and tables that other formats also use."""
    names = [run.path.resolve().name for run in runs]  # labels, and so a baseline's, may hold these
    folders = [f"again/{name}" if names.count(name) == 1 else f"again/{name}-{i}" for i, name in enumerate(names, 1)]
    return render(
        "report.html",
        **parts,
        differences=list(map(plots.data_url, plots.differences(study))),
        costs=list(map(plots.data_url, curves.score_against_cost(study))),
        variety=list(map(plots.data_url, curves.perplexity_against_entropy(study))),
        levels=list(_level_plots(study)),
        flips=[(c, list(flipped_items(c, MAX_FLIPS))) for c in study.comparisons],
        repeats=list(map(_how_to_repeat, runs, folders)),
        command=shlex.join(["acfg", "report", *folders, *flags]),
        shown=MAX_FLIPS,
        is_number=is_number,
    )


def _level_plots(study: Study) -> Iterator[str]:
    not_chosen = {cell for each, grid in study.grids for cell in grid if cell is not each.tuned.chosen[cell.method]}
    charts: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for cell in (cell for cell in study.cells if len(cell.levels) > 1 and cell not in not_chosen):
        for row in sorted((row for row in cell.rows if row["metric"] in cell.rates), key=lambda row: row["level"]):
            charts.setdefault(f"{cell.task}, {metric_label(row)}", {}).setdefault(cell.title, []).append(row)
    return (plots.data_url(plots.levels(title, lines)) for title, lines in charts.items() if len(lines) <= MAX_LINES)


def _how_to_repeat(run: StoredRun, folder: str) -> dict[str, Any]:
    model, environment = run.results["model"], run.results.get("environment", {})
    versions = ", ".join(f"{name} {version}" for name, version in environment.get("versions", {}).items() if version)
    rows = [
        ["model", ", ".join(f"{name} {value}" for name, value in model.items() if value)],
        ["device", f"{environment.get('device')} ({environment.get('device_name')})"],
        ["versions", versions],
    ]
    for task in run.results["tasks"]:
        used = (each | ({"length": task["length"]} if "length" in task else {}) for each in task["settings"])
        settings = "; ".join(json.dumps(each, ensure_ascii=False) for each in used)
        protocol = f"{task['items']:,} items, {task['shots']} shots, data from {task['source']}, settings {settings}"
        rows.append([f"{task['task']} {sampler_label(task.get('sampler'))}".strip(), protocol])
    return {
        "table": Table(f"How to repeat {run.name}", ["", ""], rows),
        "file": (file := f"{folder.replace('/', '-')}.yaml"),
        "command": shlex.join(["acfg", "eval", "--config", file, "--out", folder]),
        "config": config_text(run.results),
    }
