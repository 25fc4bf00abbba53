"""Prints the tables of docs/first-run.md, from the counts of `acfg.load` and of `--dry-run`. It needs no weights."""

import argparse

import torch

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.checking import estimate_run
from acfg.evals.keywords import spec_of
from acfg.evals.run import resolve
from acfg.evals.spec import BENCHMARKS, PAPER_BENCHMARKS
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.planning import PUZZLES
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import resolve_family
from acfg.models.hardware import weight_bytes, working_bytes
from acfg.models.loading import Checkpoint
from acfg.models.network.transformer import Network
from acfg.settings import ASSUMED_TFLOPS
from acfg.util.reading import read_json

FREE_GIB = {8: 7.3, 16: 14.4, 24: 22.0, 80: 78.0}  # a card's size in GB -> about what torch finds free on it

# The paper's benchmarks, and their numbers of items. GPQA is gated, so it is left out.
ITEMS = {task: BENCHMARKS["sizes"][task] for task in PAPER_BENCHMARKS if task != "gpqa_main_n_shot"}
ITEMS |= {f"{kind}:{puzzle.DREAM_LEVEL}": puzzle.SIZE for kind, puzzle in PUZZLES.items()}
COUNTED_ITEMS = 60


def print_fit(name: str) -> None:
    config = read_json(files.fetch(name, None, ["config.json"]) / "config.json")
    with torch.device("meta"):
        network = Network(resolve_family(name, config, None).describe(config))
    weights = {kind: weight_bytes(network, torch.bfloat16, kind) for kind in (None, "int8", "nf4")}
    needed = {kind: size + working_bytes(network, torch.bfloat16, kind) for kind, size in weights.items()}
    fits = [[kind or "yes" for kind, size in needed.items() if size <= free * 2**30] for free in FREE_GIB.values()]
    sizes = " / ".join(f"{size / 1e9:.1f}" for size in weights.values())
    print(f"| {name} | {sizes} | {' | '.join(each[0] if each else 'no' for each in fits)} |")


def print_hours(name: str, data_dir: str | None) -> None:
    """For no guidance and A-CFG together. Some items are counted, and the count is scaled to all."""
    answerer = Answerer(Checkpoint(name).without_weights())
    tokens_an_hour = 3600 * ASSUMED_TFLOPS * 1e12 / (2 * answerer.model.runner.active_parameters())
    for task, items in ITEMS.items():
        hours = []
        for speed in ("exact", "careful"):
            spec = spec_of(
                task, [None, acfg.Adaptive()], {"speed": speed}, None, None, data_dir=data_dir, limit=COUNTED_ITEMS
            )
            spec, arms, _ = resolve(answerer, build_tasks(spec), spec, unique="")
            (budget,) = estimate_run(answerer, arms, spec)
            hours.append(f"{budget.tokens / budget.items * items / tokens_an_hour:.2g}")
        print(f"| {task} | {items:,} | {' | '.join(hours)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["Dream-org/Dream-v0-Instruct-7B", "GSAI-ML/LLaDA-8B-Base", "inclusionAI/LLaDA2.0-mini"]
    parser.add_argument("models", nargs="*", default=default, help="the hours are for the first")
    parser.add_argument("--data-dir", help="as in acfg eval")
    arguments = parser.parse_args()
    for model in arguments.models:
        print_fit(model)
    print_hours(arguments.models[0], arguments.data_dir)
