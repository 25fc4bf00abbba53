"""What report.html shows beyond the tables."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from acfg.pages import render
from acfg.report import plots
from acfg.report.labels import metric_label, setting_label
from acfg.report.runs import Cell
from acfg.report.study import Comparison, Study
from acfg.report.tables import is_figure

SHOWN = 10  # of the items that a comparison won, and of those that it lost


def report_page(cells: Sequence[Cell], study: Study, **parts: Any) -> str:
    """`parts` are the texts and tables that other formats have too."""
    return render(
        "report.html",
        **parts,
        differences=list(map(plots.address, plots.differences(study))),
        costs=list(map(plots.address, plots.gain_against_cost(study))),
        levels=list(_level_plots(cells, study)),
        flips=[(c, list(flipped_items(c, SHOWN))) for c in study.comparisons],
        shown=SHOWN,
        is_figure=is_figure,
    )


def _level_plots(cells: Sequence[Cell], study: Study) -> Iterator[str]:
    passed_over = {cell for tuned in study.tuned for cell in tuned.grid if cell is not tuned.chosen}
    charts: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for cell in (cell for cell in cells if len(cell.levels) > 1 and cell not in passed_over):
        rows = (
            r
            for r in cell.run.results["rows"]
            if (r["task"], setting_label(r)) == (cell.task, setting_label(cell.cost))
        )
        for row in sorted(rows, key=lambda row: row["level"]):
            charts.setdefault(f"{cell.task}, {metric_label(row)}", {}).setdefault(cell.label, []).append(row)
    return (plots.address(plots.levels(title, lines)) for title, lines in charts.items())


def flipped_items(comparison: Comparison, most: int | None = None) -> Iterator[dict[str, Any]]:
    for won in (True, False):
        for item in comparison.flipped(won)[:most]:
            ours, theirs = comparison.ours.record(item), comparison.theirs.record(item)
            yield {
                "item": ours["item"],
                "fields": _spelled(ours["fields"] or ""),
                "outcome": "won" if won else "lost",
                "prompt": _spelled(ours["prompt"]),
                "target": _spelled(ours["target"]),
                "output": _outputs(ours),
                "output_against": _outputs(theirs),
            }


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _outputs(record: dict[str, Any]) -> str:
    """What was written, or each candidate's log-likelihood."""
    lines = []
    for i, output in enumerate(record["outputs"]):
        if "text" in output:
            lines.append(output["text"])
        elif "value" in output:
            lines.append(f"{i}: {output['value']:.2f} {output.get('candidate', '').strip()}")
        if "greedy" in output:
            lines.append("writes the target" if output["greedy"] else "writes something else")
    return "\n".join(lines)
