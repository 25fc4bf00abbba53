"""How far each approximation's predictions are from exact A-CFG's.

Every mode follows the exact run's tokens, so that all predict the same masks from the same text. At each step they are
compared at every mask of the current block.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import Tensor

import acfg
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.options import Options
from acfg.method.cost import Cost
from acfg.method.planner import predict
from acfg.models.pool import Pool
from acfg.sampling import reveal
from acfg.sampling.prompts import make_canvas
from acfg.sampling.sequence import Denoising
from acfg.settings import MODEL, Settings
from benchmarks.modes import BETWEEN, MAIN, RULES, Mode

MODES = {name: mode for name, mode in (MAIN | BETWEEN).items() if name != "no guidance"}
SHAPE = {"length": 32, "stop_at_eos": False}


def log_probs(model: acfg.Model, sequences: dict[str, Denoising]) -> dict[str, Tensor]:
    """Each mode's prediction [masks, V] at this step. The unguided one comes from the exact mode's first pass."""
    queries = {name: sequence.next_query() for name, sequence in sequences.items()}
    queries["exact"].guidances = [*queries["exact"].guidances, None]
    predictions = dict(zip(queries, predict(model._runner, list(queries.values())), strict=True))
    rows = {name: each[0].rows for name, each in predictions.items()} | {"no guidance": predictions["exact"][1].rows}
    logits = model._runner.head(torch.cat(list(rows.values())))
    return dict(zip(rows, logits.log_softmax(-1).chunk(len(rows)), strict=True))


@torch.inference_mode()
def follow(
    model: acfg.Model, prompt: str, modes: dict[str, Mode], block: int = 16
) -> dict[str, dict[str, list[float]]]:
    """For each mode, the KL and top-token agreement of each prediction; for each parallel rule, how its picks fare."""
    sequences, pool = {}, Pool()
    for name, (guidance, options) in modes.items():
        settings = Settings(**SHAPE, block=block, **options)
        sequences[name] = Denoising(model, make_canvas(model, prompt, settings), guidance, settings)
        sequences[name].open_caches(pool)
    exact, measured = sequences["exact"], defaultdict(lambda: defaultdict(list))
    early: dict[str, list[tuple[int, int]]] = {name: [] for name in RULES}  # what else each would reveal
    while not exact.result:
        predicted = log_probs(model, sequences)
        truth = predicted.pop("exact")
        for name, guess in predicted.items():
            measured[name]["kl"] += (truth.exp() * (truth - guess)).sum(-1).tolist()
            measured[name]["agreement"] += (truth.argmax(-1) == guess.argmax(-1)).tolist()
        proposals = reveal.propose(truth, Settings(entropy_bound=0), model.mask_id, len(model.tokenizer)).tolist()
        candidates = [reveal.Candidate(int(token), *scores) for token, *scores in proposals]
        (best,) = reveal.choose(candidates, 1, exact.settings, ())
        for name, rule in RULES.items():
            chosen = reveal.choose(candidates, 1, Settings(**rule), ())
            early[name] += [(exact.holes[i], candidates[i].token) for i in chosen if i != best]
        tokens = {exact.holes[best]: candidates[best].token}
        for sequence in sequences.values():
            sequence.reveal(tokens, Cost())
    for name, picks in early.items():
        measured[name]["agreement"] = [int(exact.ids[at]) == token for at, token in picks]
    return measured


def summarize(runs: list[dict[str, dict[str, list[float]]]]) -> dict[str, dict[str, float]]:
    summary = {}
    for name in runs[0]:
        agreement = [value for run in runs for value in run[name]["agreement"]]
        summary[name] = {"agreement": fmean(agreement or [float("nan")]), "predictions": len(agreement)}
        if "kl" in runs[0][name]:
            means = [fmean(run[name]["kl"]) for run in runs]
            summary[name] |= {"kl": fmean(means), "kl_stderr": stdev(means) / len(means) ** 0.5}
    return summary


def print_summary(summary: dict[str, dict[str, float]]) -> None:
    print("| Mode | KL ± standard error | Of the yardstick's | Same token | Predictions |\n|---|---|---|---|---|")
    for name, row in summary.items():
        kl = (
            f"{row['kl']:.3f} ± {row['kl_stderr']:.3f} | {row['kl'] / summary['no guidance']['kl']:.2f}"
            if "kl" in row
            else " | "
        )
        print(f"| {name} | {kl} | {row['agreement']:.1%} | {row['predictions']} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", help="holds gsm8k/; without it the questions come from the Hub")
    parser.add_argument("--prompts", type=int, default=30)
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--block", type=int, default=16)
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--out", type=Path, default=Path("runs/fidelity.json"))
    arguments = parser.parse_args()

    (task,) = build_tasks(Options(["gsm8k"], arguments.data_dir, limit=arguments.prompts, shots=arguments.shots))
    model = acfg.load(arguments.model)
    modes = {name: MODES[name] for name in ("exact", *arguments.modes)}
    runs = []
    for item in task.items:
        runs.append(follow(model, item.requests[0].prompt, modes, arguments.block))
        print(f"{len(runs)} of {len(task.items)} prompts", flush=True)
    print_summary(summary := summarize(runs))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(summary, indent=2))
