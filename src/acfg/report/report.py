"""Builds a report and writes its files."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acfg.evals.old_folders import OLD_REPEATS
from acfg.evals.records import GUIDANCE_KEYS
from acfg.evals.report_files import unedited_report_files, write_report_files
from acfg.report import formats, tables
from acfg.report.cautions import cautions
from acfg.report.pairing import find_baseline
from acfg.report.paper import paper_figure
from acfg.report.runs import StoredRun, read_cells, read_runs
from acfg.settings import TUNE, check_tune
from acfg.util.checks import check_choice, missing_extra

if TYPE_CHECKING:
    from acfg.report.grids import Grid
    from acfg.report.study import Comparison

FORMATS = ("markdown", "latex", "csv", "paper-markdown", "paper-latex")
PLOT_FORMATS = ("pdf", "svg")


def can_compare() -> bool:
    return all(map(find_spec, ("scipy", "matplotlib")))


def summary(run: StoredRun) -> tuple[list[tables.Table], list[str]]:
    """A run's tables, and the paragraphs before them. Verdicts are included if the `eval` extra is installed."""
    if not can_compare():
        return tables.run_tables(run), cautions([run])
    report = Report([run.path])
    return report.verdicts + report.scores, [report.answer, *report.cautions]


class Report:
    """What `acfg.compare` returns.

    `answer` is the headline, in words. `comparisons` is a list of dicts, as in report-comparisons.csv.
    `at_equal_cost` is such a list of the comparisons that decide at equal cost.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        tune: float | None = None,
        baseline: str | None = None,
        keep_alive: object = None,
        across_models: bool = False,
    ) -> None:
        if tune is not None:
            check_tune(tune)
        self.runs, self.keep_alive = read_runs(paths), keep_alive
        if not can_compare():
            raise missing_extra("comparing guidances", "SciPy and Matplotlib", "eval")
        from acfg.report import verdicts
        from acfg.report.study import Study

        cells = read_cells(self.runs)
        baselines = [] if baseline is None else find_baseline(baseline, cells)
        self.study = Study(cells, _tuning_fraction(self.runs, tune), baselines, across_models)
        given = {"--tune": tune, "--baseline": baseline}
        self.flags = [f"{name}={value}" for name, value in given.items() if value] + ["--across-models"] * across_models
        self.scores = [table for run in self.runs for table in tables.run_tables(run, named=len(self.runs) > 1)]
        if old := dict.fromkeys(cell.run.name for cell in cells if OLD_REPEATS in cell.flaws):
            self.scores[0].notes.append(OLD_REPEATS.format(", ".join(old)))
        self.verdicts = tables.difference_tables(self.runs) + verdicts.study_tables(self.study)
        self.headline = verdicts.headline(self.study)
        self.answer = " ".join(f"{': '.join(filter(None, sentence))}." for sentence in self.headline)
        self.cautions = verdicts.outdated_runs(self.study) + cautions(self.runs)
        self.models = list(dict.fromkeys(run.results["model"]["name"] for run in self.runs))
        at_equal_cost = {(c.contest, c.ours): c for c in self.study.at_equal_cost}
        self.comparisons = [
            _comparison_record(c, at_equal_cost.get((c.contest, c.ours)) if c.role == "baseline" else None)
            for c in self.study.comparisons
        ]
        self.at_equal_cost = [_comparison_record(c, c) for c in self.study.at_equal_cost]

    def __repr__(self) -> str:
        return formats.plain(self.verdicts, [self.answer, *self.cautions])

    def _repr_html_(self) -> str:
        return formats.html(self.verdicts, [self.answer, *self.cautions])

    def text(self, format: str = "markdown") -> str:
        """The report as `markdown` or `latex`, a paper's tables as `paper-markdown` or `paper-latex`, or the scores as
        `csv`."""
        check_choice("format", format, FORMATS)
        if format == "csv":
            return formats.spreadsheet(self._score_records())
        if format == "markdown":
            return formats.markdown(self.verdicts + self.scores, [self.answer, *self.cautions])
        if format == "latex":
            return formats.latex(self.verdicts + self.scores)
        for_paper = self._main_tables() + [grid.table() for grid in self._grids()]
        return formats.markdown(for_paper) if format == "paper-markdown" else formats.latex(for_paper)

    def write(self, folder: str | os.PathLike[str], plots: str | Sequence[str] = ()) -> list[str]:
        """Write the files of `acfg report`, and return their names. `plots` is `pdf`, `svg` or both."""
        from acfg.report.flips import flipped_items
        from acfg.report.page import report_page

        folder = Path(folder)
        comparisons = list(zip(self.study.comparisons, self.comparisons, strict=True))
        parts: dict[str, Any] = {
            "models": self.models,
            "answer": self.answer,
            "cautions": self.cautions,
            "grids": self._grids(),
        }
        main = self._main_tables()
        parts["findings"] = " ".join(f"{finding}." for finding, _ in self.headline if finding)
        parts["for_paper"] = {"LaTeX": formats.latex(main), "Markdown": formats.markdown(main)}
        texts = {
            "report.html": report_page(
                self.runs, self.study, self.flags, leading=main + self.verdicts, rest=self.scores, **parts
            ),
            "report.md": self.text("markdown"),
            "report.tex": self.text("latex"),
            "report-paper.md": self.text("paper-markdown"),
            "report-paper.tex": self.text("paper-latex"),
            "report.csv": self.text("csv"),
            "report-comparisons.csv": formats.spreadsheet(record for _, record in comparisons),
            "report-flipped.csv": formats.spreadsheet(
                {name: record[name] for name in ("task", "metric", "setting", "against")} | item
                for comparison, record in comparisons
                for item in flipped_items(comparison)
            ),
        }
        contents = self._plot_files(folder, [plots] if isinstance(plots, str) else plots)
        for name, text in texts.items():
            # Without a byte-order mark, Excel garbles non-ASCII text.
            encoding = "utf-8-sig" if name.endswith(".csv") and not text.isascii() else "utf-8"
            contents[name] = text.encode(encoding, errors="backslashreplace")
        write_report_files(folder, contents)
        return sorted(contents)

    def _main_tables(self) -> list[tables.Table]:
        from acfg.report.main_table import main_tables

        return main_tables(self.study)

    def _grids(self) -> list["Grid"]:
        from acfg.report.grids import build_grid

        return [build_grid(contest, grid) for contest, grid in self.study.grids]

    def _plot_files(self, folder: Path, asked: Sequence[str]) -> dict[str, bytes]:
        from acfg.report import curves, plots

        for format in asked:
            check_choice("format of the plots", format, PLOT_FORMATS)
        # Plots that are already in the folder are redrawn too, so that they match the new tables.
        existing = {path.suffix[1:] for path in unedited_report_files(folder)}
        panels = {
            "differences": plots.differences(self.study),
            "cost": curves.score_against_cost(self.study),
            "entropy": curves.perplexity_against_entropy(self.study),
        }
        return {
            f"report-{name}.{format}": plots.figure(plot_panels, format)
            for name, plot_panels in panels.items()
            for format in PLOT_FORMATS
            if plot_panels and format in (*asked, *existing)
        }

    def _score_records(self) -> Iterator[dict[str, Any]]:
        names = ("task", "level", "metric", "filter", *GUIDANCE_KEYS, "value", "low", "high", "n", "total", "subset")
        for run in self.runs:
            for row in run.results["rows"]:
                paper_score = paper_figure(run.results, row)
                yield {
                    "run": run.name,
                    **{name: row.get(name) for name in (*names, "empty", "unparsed")},
                    "paper": paper_score and round(paper_score / 100, 3),
                    "options": json.dumps(row["options"], ensure_ascii=False),
                    **{name: row.get(name) for name in ("units", "cut_off", "chance", "shortened", "tuning_only")},
                    **{name: row.get(name) and json.dumps(row[name]) for name in ("sampler", "by_seed")},
                    "method": row["method"],
                }


def _comparison_record(c: "Comparison", equal_cost: "Comparison | None") -> dict[str, Any]:
    return {
        "task": c.ours.task,
        "metric": c.metric,
        "setting": c.ours.label,
        "against": c.theirs.label,
        "held_out": bool(c.contest.tuning_items),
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
        "guidance": c.ours.guidance,
        "guidance_against": c.theirs.guidance,
        "network_tokens": c.ours.per_item("network_tokens"),
        "network_tokens_against": c.theirs.per_item("network_tokens"),
        "benchmark_items": c.ours.total,
        "difference_by_seed": json.dumps(c.by_seed) if c.by_seed else None,
        "equal_cost_against": equal_cost and equal_cost.theirs.label,
        **{
            f"equal_cost_{key}": equal_cost and getattr(equal_cost.result, key) for key in ("difference", "low", "high")
        },
        "equal_cost_p_corrected": equal_cost and equal_cost.p,
        "equal_cost_verdict": equal_cost and equal_cost.verdict,
        "method": str(c.ours.method),
        "method_against": str(c.theirs.method),
    }


def _tuning_fraction(runs: Sequence[StoredRun], asked: float | None) -> float:
    """The fraction of tuning items: the one asked for, or else the runs' own."""
    settings = [run.results["settings"] for run in runs]
    for run, own in zip(runs, settings, strict=True):
        share = own.get("tune", TUNE)
        if (own.get("tune_first") or own.get("tune_only")) and asked not in (None, share):
            raise ValueError(f"{run.name} was already tuned with tune={share}, so tune cannot be {asked}")
    return asked or next((own["tune"] for own in settings if "tune" in own), TUNE)
