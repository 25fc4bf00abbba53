"""Each generated program runs in a process of its own, within limits."""

import time
from pathlib import Path

import psutil
import pytest

from acfg.util import programs
from acfg.util.programs import Limits, run_programs
from tests.support import wait_for


def test_only_a_program_that_reaches_its_end_passes():
    cases = {
        "print('é' * 10**6)": True,
        "if __name__ == '__main__':\n    assert False": True,
        "import threading, time\nthreading.Thread(target=time.sleep, args=[99]).start()": True,
        "assert False": False,
        "import sys\nsys.exit(0)": False,
        "import os\nos._exit(0)": False,
        "input()": False,
        "'\ud800\0": False,
    }
    assert dict(zip(cases, run_programs(list(cases)), strict=True)) == cases


def test_a_program_that_exceeds_a_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(programs, "LIMITS", Limits(cpu_seconds=1, memory=2**28, file_size=1000))
    too_large = ["while True: print(1)", "bytearray(2**29)", "with open('a', 'w') as file: file.write('a' * 2000)"]
    assert run_programs([*too_large, "bytearray(2**20)"]) == [False, False, False, True]


def test_a_program_that_waits_is_ended(monkeypatch):
    monkeypatch.setattr(programs, "LIMITS", Limits(seconds=1))
    start = time.monotonic()
    assert run_programs(["import signal, time\nsignal.alarm(0)\ntime.sleep(60)"]) == [False]
    assert time.monotonic() - start < 30


def test_a_program_gets_no_secret_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    program = f"""
import os, time
assert "HF_TOKEN" not in os.environ and not os.listdir()
if not (child := os.fork()):
    time.sleep(60)
with open({str(tmp_path / "seen")!r}, "w") as file:
    print(child, os.getcwd(), file=file)
"""
    assert run_programs([program]) == [True]
    child, folder = (tmp_path / "seen").read_text().strip().split(maxsplit=1)
    assert not Path(folder).exists()

    def has_ended():
        try:
            return psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, seconds=10)


def test_a_program_runs_once(tmp_path):
    program = f"with open({str(tmp_path / 'runs')!r}, 'a') as file: file.write('x')"
    assert run_programs([program, program]) + run_programs([program]) == [True] * 3
    assert (tmp_path / "runs").read_text() == "x"


def test_a_failure_to_start_is_an_error_and_not_a_wrong_answer(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "CHILD", tmp_path / "absent.py")
    with pytest.raises(ValueError, match=r"did not start.*absent\.py"):
        run_programs(["'never run'"])
