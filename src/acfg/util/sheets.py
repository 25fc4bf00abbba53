"""Reads CSV and TSV files, whether a spreadsheet, pandas or a person wrote them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from acfg.errors import MissingFieldError
from acfg.util.logs import log
from acfg.util.rows import has_names

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # never occurs, because text with NUL is refused earlier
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
    for header, below in zip(headers, [*headers[1:], None], strict=False):
        is_title = header and below and header.width == 1 < below.width  # such as "Prompt" above "id,prompt"
        if header and not (is_title and required):
            return header
        if header and below:
            log.warning(f"{path}: line {header.line} is read as a title, and line {below.line} as the header")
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
    trailing_lines = []
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: more cells than columns; quote text that holds {header.delimiter!r}"
            )
        is_header_again = len(named) > 1 and cells == first.cells  # where two files were joined
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        if len(cells) > len(names):
            trailing_lines.append(line)
        pairs = enumerate(zip(names, cells, strict=False), 1)
        yield f"line {line}", {name or f"column {i}": cell for i, (name, cell) in pairs if name or cell}
    if trailing_lines and header.delimiter in ",;":
        log.warning(
            f"{path}, line {trailing_lines[0]}: a trailing {header.delimiter!r} is ignored. If it is text, quote it"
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
    ambiguous = []
    for line, cells in records:
        start = line - header.line
        spanned = unquoted[start : start + 1 + "".join(cells).count("\n")]
        is_escaped = any('""' in each for each in lines[start : start + len(spanned)])
        if len(spanned) == 1 or is_escaped or not len(spanned[0].cells) == len(spanned[-1].cells) == header.width:
            if any("\n" in cell and "\t" in cell for cell in cells):
                log.warning(f"{path}, lines {line} to {spanned[-1].line} are read as one row: the tabs are in quotes")
            continue
        if header.width > 1 and all(len(each.cells) == header.width and each.cells[0] for each in spanned):
            log.warning(f"{path}, lines {line} to {spanned[-1].line} are complete rows, so quotes are read as text")
            return unquoted
        ambiguous.append(f"lines {line} to {spanned[-1].line}")
    if ambiguous:
        log.warning(f"{path}, {ambiguous[0]} are read as one quoted cell. If the quotes are text, save the file as CSV")
    return records


def looks_like_sheet(text: str) -> bool:
    """Whether the text looks like a table: short names or tabs on the first line, and equally many cells below."""
    lines = [line for line in text.split("\n", HEADER_LINES)[:HEADER_LINES] if line.strip()]
    if len(lines) < 2:
        return False
    for delimiter in DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in lines]
        has_header = delimiter in "\t|" or all(re.fullmatch(r" ?\w*( \w+)?", name) for name in rows[0])
        if has_header and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows):
            return True
    return False
