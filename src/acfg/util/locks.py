"""A file lock. It is not in writing.py, so that `acfg --help` does not have to import filelock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from acfg.util.writing import writing_to


@contextmanager
def write_lock(path: Path, lock_file: Path, refusal: str) -> Iterator[None]:
    """Hold the lock, or raise the error `refusal` if it is taken. The lock is freed even if the process is killed."""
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
