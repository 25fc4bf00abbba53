"""The script that programs.py starts for each program. It does not import acfg, so that it starts quickly."""

import json
import os
import random
import signal
import sys
from contextlib import suppress


def main() -> None:
    import resource  # Windows lacks it

    with open(path := sys.argv.pop()) as file:
        job = json.load(file)
    os.remove(path)
    for kind, limit in (
        (resource.RLIMIT_CPU, job["cpu_seconds"]),
        (resource.RLIMIT_AS, job["memory"]),
        (resource.RLIMIT_FSIZE, job["file_size"]),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # the user's own limit is lower, or macOS refuses a memory limit
            resource.setrlimit(kind, (limit, limit))
    signal.alarm(int(job["seconds"]) + 1)  # in case the parent is killed first
    random.seed(0)  # some of HumanEval's tests use random inputs

    parent, devnull = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 1)
    os.dup2(devnull, 2)
    write, exit_now = os.write, os._exit  # the program may replace the functions in `os`
    write(parent, job["started"].encode())
    try:
        exec(job["program"], {})  # not as `__main__`, so that demo code under that guard does not run
        write(parent, job["finished"].encode())
    finally:
        exit_now(0)  # do not wait for the program's threads


if __name__ == "__main__":
    main()
