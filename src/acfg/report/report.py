"""Puts a report together, and writes its files."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from acfg.evals.records import GUIDANCE_KEYS
from acfg.evals.report_files import write_report_files
from acfg.report import formats, tables
from acfg.report.labels import guidance_label, metric_label
from acfg.report.paper import paper_figure
from acfg.report.runs import Run, read_cells, read_runs
from acfg.settings import TUNE
from acfg.util.checks import check_choice, check_number, missing_extra


def can_compare() -> bool:
    return all(map(find_spec, ("scipy", "matplotlib")))


def summary_tables(run: Run) -> list[tables.Table]:
    """What an evaluation ends with: its scores, and its verdicts if the `eval` extra is there."""
    return tables.run_tables(run) + (Report([run.path]).verdicts if can_compare() else [])


class Report:
    """What `acfg.compare` returns. `comparisons`, `text` and `write` are public."""

    def __init__(
        self, paths: Sequence[Path], tune: float | None = None, baseline: str | None = None, keep_alive: object = None
    ) -> None:
        tune = tune or TUNE
        check_number("tune", tune, low=0.01, high=0.99)
        self.runs, self.keep_alive = read_runs(paths), keep_alive
        if not can_compare():
            raise missing_extra("comparing guidances", "SciPy and Matplotlib", "eval")
        from acfg.report.study import Study

        self.cells = read_cells(self.runs)
        names = list(dict.fromkeys(cell.guidance["guidance"] for cell in self.cells))
        if fixed := [cell for cell in self.cells if guidance_label(cell.guidance) == baseline]:
            baseline = fixed[0].guidance["guidance"]  # at this one setting, so its others are left out
            self.cells = [cell for cell in self.cells if cell in fixed or cell.guidance["guidance"] != baseline]
        elif baseline is not None:
            baseline = baseline.rpartition(":")[2]  # as `--guidance` named it
            check_choice("baseline", baseline, [*names, *dict.fromkeys(cell.label for cell in self.cells)])
        rows = {(row["task"], metric_label(row)): row for run in self.runs for row in run.results["rows"]}
        self.study = Study(
            self.cells, tune, [key for key, row in rows.items() if not row["higher_is_better"]], baseline
        )
        self.study.skipped += [
            f"{task}, {metric}: it is no mean over items"
            for (task, metric), row in rows.items()
            if not row["is_mean"] and sum(cell.task == task for cell in self.cells) > 1
        ]
        self.scores = [table for run in self.runs for table in tables.run_tables(run, named=len(self.runs) > 1)]
        if old := dict.fromkeys(cell.run.name for cell in self.cells if cell.has_old_repeats):
            self.scores[0].notes.append(tables.OLD_REPEATS.format(", ".join(old)))
        self.verdicts = tables.difference_tables(self.runs) + tables.study_tables(self.study)
        self.comparisons = list(self._comparison_records())

    def __repr__(self) -> str:
        return formats.plain(self.verdicts) or "Nothing to compare: the runs hold one guidance."

    def _repr_html_(self) -> str | None:
        return formats.html(self.verdicts) if self.verdicts else None

    def text(self, format: str = "markdown") -> str:
        """The tables as `markdown` or `latex`, or the scores as `csv`."""
        check_choice("format", format, ("markdown", "latex", "csv"))
        if format == "csv":
            return formats.spreadsheet(self._score_records())
        return {"markdown": formats.markdown, "latex": formats.latex}[format](self.scores + self.verdicts)

    def write(self, folder: str | os.PathLike[str]) -> list[str]:
        """Write the files that `acfg report` does, and return their names."""
        from acfg.report.page import flipped_items, report_page

        folder = Path(folder)
        comparisons = list(zip(self.study.comparisons, self.comparisons, strict=True))
        contents = {
            "report.html": report_page(self.runs, self.cells, self.study, self.verdicts, self.scores),
            "report.md": self.text("markdown"),
            "report.tex": self.text("latex"),
            "report.csv": self.text("csv"),
            "report-comparisons.csv": formats.spreadsheet(record for _, record in comparisons),
            "report-flipped.csv": formats.spreadsheet(
                {name: record[name] for name in ("task", "metric", "setting", "against")} | item
                for comparison, record in comparisons
                for item in flipped_items(comparison)
            ),
        }
        # Without a byte-order mark, Excel garbles whatever is not ASCII.
        marked = {
            name: "\ufeff" + text for name, text in contents.items() if name.endswith(".csv") and not text.isascii()
        }
        write_report_files(folder, contents | marked)
        return list(contents)

    def _score_records(self) -> Iterator[dict[str, Any]]:
        names = ("task", "level", "metric", "filter", *GUIDANCE_KEYS, "value", "low", "high", "n", "total", "subset")
        for run in self.runs:
            for row in run.results["rows"]:
                figure = paper_figure(run.results, row)
                record = {name: row.get(name) for name in (*names, "empty", "unparsed")}
                yield (
                    {"run": run.name}
                    | record
                    | {
                        "paper": figure and round(figure / 100, 3),
                        "options": json.dumps(row["options"], ensure_ascii=False),
                        "units": row.get("units"),
                        "cut_off": row.get("cut_off"),
                    }
                )

    def _comparison_records(self) -> Iterator[dict[str, Any]]:
        for c in self.study.comparisons:
            yield {
                "task": c.ours.task,
                "metric": c.metric,
                "setting": c.ours.label,
                "against": c.theirs.label,
                "held_out": c.held_out,
                **dict(zip(("score", "score_against"), c.means, strict=True)),
                **{name: getattr(c.result, name) for name in ("n", "difference", "low", "high", "test", "p")},
                "p_corrected": c.p,
                "won": len(c.flipped(won=True)),
                "lost": len(c.flipped(won=False)),
                "passes": c.ours.per_item("passes"),
                "passes_against": c.theirs.per_item("passes"),
                "seconds": c.ours.per_item("seconds"),
                "seconds_against": c.theirs.per_item("seconds"),
                "verdict": c.verdict,
                "items_needed": c.items_needed,
                "guidance": c.ours.guidance["guidance"],
                "guidance_against": c.theirs.guidance["guidance"],
            }
