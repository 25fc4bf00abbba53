"""Writing to the terminal. Text from a model or a file is shown, never interpreted."""

import json
import re
import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

# Control characters but newline and tab, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def print_json(record: dict[str, Any]) -> None:
    line = json.dumps(record, ensure_ascii=False)
    print(re.sub(f"{_UNSAFE.pattern}|[\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line), flush=True)


def print_table(table: Table) -> None:
    """At its natural width, whatever the terminal's: a figure must never be cut short."""
    screen = console()
    screen.width = screen.measure(table, options=screen.options.update_width(10_000)).maximum
    screen.print(table)


def progress_bar() -> Progress:
    errors = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=errors,
        disable=not errors.is_terminal,
        redirect_stdout=sys.stdout.isatty(),  # results must still reach a file or pipe
        speed_estimate_period=3600,
    )
