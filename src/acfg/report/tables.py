"""The Table class, and the tables of a run's scores and costs. Cells are text, so that any format can render them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from acfg.evals.labels import (
    arm_title,
    as_text,
    format_score,
    metric_label,
    percent_metrics,
    task_label,
)
from acfg.report import paper
from acfg.report.runs import StoredRun, count_earlier_settings, differences

Row = dict[str, Any]
SHARED_TIMING_NOTE = (
    "~ Estimated from token counts, because these settings ran together. To time a setting, run it alone."
)
MAX_SETTING_COLUMNS = 3  # with more settings, each gets a row instead of a column


class Bold(str):
    """A cell that is bold in the formats that support it."""

    is_bold = True


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    grouped: int = 0  # this many leading columns may be shown as a heading above the rows that share them
    numeric_from: int | None = None  # the first right-aligned column
    has_remarks: bool = False  # whether the last column is prose, which a terminal prints under its row

    def groups(self) -> Iterator[tuple[str, list[list[str]]]]:
        """Group the rows by their first `grouped` cells. Yield a heading made of those cells, and the other cells."""
        for shared, rows in groupby(self.rows, lambda row: row[: self.grouped]):
            words = [
                f"{cell} {name}" if is_number(cell) and i else cell
                for i, (name, cell) in enumerate(zip(self.header, shared, strict=False))
            ]
            yield ", ".join(words), [row[self.grouped :] for row in rows]


def is_number(text: str) -> bool:
    """Whether a cell is a number, possibly with an interval. Such cells are never wrapped."""
    return bool(re.match(r"(seeds: )?[-+~]?\d", text))


def run_tables(run: StoredRun, named: bool = False) -> list[Table]:
    """A run's table of scores (a row for each task, a column for each setting) and its table of costs."""
    results, rates = run.results, percent_metrics(run.results["rows"])
    name = f"{run.name}, {results['model']['name']}" if named else results["model"]["name"]

    titles = {name: arm_title(arm) for name, arm in run.arms.items()}

    def describe(row: Row) -> list[str]:
        return [
            task_label(row),
            metric_label(row),
            f"{row['n']} of {row['total']}*" if row["subset"] else str(row["n"]),
        ]

    def score(row: Row) -> str:
        is_rate = (row["task"], metric_label(row)) in rates
        lines = [format_score(is_rate, row["value"], row["low"], row["high"])]
        lines.append(", ".join(f"{row[kind]} {kind}" for kind in ("empty", "unparsed") if row[kind]))
        if row.get("cut_off"):
            lines.append(f"{row['cut_off']} wrong at full length")
        if seeds := [value for value in (row.get("by_seed") or {}).values() if value is not None]:
            ends = (format_score(is_rate, end) for end in (min(seeds), max(seeds)))
            lines.append("seeds: {} to {}".format(*ends))
        if paper_score := paper.paper_figure(results, row):
            lines.append(f"paper: {paper_score}")
            if row["low"] is not None:
                is_inside = round(100 * row["low"], 1) <= paper_score <= round(100 * row["high"], 1)
                lines[-1] += f", {'inside' if is_inside else 'outside'} our interval"
        return "\n".join(filter(None, lines))

    # Settings that ran only on the tuning items are shown in the grids instead.
    rows = [row for row in results["rows"] if not row.get("tuning_only")] or results["rows"]
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        lines.setdefault(tuple(describe(row)), {})[titles[row["arm"]]] = score(row)
    scores = _pivot(f"{name}: scores with 95% intervals", ["task", "metric", "items"], lines)
    if any(row["subset"] for row in rows):
        scores.notes.append("* A subset of the benchmark: not comparable with scores on the full benchmark.")
    if any(row.get("cut_off") for row in rows):
        scores.notes.append(
            "Wrong at full length: wrong answers that used the whole answer length, and may be cut off."
        )
    if repeated := dict.fromkeys(row["task"] for row in rows if row.get("units", row["n"]) < row["n"]):
        scores.notes.append(f"Questions repeat in {', '.join(repeated)}. Intervals and tests count each question once.")
    shortened: dict[str, dict[int | None, int]] = {}
    for row in (row for row in rows if row.get("shortened")):
        shortened.setdefault(row["task"], {})[row["level"]] = row["shortened"]
    for task, levels in shortened.items():
        scores.notes.append(f"{task}: {sum(levels.values()):,} prompts lost their earliest examples, to fit the model.")
    if any(paper.paper_figure(results, row) for row in rows):
        scores.notes.append(paper.NOTE)
    for task, columns in {part["task"]: part["unused"] for part in results["tasks"] if "unused" in part}.items():
        scores.notes.append(f"{task}: the model was not shown the columns {', '.join(columns)}.")
    ran = {(row["task"], row["method"], row["arm"]) for row in results["rows"]}
    if len({each[:2] for each in ran}) < len(ran):
        scores.notes.append("These include the tuning items, so the best score is optimistic. Report the test score.")
    if earlier := count_earlier_settings(run):
        settings = "setting" if earlier == 1 else "settings"
        scores.notes.append(
            f"{earlier} other {settings} ran in this folder before. If you chose among them, the score is optimistic."
        )
    if skipped := results.get("skipped"):
        scores.notes.append(f"Not run, since the data is gated and could not be downloaded: {', '.join(skipped)}.")
    if ungraded := dict.fromkeys(row["task"] for row in results["ungraded"]):
        scores.notes.append(f"Not graded under every guidance: {', '.join(ungraded)}.")
    if any(row["metric"] == "gen_ppl" for row in rows):
        scores.notes.append(
            "gen_ppl depends on the judge, the prompts and the length: do not compare it with a paper's."
        )
    shown = {row["arm"] for row in rows}
    return [scores, _cost_table([cost for cost in results["costs"] if cost["arm"] in shown], titles)]


def _cost_table(costs: list[Row], titles: dict[str, str]) -> Table:
    rows = []
    for cost in costs:
        tokens = "" if cost.get("network_tokens") is None else f"{cost['network_tokens']:,}"
        speed = f"{'~' if cost['together'] else ''}{cost['tokens'] / max(cost['seconds'], 1e-9):,.1f}"
        rows.append([cost["task"], titles[cost["arm"]], f"{cost['passes']:,}", tokens, speed])
    header = ["task", "setting", "function evaluations", "tokens through the network", "answer tokens a second"]
    notes = [SHARED_TIMING_NOTE] if any(cost["together"] for cost in costs) else []
    return Table("Cost of each setting, if run alone", header, rows, notes, grouped=1)


def _pivot(title: str, header: list[str], lines: dict[tuple[str, ...], dict[str, str]]) -> Table:
    """A table with a column for each setting, or with a row for each if there are many settings."""
    columns = list(dict.fromkeys(name for cells in lines.values() for name in cells))
    if len(columns) > MAX_SETTING_COLUMNS:
        long = [[*line, name, text] for line, cells in lines.items() for name, text in cells.items()]
        return Table(title, [*header, "setting", "result"], long, grouped=len(header))
    wide = [[*line, *(cells.get(name, "") for name in columns)] for line, cells in lines.items()]
    return Table(title, header + [name.replace(" ", "\n", 1) for name in columns], wide)


def difference_tables(runs: Sequence[StoredRun]) -> list[Table]:
    rows = [
        [name, *("-" if value is None else as_text(value) for value in values)]
        for name, values in differences(runs).items()
    ]
    return [Table("The runs differ in more than guidance", ["", *(run.name for run in runs)], rows)] if rows else []
