"""Builds report.html: the tables of the other formats, plus plots, flipped items and how to repeat the run."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from acfg.evals.config_export import config_text
from acfg.pages import render
from acfg.report import curves, plots
from acfg.report.flips import flipped_items
from acfg.report.labels import metric_label, sampler_label
from acfg.report.runs import Run
from acfg.report.study import Study
from acfg.report.tables import Table, is_number

MAX_FLIPS = 10  # won items shown for each comparison, and as many lost items


def report_page(runs: Sequence[Run], study: Study, **parts: Any) -> str:
    """Render the page. `parts` holds the texts and tables that the other formats also use."""
    return render(
        "report.html",
        **parts,
        differences=list(map(plots.data_url, plots.differences(study))),
        costs=list(map(plots.data_url, curves.score_against_cost(study))),
        variety=list(map(plots.data_url, curves.perplexity_against_entropy(study))),
        levels=list(_level_plots(study)),
        flips=[(c, list(flipped_items(c, MAX_FLIPS))) for c in study.comparisons],
        repeats=list(map(_how_to_repeat, runs)),
        shown=MAX_FLIPS,
        is_number=is_number,
    )


def _level_plots(study: Study) -> Iterator[str]:
    not_chosen = {cell for tuned in study.tuned for cell in tuned.grid if cell is not tuned.chosen}
    charts: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for cell in (cell for cell in study.cells if len(cell.levels) > 1 and cell not in not_chosen):
        for row in sorted((row for row in cell.rows if row["metric"] in cell.rates), key=lambda row: row["level"]):
            charts.setdefault(f"{cell.task}, {metric_label(row)}", {}).setdefault(cell.label, []).append(row)
    return (plots.data_url(plots.levels(title, lines)) for title, lines in charts.items())


def _how_to_repeat(run: Run) -> dict[str, Any]:
    model, environment = run.results["model"], run.results.get("environment", {})
    versions = ", ".join(f"{name} {version}" for name, version in environment.get("versions", {}).items() if version)
    rows = [
        ["model", ", ".join(f"{name} {value}" for name, value in model.items() if value)],
        ["device", f"{environment.get('device')} ({environment.get('device_name')})"],
        ["versions", versions],
    ]
    for task in run.results["tasks"]:
        settings = "; ".join(json.dumps(each, ensure_ascii=False) for each in task["settings"])
        protocol = f"{task['items']:,} items, {task['shots']} shots, data from {task['source']}, settings {settings}"
        rows.append([f"{task['task']} {sampler_label(task.get('sampler'))}".strip(), protocol])
    return {
        "table": Table(f"How to repeat {run.name}", ["", ""], rows),
        "command": f"acfg config {shlex.quote(str(run.path))} > again.yaml\nacfg eval --config again.yaml --out again",
        "config": config_text(run.results),
    }
