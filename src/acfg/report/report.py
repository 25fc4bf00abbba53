"""Builds a report and writes its files."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from acfg.errors import check_choice, check_tune, missing_extra
from acfg.evals.arms import sampler_label
from acfg.evals.config_export import config_text
from acfg.evals.old_folders import OLD_REPEATS
from acfg.evals.records import GUIDANCE_KEYS, Record
from acfg.evals.store import unedited_report_files, write_report_files
from acfg.pages import render
from acfg.report import verdicts
from acfg.report.flips import flipped_items
from acfg.report.paper_tables import build_grid, main_tables
from acfg.report.runs import StoredRun, read_cells, read_runs
from acfg.report.scores import cautions, difference_tables, paper_figure, run_tables
from acfg.report.study import Comparison, Study, find_baseline
from acfg.report.tables import Table, is_number, latex, markdown, plain, spreadsheet
from acfg.settings import TUNE

FORMATS = ("markdown", "latex", "csv", "paper-markdown", "paper-latex")
PLOT_FORMATS = ("pdf", "svg")
MAX_FLIPS = 10  # won items that the page shows for each comparison, and as many lost items


def can_compare() -> bool:
    return all(map(find_spec, ("scipy", "matplotlib")))


def summary(run: StoredRun, is_printed: bool = False) -> list[Table | str]:
    """A run's paragraphs and tables. Verdicts are included if the `eval` extra is installed."""
    return Report([run.path]).in_full(is_printed) if can_compare() else [*cautions([run]), *run_tables(run)]


