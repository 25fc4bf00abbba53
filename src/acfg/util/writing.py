"""Safe output: a failed write leaves the old file, and text on a terminal stays text."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import TextIO

SYNC_SECONDS = 5  # between flushes to disk of a file that answers are appended to
# Control characters but newline and tab, the marks that reorder text, and halves of surrogate pairs.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Names the path in an error, which a full disk's does not."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Write a file that appears whole or not at all."""
    draft = _draft(path)
    try:
        with writing_to(path):
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.buffer.write(content)


def check_writable(path: Path) -> None:
    """For use before the work whose result goes there."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    with writing_to(path):
        (draft := _draft(path)).touch()
        draft.unlink()


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{token_hex(4)}")
