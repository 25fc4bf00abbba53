"""Counts the forward passes that scoring a task needs, without running the network."""

import argparse
from pathlib import Path

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.scoring.scorer import Scorer
from acfg.settings import MODEL, SAMPLES


def count_passes(model: acfg.Model, name: str, data_dir: Path | None, limit: int | None = None) -> tuple[int, int]:
    """Return the number of candidate answers in the task, and the unguided forward passes needed to score them."""
    (task,) = build_tasks(Spec([name], data_dir and str(data_dir), limit=limit, shots=0))
    requests = [request for item in task.items for request in item.requests]
    answerer = Answerer(model)
    pairs = ((None, pair) for request in requests for pair in answerer.pairs(request))
    return len(requests), sum(1 for _ in Scorer(model, [None]).inputs(pairs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", type=Path)
    arguments = parser.parse_args()
    model = acfg.load(arguments.model, device="cpu")
    for name, plain_draws in {"arc_challenge": SAMPLES, "winogrande": SAMPLES, "piqa": SAMPLES, "mmlu": 1}.items():
        candidates, passes = count_passes(model, name, arguments.data_dir)
        plain = candidates * plain_draws
        print(f"{name}: {passes:,} passes against {plain:,} at {plain_draws} each: {plain / passes:.2f}x fewer")