class Report:
    """What `acfg.compare` returns.

    `answer` is the headline, in words. `comparisons` is a list of dicts, as in report-comparisons.csv.
    `at_equal_cost` is such a list of the comparisons that decide at equal cost.
    """

    _runs: object = None  # keeps temporary run folders from being deleted

    def __init__(
        self, paths: Sequence[Path], tune: float | None = None, baseline: str | None = None, across_models: bool = False
    ) -> None:
        if tune is not None:
            check_tune(tune)
        self.runs = read_runs(paths)
        if not can_compare():
            raise missing_extra("comparing guidances", "SciPy and Matplotlib", "eval")
        cells = read_cells(self.runs)
        baselines = [] if baseline is None else find_baseline(baseline, cells)
        self.study = Study(cells, _tuning_fraction(self.runs, tune), baselines, across_models)
        given = {"--tune": tune, "--baseline": baseline}
        self.flags = [f"{name}={value}" for name, value in given.items() if value] + ["--across-models"] * across_models
        self.scores = [table for run in self.runs for table in run_tables(run, named=len(self.runs) > 1)]
        if old := dict.fromkeys(cell.run.name for cell in cells if OLD_REPEATS in cell.flaws):
            self.scores[0].notes.append(OLD_REPEATS.format(", ".join(old)))
        self.verdicts = difference_tables(self.runs) + verdicts.study_tables(self.study)
        headline = verdicts.headline(self.study)
        self.answer = " ".join(f"{': '.join(filter(None, sentence))}." for sentence in headline)
        self.findings = " ".join(f"{finding}." for finding, _ in headline if finding)  # the answer without its details
        self.cautions = verdicts.outdated_runs(self.study) + cautions(self.runs)
        at_equal_cost = {(c.contest, c.ours): c for c in self.study.at_equal_cost}
        self.comparisons = [
            _comparison_record(c, at_equal_cost.get((c.contest, c.ours)) if c.role == "baseline" else None)
            for c in self.study.comparisons
        ]
        self.at_equal_cost = [_comparison_record(c, c) for c in self.study.at_equal_cost]

    def __repr__(self) -> str:
        return plain([self.answer, *self.cautions, *self.verdicts])

    def _repr_html_(self) -> str:
        return render("tables.html", parts=[self.answer, *self.cautions, *self.verdicts])

    def in_full(self, is_printed: bool = True) -> list[Table | str]:
        closing = [self.answer] if self.comparisons and is_printed else []  # by then it has scrolled out of view
        return [self.answer, *self.cautions, *self.verdicts, *self.scores, *closing]

    def text(self, format: str = "markdown") -> str:
        """The report as `markdown` or `latex`, a paper's tables as `paper-markdown` or `paper-latex`, or the scores as
        `csv`."""
        check_choice("format", format, FORMATS)
        if format == "csv":
            return spreadsheet(self._score_records())
        if format == "markdown":
            return markdown(self.verdicts + self.scores, [self.answer, *self.cautions])
        if format == "latex":
            return latex(self.verdicts + self.scores)
        for_paper = main_tables(self.study) + [build_grid(*each).table() for each in self.study.grids]
        return markdown(for_paper) if format == "paper-markdown" else latex(for_paper)

    def write(self, folder: str | os.PathLike[str], plots: str | Sequence[str] = ()) -> list[str]:
        """Write the files of `acfg report`, and return their names. `plots` is `pdf`, `svg` or both."""
        from acfg.report import plots as drawing  # this needs Matplotlib

        folder, asked = Path(folder), [plots] if isinstance(plots, str) else list(plots)
        for format in asked:
            check_choice("format of the plots", format, PLOT_FORMATS)
        # Plots that are already in the folder are redrawn too, so that they match the new tables.
        asked += [path.suffix[1:] for path in unedited_report_files(folder)]
        panels = {
            "differences": drawing.differences(self.study),
            "cost": drawing.score_against_cost(self.study),
            "entropy": drawing.perplexity_against_entropy(self.study),
        }
        contents = {}
        for name, format in product(panels, PLOT_FORMATS):
            if panels[name] and format in asked:
                contents[f"report-{name}.{format}"] = drawing.figure(panels[name], format)
        panels["levels"] = drawing.levels(self.study)
        texts = {
            "report.html": self._page({name: list(map(drawing.data_url, own)) for name, own in panels.items()}),
            "report.md": self.text("markdown"),
            "report.tex": self.text("latex"),
            "report-paper.md": self.text("paper-markdown"),
            "report-paper.tex": self.text("paper-latex"),
            "report.csv": self.text("csv"),
            "report-comparisons.csv": spreadsheet(self.comparisons),
            "report-flipped.csv": spreadsheet(
                {name: record[name] for name in ("task", "metric", "setting", "against")} | item
                for comparison, record in zip(self.study.comparisons, self.comparisons, strict=True)
                for item in flipped_items(comparison)
            ),
        }
        for name, text in texts.items():
            # Without a byte-order mark, Excel garbles non-ASCII text.
            encoding = "utf-8-sig" if name.endswith(".csv") and not text.isascii() else "utf-8"
            contents[name] = text.encode(encoding, errors="backslashreplace")
        write_report_files(folder, contents)
        return sorted(contents)

    def _page(self, images: dict[str, list[str]]) -> str:
        """report.html: the tables of the other formats, plus plots, flipped items and how to repeat the run."""
        names = [run.path.resolve().name for run in self.runs]  # labels, and so a baseline's, may hold these
        folders = [f"again/{name}" + (f"-{i}" if names.count(name) > 1 else "") for i, name in enumerate(names, 1)]
        main = main_tables(self.study)
        return render(
            "report.html",
            **{name: getattr(self, name) for name in ("runs", "findings", "answer", "cautions", "verdicts", "scores")},
            images=images,
            main=main,
            for_paper={"LaTeX": latex(main), "Markdown": markdown(main)},
            grids=[build_grid(*each) for each in self.study.grids],
            flips=[(c, list(flipped_items(c, MAX_FLIPS))) for c in self.study.comparisons],
            repeats=list(map(_how_to_repeat, self.runs, folders)),
            command=shlex.join(["acfg", "report", *folders, *self.flags]),
            shown=MAX_FLIPS,
            is_number=is_number,
        )

    def _score_records(self) -> Iterator[Record]:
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


def _comparison_record(c: Comparison, equal_cost: Comparison | None) -> Record:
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
        "equal_cost_difference": equal_cost and equal_cost.result.difference,
        "equal_cost_low": equal_cost and equal_cost.result.low,
        "equal_cost_high": equal_cost and equal_cost.result.high,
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


def _how_to_repeat(run: StoredRun, folder: str) -> Record:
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
