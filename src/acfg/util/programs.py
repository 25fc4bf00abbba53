"""Runs Python programs that a model wrote, each in a process of its own.

The limits make a faulty program fail only its own item. They are not a sandbox, and do not stop a malicious program.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import NamedTuple

from acfg.util.progress import Progress


class Limits(NamedTuple):
    cpu_seconds: int = 30  # CPU time, so that a busy machine changes no score. One MBPP solution needs 12
    seconds: float = 120  # wall-clock time, for a program that waits
    memory: int = 2**31
    file_size: int = 2**24


LIMITS = Limits()
MAX_WORKERS = 16
KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")  # an interpreter may not start without them
CHILD = Path(__file__).with_name("program_child.py")
_results: dict[bytes, bool] = {}


def run_programs(programs: Sequence[str]) -> list[bool]:
    """Return whether each program runs to its end. Results are cached, so each program runs only once."""
    keys = [sha256(json.dumps([program, LIMITS]).encode()).digest() for program in programs]
    new = {key: program for key, program in zip(keys, programs, strict=True) if key not in _results}
    if new:
        with Progress("running programs") as progress, ThreadPoolExecutor(_worker_count()) as pool:
            # On an error or Ctrl-C, `map` cancels the programs that have not started.
            for done, (key, has_passed) in enumerate(zip(new, pool.map(_run, new.values()), strict=True), 1):
                _results[key] = has_passed
                progress.show(f"{done} of {len(new)} programs", done / len(new))
    return [_results[key] for key in keys]


def _worker_count() -> int:
    """One worker per core, but only as many as fit in half of the machine's memory at their limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cores, MAX_WORKERS, memory // 2 // LIMITS.memory))


def _run(program: str) -> bool:
    # The child prints these markers. Its exit status is not enough, because a program can exit before its tests.
    started, finished = token_hex(8), token_hex(8)
    with TemporaryDirectory(prefix="acfg-program-", ignore_cleanup_errors=True) as folder:
        job = {"program": program, "started": started, "finished": finished, **LIMITS._asdict()}
        Path(folder, "job.json").write_text(json.dumps(job))
        with subprocess.Popen(
            [sys.executable, "-P", "-s", str(CHILD), "job.json"],
            cwd=folder,
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child:
            with suppress(subprocess.TimeoutExpired):
                child.wait(LIMITS.seconds)
            with suppress(ProcessLookupError, PermissionError):  # PermissionError: on macOS, it has ended
                os.killpg(child.pid, signal.SIGKILL)
            assert child.stdout
            os.set_blocking(child.stdout.fileno(), False)  # a process that left the group may keep the pipe open
            output = (child.stdout.read(2**16) or b"").decode(errors="replace")
    if started not in output:  # not the program's fault, so it must not count as a wrong answer
        raise ValueError(f"{sys.executable} did not start (status {child.returncode}): {output.strip()[-200:]}")
    return finished in output


def _environment(folder: str) -> dict[str, str]:
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")  # NumPy reserves memory for each
    return kept | threads | {"HOME": folder, "TMPDIR": folder, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
