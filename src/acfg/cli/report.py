"""`acfg report`, and the shorter report that `acfg eval` prints at its end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from acfg.api import compare
from acfg.cli.options import LIST_HELP, TUNE_HELP, split
from acfg.cli.terminal import note, print_table, print_text, visible
from acfg.errors import check_choice
from acfg.report.report import FORMATS, PLOT_FORMATS, Report, can_compare
from acfg.report.runs import read_runs
from acfg.report.scores import cautions, run_tables
from acfg.report.tables import Table
from acfg.settings import TUNE

RUNS_HELP = "Run folders. If several use the same model, each is also compared with the first of them."
BASELINE_HELP = "Compare every setting only with this one: a guidance's name, or a label from the report."


def report(
    runs: Annotated[list[Path], Argument(help=RUNS_HELP)],
    format: Annotated[str, Option(help=f"What to print: terminal | {' | '.join(FORMATS)}")] = "terminal",
    out: Annotated[Path | None, Option(help="The folder for the report's files.  [default: the first run]")] = None,
    plots: Annotated[
        list[str] | None, Option(help=f"Also save the plots: {' | '.join(PLOT_FORMATS)}. {LIST_HELP}")
    ] = None,
    tune: Annotated[float | None, Option(help=f"{TUNE_HELP}  [default: the run's, or {TUNE}]")] = None,
    baseline: Annotated[str | None, Option(help=BASELINE_HELP)] = None,
    across_models: Annotated[bool, Option("--across-models", help="Also compare each model with the first.")] = False,
) -> None:
    """Say whether guidance helped, and write the report as HTML, Markdown, LaTeX and CSV."""
    check_choice("format", format, ("terminal", *FORMATS))
    for each in (plot_formats := split("plots", plots or [])):
        check_choice("format of the plots", each, PLOT_FORMATS)
    result, folder = compare(*runs, baseline=baseline, tune=tune, across_models=across_models), out or runs[0]
    if format == "terminal":
        _print_report(result)
    else:
        print(visible(result.text(format).replace("\r\n", "\n")), end="")
    note(f"Written in {folder}: {', '.join(result.write(folder, plot_formats))}")


def print_run(folder: Path) -> None:
    """Print a run's results. If some task could not be graded, raise an error afterwards."""
    (run,) = read_runs([folder])
    if run.results["rows"]:
        if can_compare():
            _print_report(Report([folder]))
        else:
            _print(cautions([run]), run_tables(run))
        note(f"For plots, flipped items, tables for a paper and CSV: acfg report {folder}")
    if failures := [f"{row['task']} ({row['guidance']}): {row['reason']}" for row in run.results["ungraded"]]:
        raise ValueError("not graded:\n  " + "\n  ".join(failures))


def _print_report(result: Report) -> None:
    _print([result.answer, *result.cautions], result.verdicts + result.scores)
    if result.comparisons:  # repeat the headline, which has scrolled out of view
        print_text(result.answer)


def _print(paragraphs: Sequence[str], tables: Sequence[Table]) -> None:
    for paragraph in paragraphs:
        print_text(paragraph)
        print()
    for table in tables:
        print_table(table)
