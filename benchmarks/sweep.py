"""Times the paper's grid of 25 settings on a likelihood task, run together and run one by one."""

import argparse
from statistics import median

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.method.options import grid
from acfg.settings import MODEL
from benchmarks.meters import interleaved, ratio

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir")
    parser.add_argument("--items", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    (task,) = build_tasks(Spec(["arc_challenge"], arguments.data_dir, limit=arguments.items, samples=2))
    requests, answerer = [r for item in task.items for r in item.requests], Answerer(acfg.load(arguments.model))
    cells = grid(["none", "static", "adaptive"], {"scale": [0.5, 1, 1.5, 2], "rho": [0.1, 0.3, 0.5, 0.7, 0.9]})
    values = {}

    def run(name: str, groups: list[list[acfg.Guidance | None]]) -> None:
        for group in groups:
            for index, answers in answerer.answer(requests, group):
                values.setdefault(name, {}).update({(index, group[g]): each["value"] for g, each in answers.items()})

    runs = {"together": lambda: run("together", [cells]), "alone": lambda: run("alone", [[cell] for cell in cells])}
    seconds = interleaved(runs, arguments.rounds)
    difference = max(abs(value - values["alone"][key]) for key, value in values["together"].items())
    print(f"Together {median(seconds['together']):.1f} s, one by one {median(seconds['alone']):.1f} s")
    speedup = ratio(seconds["alone"], seconds["together"])
    print(f"{speedup} faster; the largest difference in a likelihood is {difference:.1g}")
