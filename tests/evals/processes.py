"""Runs the command in a new process. It is forked from one that has done the imports, which take seconds."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["acfg.cli", "acfg.evals.run", "acfg.models.loading", "scipy.stats"])


def _main(arguments, log, environment, prepare):
    import torch

    from acfg.cli import main

    torch.set_num_threads(1)
    os.environ.update(environment)
    for stream, ending in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(ending), os.O_WRONLY | os.O_CREAT), stream)
    sys.argv = ["acfg", *arguments]
    if prepare:
        prepare()
    main()


@contextmanager
def started(arguments, log, environment=None, prepare=None):
    """The process calls `prepare` first, and writes to `log` with the endings .out and .err. It is ended on leaving."""
    process = CONTEXT.Process(target=_main, args=(list(map(str, arguments)), log, environment or {}, prepare))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def outcome_of(process, log):
    """The status, output and errors, once the process has ended."""
    process.join(120)
    return process.exitcode, log.with_suffix(".out").read_text(), log.with_suffix(".err").read_text()


def limit_files():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))  # a write beyond this fails, as on a full disk


def hang_at_fourth_answer():
    import itertools
    import time

    from acfg.evals.store import RunFolder
    from tests.support import recording_through

    calls = itertools.count()

    def save_three(save, key, answer):
        if next(calls) == 3:
            print("hanging", flush=True)
            time.sleep(120)
        save(key, answer)

    RunFolder.recording = recording_through(lambda save: lambda *saved: save_three(save, *saved))
