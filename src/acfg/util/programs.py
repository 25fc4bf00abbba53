"""Runs Python programs that a model wrote, each in a process of its own.

The limits keep a mistake from costing more than its item. They do not stop a program that means harm.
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
    cpu_seconds: int = 30  # not by the clock, so that a busy machine changes no score. One of MBPP's own takes 12
    seconds: float = 120  # by the clock, for a program that waits
    memory: int = 2**31
    file_size: int = 2**24


LIMITS = Limits()
MAX_WORKERS = 16
KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")  # an interpreter may not start without them
CHILD = Path(__file__).with_name("program_child.py")
_verdicts: dict[bytes, bool] = {}


def run_programs(programs: Sequence[str]) -> list[bool]:
    """Whether each runs to its end. One that this process has run before is not run again."""
    keys = [sha256(json.dumps([program, LIMITS]).encode()).digest() for program in programs]
    new = {key: program for key, program in zip(keys, programs, strict=True) if key not in _verdicts}
    if new:
        with Progress("running programs") as progress, ThreadPoolExecutor(_workers()) as pool:
            # On an error or Ctrl-C, `map` drops those that have not begun.
            for done, (key, verdict) in enumerate(zip(new, pool.map(_run, new.values()), strict=True), 1):
                _verdicts[key] = verdict
                progress.show(f"{done} of {len(new)} programs", done / len(new))
    return [_verdicts[key] for key in keys]


def _workers() -> int:
    """One a core, while half of the memory would hold them all at their limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cores, MAX_WORKERS, memory // 2 // LIMITS.memory))


def _run(program: str) -> bool:
    # An exit status proves nothing, as the program can exit with any before its tests.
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
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended
                os.killpg(child.pid, signal.SIGKILL)
            assert child.stdout
            os.set_blocking(child.stdout.fileno(), False)  # a process that left the group may hold the other end
            said = (child.stdout.read(2**16) or b"").decode(errors="replace")
    if started not in said:  # no fault of the program's, so it must not count as a wrong answer
        raise ValueError(f"{sys.executable} did not start (status {child.returncode}): {said.strip()[-200:]}")
    return finished in said


def _environment(folder: str) -> dict[str, str]:
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")  # NumPy reserves memory for each
    return kept | threads | {"HOME": folder, "TMPDIR": folder, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
