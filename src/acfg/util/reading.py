"""The one reader of users' files: plain text, JSON Lines, JSON, CSV, TSV and Parquet."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from acfg.util.cells import is_conversation
from acfg.util.checks import is_ids
from acfg.util.frames import rows_of
from acfg.util.logs import log
from acfg.util.parquet import is_parquet, parquet_rows
from acfg.util.rows import Row, as_row, has_names
from acfg.util.sheets import find_header, looks_like_sheet, sheet_rows

MAX_BYTES = 2**28
MAX_LINES = 2_000_000
MAX_LINE = 2**24  # characters
MAX_DEPTH = 64
SHEET_ENDINGS = (".csv", ".tsv")
TABLE_ENDINGS = (".jsonl", ".ndjson", ".json", *SHEET_ENDINGS, ".parquet")
# Of tables that acfg does not read. One that holds text is read as any other text is, with a warning.
OTHER_TABLE_ENDINGS = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".yaml", ".yml", ".toml", ".xml", ".gz", ".zip")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # Python writes an empty cell as NaN

Found = Iterable[tuple[str, Any]]  # each row's place in its file, and its value


def read_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows of a file, by its ending. Names are matched to `required` whatever their case.

    A line of plain text, or a JSON value that is not an object, is the value of the first required field.
    """
    data = _read_bytes(path)
    if path.suffix.lower() == ".parquet" or is_parquet(data):
        found: Found = _numbered("row", parquet_rows(path, data, MAX_LINES))
    elif path.suffix.lower() in OTHER_TABLE_ENDINGS:
        found = _text_rows(path, _text_of_other_table(path, data), required)
    else:
        found = _text_rows(path, _decode(path, data), required)
    rows = [as_row(f"{path}, {place}", value, required) for place, value in found]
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
    """A folder's files of rows, by their names without the ending."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir(), key=lambda path: (path.suffix.lower() == ".parquet", path)):
        is_table = path.suffix.lower() in TABLE_ENDINGS and not path.name.startswith(".")
        if not is_table or found.setdefault(path.stem, path) == path:
            continue
        if path.suffix.lower() != ".parquet":
            raise ValueError(f"{found[path.stem]} and {path.name} could both be meant: keep one of them there")
        log.warning(f"{found[path.stem]} is read, and {path.name} is not")  # the download that it was made from
    return found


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
        raise ValueError(f"{path} holds zero bytes, so it is not UTF-8 text; save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} has more than {MAX_LINES:,} lines: split it")
    return text


def _text_of_other_table(path: Path, data: bytes) -> str:
    problem, advice = f"{path}: acfg does not read {path.suffix} files", "save it as CSV, JSON Lines or Parquet"
    try:
        text = _decode(path, data)
    except ValueError:
        raise ValueError(f"{problem}; {advice}") from None
    log.warning(f"{problem}, so this one is read as a .txt file is. If it is a table, {advice}")
    return text


def _text_rows(path: Path, text: str, required: Sequence[str]) -> Found:
    ending = path.suffix.lower()
    for number, line in _lines(text) if ending != ".json" else ():
        if len(line) > MAX_LINE:
            raise ValueError(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
    if ending not in TABLE_ENDINGS:
        ending = _ending_by_content(path, text, required)
        if ending == ".csv" and (rows := _rows_under_a_header(path, text, required)):
            return rows
    if ending == ".json":
        return _json_rows(path, text, required)
    if path.suffix.lower() in SHEET_ENDINGS:
        return sheet_rows(path, text, required)
    if ending in (".jsonl", ".ndjson"):
        return _json_rows(path, text, required) if _is_array_of_rows(text) else _json_lines(path, text)
    return ((f"line {number}", line) for number, line in _lines(text))


def _ending_by_content(path: Path, text: str, required: Sequence[str]) -> str:
    """For standard input, and a file whose name does not tell."""
    number, first_line = next(_lines(text), (0, ""))
    first, whole = _json_or_none(first_line), _json_or_none(text)
    if is_conversation(first):
        return ".jsonl"
    if isinstance(whole, dict) or (isinstance(whole, list) and any(isinstance(x, dict | str) for x in whole)):
        return ".json"
    if isinstance(first, dict):
        return ".jsonl"
    header = find_header(path, text, required)
    if header and header.line == number and not first_line.startswith("|"):  # Markdown's tables begin with a bar
        return ".csv"
    if header or looks_like_sheet(text) or re.match(r"""\s*(\[\s*)?\{\s*["']""", text):
        log.warning(f"{path} looks like a table, but each whole line is read as text. If it is one, give it its ending")
    return ".txt"


def _rows_under_a_header(path: Path, text: str, required: Sequence[str]) -> list[tuple[str, Any]]:
    """There are none if the text is no valid table: its first line may be a header only by chance."""
    try:
        rows = list(sheet_rows(path, text, required))
        for place, fields in rows:
            as_row(f"{path}, {place}", fields, required)
    except ValueError as error:
        log.warning(f"{error}. So this is not read as a table, and each whole line is text")
        return []
    if rows:
        log.warning(f"{path} is read as a table, since its first line is a header: {next(_lines(text))[1]!r:.80}")
    return rows


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also cuts at characters that may stand inside a JSON string.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_array_of_rows(text: str) -> bool:
    """As against one line that holds a prompt's ids or messages."""
    content = _json_or_none(text)
    return isinstance(content, list) and dict in map(type, content) and not is_conversation(content)


def _numbered(noun: str, values: Iterable[Any]) -> Found:
    return ((f"{noun} {number}", value) for number, value in enumerate(values, 1))


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        content = _DECODER.decode(text)
        level = [content]
        for _ in range(MAX_DEPTH):
            holders = (
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            )
            if not (level := [value for holder in holders for value in holder if isinstance(value, dict | list)]):
                return content
        raise RecursionError
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise ValueError(
            f"{path}, line {first_line}: this JSON is nested too deeply (over {MAX_DEPTH}), or has too long a number"
        ) from None


def _json_lines(path: Path, text: str) -> Found:
    return ((f"line {number}", _parse(path, line, number)) for number, line in _lines(text))


def _json_rows(path: Path, text: str, required: Sequence[str]) -> Found:
    first_line, _, rest = text.strip().partition("\n")
    if rest and isinstance(_json_or_none(first_line), dict):  # often saved under this ending
        return _json_lines(path, text)
    content = _parse(path, text)
    if _holds_columns(content, required):
        try:
            return _numbered("row", rows_of(content))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return _numbered("item", content if isinstance(content, list) else [content])


def _holds_columns(content: Any, required: Sequence[str]) -> bool:
    """As pandas' `to_json` writes by default. One row whose prompt is ids or messages holds no list of texts."""
    if not isinstance(content, dict) or not has_names(list(content), required):
        return False
    if any(is_conversation(column) or not isinstance(column, dict | list) for column in content.values()):
        return False
    if is_ids(content.get("prompt")):
        return False
    return any(isinstance(column, dict) or str in map(type, column) for column in content.values())
