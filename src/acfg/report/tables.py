"""A table of texts, and its forms as plain text, HTML, Markdown, LaTeX and CSV. Each escapes its special characters."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from acfg.evals.tasks.task import RATE_NAMES, metric_label
from acfg.util.writing import visible

WIDTH, GAP = 100, 2  # of plain text, and between its columns
# The special characters of GitHub's Markdown. An underscore inside a word and a bracket outside a link are harmless.
MARKDOWN_SPECIAL = re.compile(r"[\\`*<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]")
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"$^{\dagger}$",
    "↑": r"$^{\uparrow}$",
    "↓": r"$^{\downarrow}$",
    "×": r"$\times$",  # noqa: RUF001
}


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

    @property
    def alignment(self) -> str:
        """For each column, l or r."""
        return ("l" * (self.numeric_from or len(self.header))).ljust(len(self.header), "r")

    def groups(self) -> Iterator[tuple[str, list[list[str]]]]:
        """Group the rows by their first `grouped` cells. Yield a heading made of those cells, and the other cells."""
        for shared, rows in groupby(self.rows, lambda row: row[: self.grouped]):
            words = [f"{cell} {self.header[i]}" if i and is_number(cell) else cell for i, cell in enumerate(shared)]
            yield ", ".join(words), [row[self.grouped :] for row in rows]


def is_number(text: str) -> bool:
    """Whether a cell is a number, possibly with an interval. Such cells are never wrapped."""
    return bool(re.match(r"(seeds: )?[-+~]?\d", text))


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def plain(parts: Sequence[Table | str], width: int = WIDTH) -> str:
    """Tables and paragraphs as text for a terminal, with empty lines between them."""
    texts = ("\n".join(_lines(part, width)) if isinstance(part, Table) else _filled(part, width) for part in parts)
    return "\n\n".join(texts)


def _filled(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(visible(text), width, subsequent_indent=indent, break_on_hyphens=False)


def _lines(table: Table, width: int) -> Iterator[str]:
    """rich lays out only the rows: it would cut words and numbers to fit, and has no rows that span all columns."""
    table = replace(table, rows=[[visible(cell).expandtabs(1) for cell in row] for row in table.rows])
    columns = slice(table.grouped, -1 if table.has_remarks else None)
    header = [visible(cell).expandtabs(1) for cell in table.header[columns]]
    widths = _column_widths(header, [row[columns] for row in table.rows], width)
    if table.title:
        yield _filled(table.title, width)
    if widths:
        yield from _row_lines(header, widths)
        yield "─" * (sum(widths) + GAP * (len(widths) - 1))
    for heading, rows in table.groups():
        if heading:
            yield _filled(f"{heading}:", width)
        for row in rows:
            if widths:
                yield from _row_lines(row[: len(header)], widths)
            else:  # the terminal is too narrow. Lines may break only between `name: value` pairs
                pairs = ("\xa0".join(f"{key}: {cell}".split()) for key, cell in zip(header, row, strict=False) if cell)
                yield _filled("   ".join(pairs), width, indent="    ").replace("\xa0", " ")
            if table.has_remarks and row[-1]:
                yield _filled(f"    {row[-1]}", width)
    yield from (_filled(note, width) for note in table.notes)


def _column_widths(header: list[str], rows: list[list[str]], width: int) -> list[int] | None:
    """Narrow the widest columns until the table fits. None if that would split a word or a number."""
    widths, min_widths = [], []
    for name, *cells in zip(header, *rows, strict=True):
        lines = [line for cell in cells for line in cell.split("\n")]
        unbreakable = [part for line in lines for part in ([line] if is_number(line) else line.split())]
        widths.append(max(map(cell_len, [*lines, *name.split("\n")])))
        min_widths.append(max(map(cell_len, ["", *unbreakable, *name.split()])))
    while sum(widths) + GAP * (len(widths) - 1) > width:
        if not (shrinkable := [i for i, size in enumerate(widths) if size > min_widths[i]]):
            return None
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _row_lines(row: list[str], widths: list[int]) -> Iterator[str]:
    cells = (Text(cell).wrap(Console(), max(size, 1)) for cell, size in zip(row, widths, strict=True))
    for line in zip_longest(*cells, fillvalue=""):
        yield "".join(set_cell_size(str(part), size + GAP) for part, size in zip(line, widths, strict=True)).rstrip()


def markdown(tables: Sequence[Table], lead: Sequence[str] = ()) -> str:
    def escape(cell: str) -> str:
        escaped = MARKDOWN_SPECIAL.sub(r"\\\g<0>", _one_line(cell))
        return f"**{escaped}**" if isinstance(cell, Bold) else escaped

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = list(map(escape, lead))
    for table in tables:
        rule = ["---:" if side == "r" else "---" for side in table.alignment]
        lines = [map(escape, table.header), rule, *(map(escape, row) for row in table.rows)]
        blocks += [f"## {escape(table.title)}", "\n".join(map(line, lines)), *map(escape, table.notes)]
    return "\n\n".join(blocks) + "\n"


def latex(tables: Sequence[Table]) -> str:
    def escape(cell: str) -> str:
        escaped = _one_line(cell).translate(str.maketrans(LATEX_ESCAPES))
        escaped = re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)  # a minus, not a hyphen
        return rf"\textbf{{{escaped}}}" if isinstance(cell, Bold) else escaped

    def line(cells: list[str]) -> str:
        # LaTeX would read a leading [ or * as an argument of the previous row's line break.
        guard = "{}" if cells[0].lstrip().startswith(("[", "*")) else ""
        # Arrows get zero width, so that the numbers stay aligned.
        escaped = [re.sub(r"\$\^\S+?arrow\}\$", r"\\rlap{\g<0>}", escape(cell)) for cell in cells]
        return guard + " & ".join(escaped) + r" \\"

    lines = [r"% Needs \usepackage{adjustbox,booktabs}"]
    for table in tables:
        caption = " ".join(map(escape, [table.title.rstrip("?") + ("?" if "?" in table.title else "."), *table.notes]))
        lines += ["", r"\begin{table*}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [r"\begin{adjustbox}{max width=\textwidth, max totalheight=0.85\textheight}"]
        lines += [rf"\begin{{tabular}}{{{table.alignment}}}", r"\toprule", line(table.header), r"\midrule"]
        lines += [*map(line, table.rows), r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


def spreadsheet(records: Iterable[dict[str, Any]]) -> str:
    """Render records as CSV. Text that a spreadsheet would read as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value

    records, output = list(records), io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    csv.writer(output).writerows([names, *([cell(record.get(name)) for name in names] for record in records)])
    return output.getvalue()


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def percent_metrics(rows: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    """The (task, metric) pairs to show in percent. A metric counts only if it is a rate in all of its rows."""
    is_rate_by_key: dict[tuple[str, str], bool] = {}
    for row in rows:
        is_rate = (row.get("is_binary") or RATE_NAMES.search(row["metric"])) and 0 <= (row["value"] or 0) <= 1 + 1e-9
        key = row["task"], metric_label(row)
        is_rate_by_key[key] = is_rate_by_key.get(key, True) and bool(is_rate)
    return {key for key, is_rate in is_rate_by_key.items() if is_rate}


def format_score(
    is_rate: bool, value: float | None, low: float | None = None, high: float | None = None, sign: str = ""
) -> str:
    """Format a value as `71.4 [35.9, 91.8]`, in percent if it is a rate. The interval is optional."""
    if value is None:
        return "not finite"
    numbers = [f"{100 * x:{sign}.1f}" if is_rate else f"{x:{sign}.4g}" for x in (value, low, high) if x is not None]
    return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else numbers[0]
