"""Writes notes, JSON, tables and live answers. Control characters in text from a model or a file are escaped."""

import contextlib
import importlib
import json
import re
import sys
import textwrap
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from traceback import TracebackException
from typing import Any

from rich import table as rich_table
from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

import acfg
from acfg.errors import GuidanceError, SamplerError
from acfg.report.tables import Table, is_number
from acfg.util.ranks import is_lead
from acfg.util.rows import to_json_value
from acfg.util.writing import UNSAFE, visible

WIDTH = 100
GAP = 2  # spaces between columns
MASK = "░"


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    """Print a message, if there is one, on standard error. Under torchrun, only rank 0 prints."""
    if text and is_lead():
        print(visible(text), file=sys.stderr, flush=True)


def print_user_traceback(error: BaseException) -> None:
    """Print the traceback of an error in a user's guidance or sampler, without acfg's own frames."""
    if not isinstance(error, GuidanceError | SamplerError) or error.__cause__ is None:
        return
    internal_paths = (str(Path(__file__).parents[1]), contextlib.__file__, importlib.__file__, "<frozen")
    report = TracebackException.from_exception(error.__cause__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(internal_paths)]
    if not report.stack and isinstance(error, SamplerError):
        return  # the error's message already names the line
    print(visible("".join(report.format(chain=False))), end="", file=sys.stderr, flush=True)


def print_json(record: dict[str, Any]) -> None:
    print(json_line(record), flush=True)


def json_line(record: dict[str, Any]) -> str:
    """Format a record as one line of JSON. NaN and infinity become null."""
    line = json.dumps(to_json_value(record), ensure_ascii=False, allow_nan=False)
    return re.sub(f"{UNSAFE.pattern}|[\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)


def _width() -> int:
    screen = console()
    return min(screen.width, WIDTH) if screen.is_terminal else WIDTH


def print_text(text: str) -> None:
    print(textwrap.fill(visible(text), _width(), break_on_hyphens=False), flush=True)


def print_table(table: Table) -> None:
    """rich lays out only the rows: it would cut words and numbers to fit, and has no rows that span all columns."""
    header = _escape_cells(table.header[table.grouped : -1 if table.has_remarks else None])
    groups = [(heading, list(map(_escape_cells, rows))) for heading, rows in table.groups()]
    widths = _column_widths(header, [row[: len(header)] for _, rows in groups for row in rows])
    if table.title:
        print_text(table.title)
    if widths:
        _print_row(header, widths)
        print("─" * (sum(widths) + GAP * (len(widths) - 1)))
    for heading, rows in groups:
        if heading:
            print_text(f"{heading}:")
        for row in rows:
            if widths:
                _print_row(row[: len(header)], widths)
            else:
                print(_format_as_paragraph(header, row[: len(header)]))
            if table.has_remarks and row[-1]:
                print_text(f"    {row[-1]}")
    if table.title:
        for note in table.notes:
            print_text(note)
        print(flush=True)


def _escape_cells(row: list[str]) -> list[str]:
    return [visible(cell).expandtabs(1) for cell in row]


def _column_widths(header: list[str], rows: list[list[str]]) -> list[int] | None:
    """Narrow the widest columns until the table fits. None if that would split a word or a number."""
    widths, min_widths = [], []
    for name, *cells in zip(header, *rows, strict=True):
        lines = [line for cell in cells for line in cell.split("\n")]
        unbreakable = [part for line in lines for part in ([line] if is_number(line) else line.split())]
        widths.append(max(map(cell_len, [*lines, *name.split("\n")])))
        min_widths.append(max(map(cell_len, ["", *unbreakable, *name.split()])))
    room = _width() - GAP * (len(widths) - 1)
    while sum(widths) > room:
        shrinkable = [i for i, width in enumerate(widths) if width > min_widths[i]]
        if not shrinkable:
            return None
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _print_row(row: list[str], widths: list[int]) -> None:
    grid = rich_table.Table.grid(*(rich_table.Column(width=width + GAP) for width in widths))
    grid.add_row(*(Padding(cell, (0, GAP, 0, 0)) for cell in row))
    screen = console()
    for line in screen.render_lines(grid, screen.options.update_width(WIDTH + GAP)):
        print("".join(segment.text for segment in line).rstrip())


def _format_as_paragraph(header: list[str], row: list[str]) -> str:
    """Format a row as `name: value` pairs, for a terminal that is too narrow for the table."""
    # NUL replaces each space within a cell, so that lines break only between cells.
    cells = ["\0".join(f"{name}: {cell}".split()) for name, cell in zip(header, row, strict=True) if cell]
    text = textwrap.fill("   ".join(cells), _width(), subsequent_indent="    ", break_on_hyphens=False)
    return text.replace("\0", " ")


class LiveAnswer:
    def __init__(self, model: "acfg.Model", prefix: str = "") -> None:
        self.model, self.prefix = model, Text.assemble((visible(prefix), "dim"))
        self.text = ""  # the part of the answer that will not change any more

    def watch(self, steps: Iterable["acfg.Step"]) -> "acfg.Generation | None":
        """Redraw the answer after the dimmed prefix at every step. The final text stays, even after Ctrl-C."""
        screen, result = console(), None
        display = Live(console=screen, transient=True, auto_refresh=False)
        try:
            with display if screen.is_terminal else contextlib.nullcontext():
                for step in steps:
                    self.text, result = step.text, step.result
                    if screen.is_terminal:
                        display.update(self._draw(step), refresh=True)
        finally:
            screen.print(self.prefix + visible(self.text), soft_wrap=True)
        return result

    def _draw(self, step: "acfg.Step") -> Text:
        styles = dict.fromkeys(step.revealed, "bold green")
        styles |= {i: "dim" for i, token in enumerate(step.ids) if token == self.model.mask_id}
        drawing = self.prefix.copy()
        for style, indices in groupby(range(len(step.ids)), styles.get):
            ids = [step.ids[i] for i in indices]
            text = f" {MASK}" * len(ids) if style == "dim" else self.model.tokenizer.decode(ids)
            drawing.append(visible(text), style)
        return drawing
