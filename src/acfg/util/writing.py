"""Safe output: a failed write keeps the old file, and control characters never reach the terminal."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from tempfile import NamedTemporaryFile
from typing import TextIO

SYNC_SECONDS = 5
# Control characters except newline and tab, bidirectional text controls, and unpaired surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escape the characters that could control a terminal."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn an OSError into an error that names the path, which a full disk's error does not."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror or error}") from None


@contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """Write to a temporary file, and rename it to `path` only when it is complete."""
    temporary = path.with_name(f".{path.name}.{token_hex(4)}")
    try:
        with writing_to(path):
            with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str, makes_folder: bool = False) -> None:
    if makes_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text)


def check_writable(path: Path) -> None:
    """Check that the file can be written. Call this before the work that produces its content."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    with writing_to(path):
        NamedTemporaryFile(prefix=f".{path.name}.", dir=path.parent).close()


@contextmanager
def appending(path: Path) -> Iterator[Callable[[str], None]]:
    """A function that appends text. The text is in the file at once, and on the disk within SYNC_SECONDS."""
    synced = time.monotonic()

    def append(text: str) -> None:
        nonlocal synced
        with writing_to(path):
            file.write(text.encode())
            file.flush()
            if time.monotonic() - synced > SYNC_SECONDS:
                os.fsync(file.fileno())
                synced = time.monotonic()

    with writing_to(path):
        file = path.open("ab")
    try:
        yield append
    finally:
        with writing_to(path), file:
            os.fsync(file.fileno())


@contextmanager
def write_lock(path: Path, lock_file: Path, refusal: str) -> Iterator[None]:
    """Hold the lock, or raise the error `refusal` if it is taken. The lock is freed even if the process is killed."""
    from filelock import FileLock, Timeout  # too slow to import for `acfg --help`

    lock = FileLock(lock_file)
    with writing_to(path):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "acfg"
