"""Reads users' files: plain text, JSON Lines, JSON, CSV, TSV and Parquet."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from acfg.util.cells import is_conversation
from acfg.util.checks import is_ids, missing_extra
from acfg.util.frames import rows_of
from acfg.util.rows import Row, as_row, has_names
from acfg.util.sheets import find_header, looks_like_sheet, sheet_rows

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

LocatedRows = Iterable[tuple[str, Any]]  # each row's place in its file, and its value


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
    if ending == ".json":
        return _json_rows(path, text, required)
    if ending in SHEET_ENDINGS:
        return sheet_rows(path, text, required)
    if ending in (".jsonl", ".ndjson"):
        return _json_rows(path, text, required) if _is_array_of_rows(text) else _json_lines(path, text)
    return ((f"line {number}", line) for number, line in _lines(text))


def _guess_extension(path: Path, text: str, required: Sequence[str]) -> str:
    """Guess the format of standard input, or of a file with an unknown extension."""
    number, first_line = next(_lines(text), (0, ""))
    first, whole = _json_or_none(first_line), _json_or_none(text)
    if is_conversation(first):
        return ".jsonl"
    if isinstance(whole, dict) or (isinstance(whole, list) and any(isinstance(x, dict | str) for x in whole)):
        return ".json"
    if isinstance(first, dict):
        return ".jsonl"
    header = find_header(path, text, required)
    # Markdown's tables begin with a bar. One word alone on a later line is more likely a prompt than a header.
    if header and header.line == number and not first_line.startswith("|"):
        return ".csv"
    if (header and header.width > 1) or looks_like_sheet(text) or re.match(r"""\s*(\[\s*)?\{\s*["']""", text):
        raise ValueError(
            f"{path} looks like a table. If it is one, name it .csv, .tsv or .jsonl, with a column named "
            f"{required[0]}. If each line is a text, add a first line that says {required[0]}"
        )
    return ".txt"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also splits at characters that may occur inside a JSON string.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_array_of_rows(text: str) -> bool:
    """Whether the text is one JSON array of rows, rather than one prompt's token ids or messages."""
    content = _json_or_none(text)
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
        raise ValueError(
            f"{path}, line {first_line}: this JSON is nested too deeply (over {MAX_DEPTH}), or has too long a number"
        ) from None


def _json_lines(path: Path, text: str) -> LocatedRows:
    return ((f"line {number}", _parse_json(path, line, number)) for number, line in _lines(text))


def _json_rows(path: Path, text: str, required: Sequence[str]) -> LocatedRows:
    first_line, _, rest = text.strip().partition("\n")
    if rest and isinstance(_json_or_none(first_line), dict):  # JSON Lines is often saved as .json
        return _json_lines(path, text)
    content = _parse_json(path, text)
    if _holds_columns(content, required):
        try:
            return _numbered("row", rows_of(content))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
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
