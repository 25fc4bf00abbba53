"""Prints tables in the terminal, within 100 columns.

rich lays out the rows. The column widths are chosen here, because rich would cut words and numbers to fit, and has no
rows that span all columns, which group headings and remarks need.
"""

import textwrap

from rich.cells import cell_len
from rich.padding import Padding
from rich.table import Column
from rich.table import Table as RichTable

from acfg.cli.terminal import console
from acfg.report.tables import Table, is_number
from acfg.util.writing import visible

WIDTH = 100
GAP = 2  # spaces between columns


def _width() -> int:
    screen = console()
    return min(screen.width, WIDTH) if screen.is_terminal else WIDTH


def print_text(text: str) -> None:
    print(textwrap.fill(visible(text), _width(), break_on_hyphens=False), flush=True)


def print_table(table: Table) -> None:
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
    grid = RichTable.grid(*(Column(width=width + GAP) for width in widths))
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
