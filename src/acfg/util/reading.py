"""Reads users' files: plain text, JSON Lines, JSON, Parquet, and CSV or TSV, whoever wrote them."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acfg.errors import MissingFieldError, is_ids, missing_extra, naming
from acfg.util.rows import Row, as_row, has_names, is_conversation, rows_of

MAX_BYTES = 2**28
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 2**24  # characters
MAX_DEPTH = 64
SHEET_ENDINGS = (".csv", ".tsv")
TABLE_ENDINGS = (".jsonl", ".ndjson", ".json", *SHEET_ENDINGS, ".parquet")
UNSUPPORTED_ENDINGS = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".yaml", ".yml", ".toml", ".xml", ".gz", ".zip")
PARQUET_MAGIC = b"PAR1"
PANDAS_INDEX = "__index_level_"  # the prefix of the columns in which pandas saves its index
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # Python writes an empty cell as NaN

Record = tuple[int, list[str]]  # a sheet row's first line, and its cells
LocatedRows = Iterable[tuple[str, Any]]  # each row's place in its file, and its value
DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # never occurs, because text with NUL is refused earlier
COLUMN_NAME = re.compile(
    r"(?i)\W*(id|index|name|text|input|instruction|query|question|answer|output|label|prompt)s?\W*"
)
HEADER_LINES = 20  # a title may come before the header


def read_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """Read a file's rows, in the format of its extension. Field names are matched to `required`, ignoring case.

    A line of plain text, or a JSON value that is not an object, is the value of the first required field.
    """
    data = _read_bytes(path)
    is_parquet = data.startswith(PARQUET_MAGIC) and data.endswith(PARQUET_MAGIC)
    if path.suffix.lower() == ".parquet" or is_parquet:
        located: LocatedRows = _numbered("row", _parquet_rows(path, data))
    elif path.suffix.lower() in UNSUPPORTED_ENDINGS:
        raise ValueError(f"{path}: acfg does not read {path.suffix} files; save it as CSV, JSON Lines or Parquet")
    else:
        located = _text_rows(path, _decode(path, data), required)
    rows = [as_row(f"{path}, {place}", value, required) for place, value in located]
    if not rows:
        raise ValueError(f"{path} holds no rows")
    return rows


def read_text(path: Path) -> str:
    """A file's text (standard input's for `-`), with every line end as \\n."""
    return _decode(path, _read_bytes(path))


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ValueError(f"{path} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def tables_in(folder: Path) -> dict[str, Path]:
    """The table files in a folder, by their names without the extension."""
    tables: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_table = path.suffix.lower() in TABLE_ENDINGS and not path.name.startswith(".")
        if is_table and tables.setdefault(path.stem, path) != path:
            raise ValueError(f"{tables[path.stem]} and {path.name} have the same name: keep only one of them")
    return tables


def _read_bytes(path: Path) -> bytes:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB: split it")
    return data


def _decode(path: Path, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} contains NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} has more than {MAX_LINES:,} lines: split it")
    return text


def _parquet_rows(path: Path, data: bytes) -> list[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(str(path), "pyarrow", "parquet") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        if file.metadata.num_rows > MAX_LINES:
            raise ValueError(f"it has more than {MAX_LINES:,} rows, so split it")
        table = file.read(use_threads=False)
        return rows_of(table.drop_columns([name for name in table.column_names if name.startswith(PANDAS_INDEX)]))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _text_rows(path: Path, text: str, required: Sequence[str]) -> LocatedRows:
    ending = path.suffix.lower()
    for number, line in _lines(text) if ending != ".json" else ():
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"{path}, line {number} is longer than {MAX_LINE_LENGTH:,} characters")
    if ending not in TABLE_ENDINGS:
        ending = _guess_extension(path, text, required)
    if ending in SHEET_ENDINGS:
        return _sheet_rows(path, text, required)
    if ending == ".txt":
        return ((f"line {number}", line) for number, line in _lines(text))
    if _is_one_json_value(text, ending):
        return _json_rows(path, text, required)
    return ((f"line {number}", _parse_json(path, line, number)) for number, line in _lines(text))


def _guess_extension(path: Path, text: str, required: Sequence[str]) -> str:
    """Guess the format of standard input, or of a file with an unknown extension."""
    number, first_line = next(_lines(text), (0, ""))
    first, whole = _json_or_none(first_line), _json_or_none(text)
    if is_conversation(first):
        return ".jsonl"
    is_list_of_rows = isinstance(whole, list) and any(isinstance(x, dict | str) for x in whole)
    if is_list_of_rows or isinstance(whole, dict) or isinstance(first, dict):
        return ".json"
    header = _find_header(path, text, required)
    # Markdown's tables begin with a bar. One word alone on a later line is more likely a prompt than a header.
    if header and header.line == number and not first_line.startswith("|"):
        return ".csv"
    if (header and header.width > 1) or _looks_like_sheet(text) or re.match(r"""\s*(\[\s*)?\{\s*["']""", text):
        raise ValueError(
            f"{path} looks like a table. If it is one, name it .csv, .tsv or .jsonl, with a column named "
            f"{required[0]}. If each line is a text, add a first line that says {required[0]}"
        )
    return ".txt"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also splits at characters that may occur inside a JSON string.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_one_json_value(text: str, ending: str) -> bool:
    """Whether the text is JSON and not JSON Lines. Each is often saved with the other's extension."""
    if ending == ".json":
        first_line, _, rest = text.strip().partition("\n")
        return not rest or not isinstance(_json_or_none(first_line), dict)
    content = _json_or_none(text)  # a single line may also be one prompt's token ids or messages
    return isinstance(content, list) and dict in map(type, content) and not is_conversation(content)


def _numbered(noun: str, values: Iterable[Any]) -> LocatedRows:
    return ((f"{noun} {number}", value) for number, value in enumerate(values, 1))


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    """Parse JSON, and refuse it if it is nested more deeply than MAX_DEPTH."""
    try:
        content = _DECODER.decode(text)
        level = [content]
        for _ in range(MAX_DEPTH):
            containers = [each for each in level if isinstance(each, dict | list)]
            level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
            if not any(isinstance(value, dict | list) for value in level):
                return content
        raise RecursionError
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        cause = f"this JSON is nested too deeply (over {MAX_DEPTH}), or has too long a number"
        raise ValueError(f"{path}, line {first_line}: {cause}") from None


def _json_rows(path: Path, text: str, required: Sequence[str]) -> LocatedRows:
    content = _parse_json(path, text)
    if _holds_columns(content, required):
        with naming(str(path)):
            return _numbered("row", rows_of(content))
    return _numbered("item", content if isinstance(content, list) else [content])


def _holds_columns(content: Any, required: Sequence[str]) -> bool:
    """Whether the JSON is a dict of columns, as pandas writes it, rather than one row with token ids or messages."""
    if not isinstance(content, dict) or not has_names(list(content), required):
        return False
    if any(is_conversation(column) or not isinstance(column, dict | list) for column in content.values()):
        return False
    if is_ids(content.get("prompt")):
        return False
    return any(isinstance(column, dict) or str in map(type, column) for column in content.values())


class Header(NamedTuple):
    line: int
    delimiter: str
    width: int


def _find_header(path: Path, text: str, required: Sequence[str]) -> Header | None:
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else DELIMITERS
    lines = [(n, line) for n, line in enumerate(text.split("\n", HEADER_LINES)[:HEADER_LINES], 1) if line.strip()]
    headers = [_as_header(number, line, delimiters, required) for number, line in lines]
    first = next((i for i, header in enumerate(headers) if header), len(headers))
    header, below = [*headers[first:], None, None][:2]
    if required and header and below and header.width == 1 < below.width and len(lines) > first + 2:
        # A title such as "Prompt", above "id,prompt" and a row. In a text file, "id,question" may be the first prompt.
        is_table = path.suffix.lower() in SHEET_ENDINGS or required[0] in lines[first + 1][1].lower()
        if is_table and below.delimiter in lines[first + 2][1]:
            return below
    return header


def _as_header(number: int, line: str, delimiters: str, required: Sequence[str]) -> Header | None:
    csv.field_size_limit(2**31 - 1)
    for delimiter in delimiters:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if has_names(names, required) and (required or len(names) > 1):
            return Header(number, delimiter, len(names))
    return None if required else Header(number, delimiters[0], 1)


def _sheet_rows(path: Path, text: str, required: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    header = _find_header(path, text, required)
    if header is None:
        raise MissingFieldError(f"{path} has no header row that names {', '.join(required) or 'its columns'}")
    table = text.split("\n", header.line - 1)[-1]
    if header.delimiter == "\t":
        (_, first), *records = _tab_records(path, table, header)
    else:
        (_, first), *records = (_single_column if header.width == 1 else _records)(path, table, header)
    names = [name.strip() for name in first]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise ValueError(f"{path}, line {header.line}: two columns have the same name")
    ends_with_delimiter: dict[bool, int] = {}  # the first line that does, and the first that does not
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{path}, line {line}: more cells than columns; quote text with {header.delimiter!r}")
        is_header_again = len(named) > 1 and cells == first  # where two files were joined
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


def _records(path: Path, table: str, header: Header) -> list[Record]:
    has_spaces = f"{header.delimiter} " in table.partition("\n")[0]  # otherwise a leading space is part of its value
    reader = csv.reader(io.StringIO(table), delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True)
    records, line = [], header.line
    try:
        for cells in reader:
            records.append((line, cells))
            line = header.line + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(NO_DELIMITER, ",")
        raise ValueError(f"{path}, line {line}: this is not valid CSV ({cause})") from None
    return records


def _single_column(path: Path, table: str, header: Header) -> list[Record]:
    """Read a table with one column, in which a comma is part of the text."""
    try:
        records = _records(path, table, header._replace(delimiter=NO_DELIMITER))
    except ValueError:
        return _records(path, table, header)  # commas after a closing quote are delimiters after all
    return [(line, cells) for line, cells in records if "".join(cells).strip(",")]


def _tab_records(path: Path, table: str, header: Header) -> list[Record]:
    """Read a TSV. Spreadsheets and pandas quote cells as in CSV, but scripts do not, and then a quote is text."""
    lines = table.split("\n")
    unquoted = [(number, line.split("\t")) for number, line in enumerate(lines, header.line)]
    try:
        records = _records(path, table, header)
    except ValueError:
        if all(len(cells) == header.width for _, cells in unquoted if cells != [""]):
            return unquoted
        raise
    for line, cells in records if header.width > 1 else ():
        start = line - header.line
        spanned = [each.split("\t") for each in lines[start : start + 1 + "".join(cells).count("\n")]]
        is_escaped = any('""' in each for each in lines[start : start + len(spanned)])
        are_rows = all(len(each) == header.width and each[0] for each in spanned)
        if len(spanned) > 1 and are_rows and not is_escaped:
            return unquoted
        ends_are_rows = not is_escaped and len(spanned[0]) == len(spanned[-1]) == header.width
        if len(spanned) == 1 or not (are_rows or ends_are_rows or len(cells) < header.width):
            continue
        raise ValueError(
            f"{path}, lines {line} to {line + len(spanned) - 1} may be one row with a quoted cell, or several rows: "
            "save the file as CSV or JSON Lines"
        )
    return records


def _looks_like_sheet(text: str) -> bool:
    """Whether the text looks like a table: names or tabs on the first line, and equally many cells below."""
    lines = [line for line in text.split("\n", HEADER_LINES)[:HEADER_LINES] if line.strip()]
    for delimiter in DELIMITERS if len(lines) > 1 else ():
        names, *rows = (next(csv.reader([line], delimiter=delimiter)) for line in lines)
        has_header = any(map(COLUMN_NAME.fullmatch, names)) or all(map(str.isidentifier, names))
        has_tabs = delimiter == "\t" and all(map(str.strip, names))  # unlike an indented text
        if len(names) > 1 and (has_header or has_tabs) and all(len(row) == len(names) for row in rows):
            return True
    return False


def read_package_file(name: str) -> dict[str, Any]:
    """One of the package's YAML files, which hold facts without logic."""
    return yaml.safe_load((Path(__file__).parents[1] / name).read_bytes())
