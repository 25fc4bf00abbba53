"""Compares the speed of this checkout with another, on workloads S and P and on the puzzle model."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from acfg.models.checkpoint.files import BUILT_IN
from benchmarks.meters import interleaved, ratio
from benchmarks.workloads import puzzles

MODES = {
    "S": ["exact", "weak", "dual", "no guidance", "no guidance, dual"],
    "P": ["exact", "fast", "no guidance", "no guidance, dual"],
    "puzzles": ["exact", "no guidance"],
}
# Runs in each checkout. For each workload and mode that it reads from stdin, it generates once and prints the ids.
WORKER = """
import json, sys, acfg
from benchmarks import modes, workloads
folder, prompts = json.loads(sys.argv[1])
works = {"S": workloads.small(), "P": workloads.few_shot()}
works["puzzles"] = workloads.Workload(acfg.load(folder), None, prompts, length=20, block=20)
for name, mode in map(json.loads, sys.stdin):
    work, (guidance, settings) = works[name], modes.ALL[mode][:2]
    shape = {"length": work.length, "block": work.block, "steps": None if settings else work.uncached_steps}
    results = acfg.generate(work.model, work.prompts, guidance, stop_at_eos=False, batch_size=32, **shape, **settings)
    print([result.ids for result in results], flush=True)
"""


def start_worker(checkout: Path) -> subprocess.Popen[str]:
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout / "src")}, "text": True}
    command = [sys.executable, "-c", WORKER, json.dumps([str(BUILT_IN / "puzzles"), puzzles("countdown", 3, 32)])]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def run_case(worker: subprocess.Popen[str], *work_and_mode: str) -> str:
    print(json.dumps(work_and_mode), file=worker.stdin, flush=True)
    if not (ids := worker.stdout.readline()):
        raise SystemExit("a checkout's worker failed")
    return ids


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout, for example from `git worktree add`")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()

    print("| Mode | Seconds, this checkout | Seconds, other | Time ratio | Same tokens |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        ours = stack.enter_context(start_worker(Path(__file__).parents[1].resolve()))
        theirs = stack.enter_context(start_worker(arguments.other.resolve()))
        for case in ((name, mode) for name in arguments.only for mode in MODES[name]):
            same = run_case(ours, *case) == run_case(theirs, *case)  # this also warms up both workers
            runs = {"here": partial(run_case, ours, *case), "there": partial(run_case, theirs, *case)}
            here, there = interleaved(runs, arguments.rounds).values()
            seconds = f"{median(here):.2f} | {median(there):.2f}"
            print(f"| {': '.join(case)} | {seconds} | {ratio(here, there)} | {same} |", flush=True)
