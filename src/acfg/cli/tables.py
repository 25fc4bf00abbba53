"""Tables in the terminal, within 100 columns. Words wrap, and a figure is never cut."""

import textwrap
from itertools import zip_longest

from rich.cells import cell_len

from acfg.cli.terminal import console
from acfg.report.tables import Table, is_figure
from acfg.util.writing import visible

WIDTH = 100
GAP = "  "


def _width() -> int:
    screen = console()
    return min(screen.width, WIDTH) if screen.is_terminal else WIDTH


def print_text(text: str) -> None:
    print(textwrap.fill(visible(text), _width(), break_on_hyphens=False), flush=True)


def print_table(table: Table) -> None:
    header = _shown(table.header[table.grouped : -1 if table.has_remarks else None])
    groups = [(heading, list(map(_shown, rows))) for heading, rows in table.groups()]
    widths = _column_widths(header, [row[: len(header)] for _, rows in groups for row in rows])
    if table.title:
        print_text(table.title)
    if widths:
        _print_row(header, widths)
        print("─" * (sum(widths) + len(GAP) * (len(widths) - 1)))
    for heading, rows in groups:
        if heading:
            print_text(f"{heading}:")
        for row in rows:
            if widths:
                _print_row(row[: len(header)], widths)
            else:
                print(_paragraph(header, row[: len(header)]))
            if table.has_remarks and row[-1]:
                print_text(f"    {row[-1]}")
    if table.title:
        for note in table.notes:
            print_text(note)
        print(flush=True)


def _shown(row: list[str]) -> list[str]:
    return [visible(cell).expandtabs(1) for cell in row]


def _column_widths(header: list[str], rows: list[list[str]]) -> list[int] | None:
    """The widest column of words gives way first. None if the table does not fit even so."""
    widths, least = [], []
    for name, *cells in zip(header, *rows, strict=True):
        lines = [line for cell in cells for line in cell.split("\n")]
        whole = [part for line in lines for part in ([line] if is_figure(line) else line.split())]
        widths.append(max(map(cell_len, [*lines, *name.split("\n")])))
        least.append(max(map(cell_len, ["", *whole, *name.split()])))
    room = _width() - len(GAP) * (len(widths) - 1)
    while sum(widths) > room:
        spare = [i for i, width in enumerate(widths) if width > least[i]]
        if not spare:
            return None
        widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _print_row(row: list[str], widths: list[int]) -> None:
    cells = [
        [part for line in cell.split("\n") for part in _wrapped(line, width)]
        for cell, width in zip(row, widths, strict=True)
    ]
    for parts in zip_longest(*cells, fillvalue=""):
        print(
            GAP.join(part + " " * (width - cell_len(part)) for part, width in zip(parts, widths, strict=True)).rstrip()
        )


def _wrapped(line: str, width: int) -> list[str]:
    return [line] if cell_len(line) <= width else textwrap.wrap(line, width, break_on_hyphens=False)


def _paragraph(header: list[str], row: list[str]) -> str:
    # A zero stands for each space within a cell, so that lines break only between cells.
    cells = ["\0".join(f"{name}: {cell}".split()) for name, cell in zip(header, row, strict=True) if cell]
    return textwrap.fill("   ".join(cells), _width(), subsequent_indent="    ", break_on_hyphens=False).replace(
        "\0", " "
    )
