"""Times `acfg eval` on one rank and on two, with one thread each and start-up included."""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.meters import interleaved, ratio
from reference.checkpoint import write_checkpoint


def evaluate(model: Path, items: int, ranks: int) -> None:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", "-m", "acfg"]
    task = ["--tasks=countdown_generated", f"--limit={items}", "--shots=2", "--length=16", "--steps=4"]
    with TemporaryDirectory() as out:
        command = [*launch, "eval", f"--model={model}", "--device=cpu", f"--out={out}", *task]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=90)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder), layers=8, width=512, inner=1536, vocabulary=4096)
        seconds = interleaved({str(n): partial(evaluate, model, arguments.items, n) for n in (1, 2)}, arguments.rounds)
    print(
        f"One rank {median(seconds['1']):.0f} s, two {median(seconds['2']):.0f} s: {ratio(seconds['1'], seconds['2'])}"
    )
