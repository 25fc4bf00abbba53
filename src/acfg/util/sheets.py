"""Reads CSV and TSV files, whether a spreadsheet, pandas or a person wrote them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from acfg.errors import MissingFieldError
from acfg.util.rows import has_names

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # never occurs, because text with NUL is refused earlier
COLUMN_NAME = re.compile(
    r"(?i)\W*(id|index|name|text|input|instruction|query|question|answer|output|label|prompt)s?\W*"
)
HEADER_LINES = 20  # a title may come before the header


class Header(NamedTuple):
    line: int
    delimiter: str
    width: int


class _Record(NamedTuple):
    line: int
    cells: list[str]


def find_header(path: Path, text: str, required: Sequence[str]) -> Header | None:
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else DELIMITERS
    lines = [(n, line) for n, line in enumerate(text.split("\n", HEADER_LINES)[:HEADER_LINES], 1) if line.strip()]
    headers = [_as_header(number, line, delimiters, required) for number, line in lines]
    for i, (header, below) in enumerate(zip(headers, [*headers[1:], None], strict=False)):
        # Such as "Prompt" above "id,prompt" and a row with that delimiter.
        has_rows = below and any(below.delimiter in line for _, line in lines[i + 2 : i + 3])
        if header and not (required and below and has_rows and header.width == 1 < below.width):
            return header
    return None


def _as_header(number: int, line: str, delimiters: str, required: Sequence[str]) -> Header | None:
    csv.field_size_limit(2**31 - 1)
    for delimiter in delimiters:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if has_names(names, required) and (required or len(names) > 1):
            return Header(number, delimiter, len(names))
    return None if required else Header(number, delimiters[0], 1)


def sheet_rows(path: Path, text: str, required: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    header = find_header(path, text, required)
    if header is None:
        raise MissingFieldError(f"{path} has no header row that names {', '.join(required) or 'its columns'}")
    table = text.split("\n", header.line - 1)[-1]
    if header.delimiter == "\t":
        first, *records = _tab_records(path, table, header)
    elif header.width == 1:
        first, *records = _single_column(path, table, header)
    else:
        first, *records = _records(path, table, header)

    names = [name.strip() for name in first.cells]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise ValueError(f"{path}, line {header.line}: two columns have the same name")
    ends_with_delimiter: dict[bool, int] = {}  # the first line that does, and the first that does not
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: more cells than columns; quote text that holds {header.delimiter!r}"
            )
        is_header_again = len(named) > 1 and cells == first.cells  # where two files were joined
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        ends_with_delimiter.setdefault(len(cells) > len(names), line)
        pairs = enumerate(zip(names, cells, strict=False), 1)
        yield f"line {line}", {name or f"column {i}": cell for i, (name, cell) in pairs if name or cell}
    if len(ends_with_delimiter) > 1 and header.delimiter in ",;":
        raise ValueError(
            f"{path}, line {ends_with_delimiter[True]} ends with {header.delimiter!r}, and other rows do not: "
            "remove it, or quote the text that it belongs to"
        )


def _records(path: Path, table: str, header: Header) -> list[_Record]:
    has_spaces = f"{header.delimiter} " in table.partition("\n")[0]  # otherwise a leading space is part of its value
    reader = csv.reader(io.StringIO(table), delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True)
    records, line = [], header.line
    try:
        for cells in reader:
            records.append(_Record(line, cells))
            line = header.line + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(NO_DELIMITER, ",")
        raise ValueError(f"{path}, line {line}: this is not valid CSV ({cause})") from None
    return records


def _single_column(path: Path, table: str, header: Header) -> list[_Record]:
    """Read a table with one column, in which a comma is part of the text."""
    try:
        records = _records(path, table, header._replace(delimiter=NO_DELIMITER))
    except ValueError:
        return _records(path, table, header)  # commas after a closing quote are delimiters after all
    return [record for record in records if "".join(record.cells).strip(",")]


def _tab_records(path: Path, table: str, header: Header) -> list[_Record]:
    """Read a TSV. Spreadsheets and pandas quote cells as in CSV, but scripts do not, and then a quote is text."""
    lines = table.split("\n")
    unquoted = [_Record(number, line.split("\t")) for number, line in enumerate(lines, header.line)]
    try:
        records = _records(path, table, header)
    except ValueError:
        if all(len(cells) == header.width for _, cells in unquoted if cells != [""]):
            return unquoted
        raise
    for line, cells in records if header.width > 1 else ():
        start = line - header.line
        spanned = unquoted[start : start + 1 + "".join(cells).count("\n")]
        is_escaped = any('""' in each for each in lines[start : start + len(spanned)])
        are_rows = all(len(each.cells) == header.width and each.cells[0] for each in spanned)
        if len(spanned) > 1 and are_rows and not is_escaped:
            return unquoted
        ends_are_rows = not is_escaped and len(spanned[0].cells) == len(spanned[-1].cells) == header.width
        if len(spanned) == 1 or not (are_rows or ends_are_rows or len(cells) < header.width):
            continue
        raise ValueError(
            f"{path}, lines {line} to {spanned[-1].line} may be one row with a quoted cell, or several rows: "
            "save the file as CSV or JSON Lines"
        )
    return records


def looks_like_sheet(text: str) -> bool:
    """Whether the text looks like a table: names or tabs on the first line, and equally many cells below."""
    lines = [line for line in text.split("\n", HEADER_LINES)[:HEADER_LINES] if line.strip()]
    for delimiter in DELIMITERS if len(lines) > 1 else ():
        names, *rows = (next(csv.reader([line], delimiter=delimiter)) for line in lines)
        has_header = any(map(COLUMN_NAME.fullmatch, names)) or all(map(str.isidentifier, names))
        has_tabs = delimiter == "\t" and all(map(str.strip, names))  # unlike an indented text
        if len(names) > 1 and (has_header or has_tabs) and all(len(row) == len(names) for row in rows):
            return True
    return False
