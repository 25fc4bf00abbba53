"""Renders tables as plain text, HTML, Markdown, LaTeX and CSV, and escapes the special characters of each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from acfg.pages import render
from acfg.report.tables import Bold, Table
from acfg.util.writing import visible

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


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def _numeric_columns(table: Table) -> list[bool]:
    return [table.numeric_from is not None and i >= table.numeric_from for i in range(len(table.header))]


def plain(tables: Sequence[Table], lead: Sequence[str] = ()) -> str:
    lines = [f"{visible(paragraph)}\n" for paragraph in lead]
    for table in tables:
        rows = [[visible(_one_line(cell)) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [visible(table.title), *aligned, *map(visible, table.notes), ""]
    return "\n".join(lines).rstrip()


def html(tables: Sequence[Table], lead: Sequence[str] = ()) -> str:
    return render("tables.html", tables=tables, lead=lead)


def markdown(tables: Sequence[Table], lead: Sequence[str] = ()) -> str:
    def escape(cell: str) -> str:
        escaped = MARKDOWN_SPECIAL.sub(r"\\\g<0>", _one_line(cell))
        return f"**{escaped}**" if isinstance(cell, Bold) else escaped

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = list(map(escape, lead))
    for table in tables:
        rule = ["---:" if is_numeric else "---" for is_numeric in _numeric_columns(table)]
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
        columns = "".join("r" if is_numeric else "l" for is_numeric in _numeric_columns(table))
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.header), r"\midrule"]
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
