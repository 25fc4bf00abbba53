"""A report's tables, as text that any format can lay out."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from acfg.report import paper
from acfg.report.labels import guidance_label, metric_label, rates_in, setting_label, task_label, with_interval
from acfg.report.runs import Run, differences, earlier_settings

Row = dict[str, Any]
TOGETHER = "~ Settings that ran together are timed by their tokens, at the mean time of one. Run one alone to time it."
OLD_REPEATS = "Warning: questions repeat in {}, and its intervals are too narrow. `acfg grade` corrects them."
MOST_COLUMNS = 3  # beyond this many settings, each gets a line instead


class Strong(str):
    """A cell that is set in bold, where the format can."""

    is_strong = True


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    grouped: int = 0  # this many first columns may stand once, as a heading over the rows that share them
    numeric_from: int | None = None  # the first of the columns that are aligned to the right
    has_remarks: bool = False  # whether the last column is prose, which a terminal prints under its row

    def groups(self) -> Iterator[tuple[str, list[list[str]]]]:
        for shared, rows in groupby(self.rows, lambda row: row[: self.grouped]):
            words = [
                f"{name} {cell}" if is_figure(cell) and i else cell
                for i, (name, cell) in enumerate(zip(self.header, shared, strict=False))
            ]
            yield ", ".join(words), [row[self.grouped :] for row in rows]


def is_figure(text: str) -> bool:
    """Such as a score with its interval, which must stay on one line."""
    return bool(re.match(r"(seeds: )?[-+~]?\d", text))


def run_tables(run: Run, named: bool = False) -> list[Table]:
    """Tasks down, guidance across."""
    results, rates = run.results, rates_in(run.results["rows"])
    name = f"{run.name}, {results['model']['name']}" if named else results["model"]["name"]

    def describe(row: Row) -> list[str]:
        return [
            task_label(row),
            metric_label(row),
            f"{row['n']} of {row['total']}*" if row["subset"] else str(row["n"]),
        ]

    def score(row: Row) -> str:
        is_rate = (row["task"], metric_label(row)) in rates
        lines = [with_interval(is_rate, row["value"], row["low"], row["high"])]
        lines.append(", ".join(f"{row[kind]} {kind}" for kind in ("empty", "unparsed") if row[kind]))
        if row.get("cut_off"):
            lines.append(f"{row['cut_off']} wrong at full length")
        if seeds := [value for value in (row.get("by_seed") or {}).values() if value is not None]:
            ends = (with_interval(is_rate, end, None, None) for end in (min(seeds), max(seeds)))
            lines.append("seeds: {} to {}".format(*ends))
        if figure := paper.paper_figure(results, row):
            lines.append(f"paper: {figure}")
            if row["low"] is not None:
                is_inside = round(100 * row["low"], 1) <= figure <= round(100 * row["high"], 1)
                lines[-1] += f", {'inside' if is_inside else 'outside'} our interval"
        return "\n".join(filter(None, lines))

    # The settings that lost the tuning have their place in the grids.
    rows = [row for row in results["rows"] if not row.get("tuning_only")] or results["rows"]
    scores = _pivot(f"{name}: scores with 95% intervals", rows, ["task", "metric", "items"], describe, score)
    if any(row["subset"] for row in rows):
        scores.notes.append("* A subset of the benchmark: not comparable with figures for the whole of it.")
    if repeated := dict.fromkeys(row["task"] for row in rows if row.get("units", row["n"]) < row["n"]):
        scores.notes.append(
            f"Questions repeat in {', '.join(repeated)}. Each is one unit in intervals and comparisons."
        )
    shortened: dict[str, dict[int | None, int]] = {}
    for row in (row for row in rows if row.get("shortened")):
        shortened.setdefault(row["task"], {})[row["level"]] = row["shortened"]
    for task, levels in shortened.items():
        scores.notes.append(f"{task}: {sum(levels.values()):,} prompts lost their earliest examples, to fit the model.")
    if any(paper.paper_figure(results, row) for row in rows):
        scores.notes.append(paper.NOTE)
    ran = {(row["task"], row["guidance"], guidance_label(row)) for row in results["rows"]}
    if len({each[:2] for each in ran}) < len(ran):
        scores.notes.append(
            "These include the tuning items, so a grid's best is optimistic: report the held-out score."
        )
    if earlier := earlier_settings(run):
        scores.notes.append(
            f"{earlier} other settings ran in this folder before. A setting picked from them is optimistic."
        )
    if skipped := results.get("skipped"):
        scores.notes.append(f"Not run, since the data is gated and could not be had: {', '.join(skipped)}.")
    if ungraded := dict.fromkeys(row["task"] for row in results["ungraded"]):
        scores.notes.append(f"Not graded under every guidance: {', '.join(ungraded)}.")
    shown = {(row["task"], setting_label(row)) for row in rows}
    return [scores, _cost_table([cost for cost in results["costs"] if (cost["task"], setting_label(cost)) in shown])]


def _cost_table(costs: list[Row]) -> Table:
    rows = []
    for cost in costs:
        tokens = "" if cost.get("network_tokens") is None else f"{cost['network_tokens']:,}"
        speed = f"{'~' if cost['together'] else ''}{cost['tokens'] / max(cost['seconds'], 1e-9):,.1f}"
        rows.append([cost["task"], setting_label(cost), f"{cost['passes']:,}", tokens, speed])
    header = ["task", "guidance", "passes", "tokens through the network", "answer tokens a second"]
    notes = [TOGETHER] if any(cost["together"] for cost in costs) else []
    return Table("Cost of each setting alone", header, rows, notes, grouped=1)


def _pivot(
    title: str, rows: list[Row], header: list[str], describe: Callable[[Row], list[str]], cell: Callable[[Row], str]
) -> Table:
    columns = list(dict.fromkeys(map(setting_label, rows)))
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        lines.setdefault(tuple(describe(row)), {})[setting_label(row)] = cell(row)
    if len(columns) > MOST_COLUMNS:
        long = [[*line, name, text] for line, cells in lines.items() for name, text in cells.items()]
        return Table(title, [*header, "guidance", "result"], long, grouped=len(header))
    wide = [[*line, *(cells.get(name, "") for name in columns)] for line, cells in lines.items()]
    return Table(title, header + [name.replace(" ", "\n", 1) for name in columns], wide)


def difference_tables(runs: Sequence[Run]) -> list[Table]:
    def spelled(value: Any) -> str:
        return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    rows = [[name, *map(spelled, values)] for name, values in differences(runs).items()]
    return [Table("The runs differ in more than guidance", ["", *(run.name for run in runs)], rows)] if rows else []
