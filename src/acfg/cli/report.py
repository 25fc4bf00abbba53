"""`acfg report`, and the part of it that ends `acfg eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from acfg.api import compare
from acfg.cli.options import LISTED, split
from acfg.cli.tables import print_table, print_text
from acfg.cli.terminal import note, visible
from acfg.report.cautions import cautions
from acfg.report.report import FORMATS, PLOT_FORMATS, Report, can_compare
from acfg.report.runs import read_runs
from acfg.report.tables import Table, run_tables
from acfg.settings import TUNE
from acfg.util.checks import check_choice

TUNE_HELP = f"The share of the items that choose among a grid's settings.  [default: the run's, or {TUNE}]"


def report(
    runs: Annotated[list[Path], Argument(help="Run folders. Later ones on a model are also compared with its first.")],
    format: Annotated[str, Option(help=f"What to print: terminal | {' | '.join(FORMATS)}")] = "terminal",
    out: Annotated[Path | None, Option(help="Where the report's files go.  [default: the first run]")] = None,
    plots: Annotated[list[str] | None, Option(help=f"Write the plots as {' | '.join(PLOT_FORMATS)}. {LISTED}")] = None,
    tune: Annotated[float | None, Option(help=TUNE_HELP)] = None,
    baseline: Annotated[str | None, Option(help="Compare all with this guidance, or printed label, alone.")] = None,
    across_models: Annotated[bool, Option("--across-models", help="Also compare each model with the first.")] = False,
) -> None:
    """Say whether guidance helped, and write the report as HTML, Markdown, LaTeX and CSV."""
    check_choice("format", format, ("terminal", *FORMATS))
    for each in (plot_formats := split("plots", plots or [])):
        check_choice("format of the plots", each, PLOT_FORMATS)
    made, folder = compare(*runs, baseline=baseline, tune=tune, across_models=across_models), out or runs[0]
    if format == "terminal":
        _print_report(made)
    else:
        print(visible(made.text(format).replace("\r\n", "\n")), end="")
    note(f"Written in {folder}: {', '.join(made.write(folder, plot_formats))}")


def print_run(folder: Path) -> None:
    """Raises, after printing the rest, if any task has no score."""
    (run,) = read_runs([folder])
    if run.results["rows"]:
        if can_compare():
            _print_report(Report([folder]))
        else:
            _print(cautions([run]), run_tables(run))
        note(f"For plots, flipped items, tables for a paper and CSV: acfg report {folder}")
    if faults := [f"{row['task']} ({row['guidance']}): {row['reason']}" for row in run.results["ungraded"]]:
        raise ValueError("not graded:\n  " + "\n  ".join(faults))


def _print_report(made: Report) -> None:
    _print([made.answer, *made.cautions], made.verdicts + made.scores)
    if made.comparisons:  # by now the first lines have scrolled away
        print_text(made.answer)


def _print(paragraphs: Sequence[str], tables: Sequence[Table]) -> None:
    for paragraph in paragraphs:
        print_text(paragraph)
        print()
    for table in tables:
        print_table(table)
