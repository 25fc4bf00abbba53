"""Runs the CUDA tests and the 8B-size benchmark, and writes their output to one file.

It needs no network access and no optional packages. Each stage runs in its own process with a time limit, so a crash
or a hang affects only that stage.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

import torch
import transformers

import acfg

ROOT = Path(__file__).parents[1]


def stages(device: str) -> dict[str, tuple[list[str], int]]:
    """Map each stage's title to its command and its time limit in seconds. The limits total under ten minutes."""
    size = "llada-8b" if device == "cuda" else "toy"
    speed = ["benchmarks.speed", "--only", size, f"{size}-batch", "--rounds", "1"]
    return {
        "The CUDA tests": (["unittest", "--verbose", "tests.models.test_cuda"], 170),
        "Eager": (speed, 170),
        "Compiled": ([*speed, "--compile"], 230),
    }


def describe(device: str) -> str:
    hardware = "no GPU: running on the CPU with a toy model"
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        hardware = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm{card.major}{card.minor}"
    versions = f"torch {torch.__version__} (CUDA {torch.version.cuda}), transformers {transformers.__version__}"
    return f"acfg {acfg.__version__}, {versions}, Python {platform.python_version()}\n{hardware}"


def run_stage(arguments: list[str], seconds: float, device: str, report: TextIO) -> str:
    """Run one stage, and return its outcome as text."""
    environment = os.environ | {"ACFG_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=report, stderr=report, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    return f"FAILED with status {done.returncode}" if done.returncode else "passed"


def check(device: str, out: Path) -> bool:
    outcomes = []
    with out.open("w", encoding="utf-8") as report:
        print(describe(device), file=report)
        for title, (arguments, seconds) in stages(device).items():
            print(f"\n# {title}\n", file=report, flush=True)
            started = time.monotonic()
            outcomes.append(run_stage(arguments, seconds, device, report))
            for file in (report, sys.stdout):
                print(f"{title}: {outcomes[-1]}, in {time.monotonic() - started:.0f} s", file=file, flush=True)
    print(f"The report is in {out}")
    return set(outcomes) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests this script without a GPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU. Use `--device cpu` to test this script without one")
    sys.exit(0 if check(arguments.device, arguments.out) else 1)
