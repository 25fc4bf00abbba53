"""What int8 and bfloat16 do to A-CFG's predictions, to its re-mask set, and to its speed, against float32."""

import argparse
from collections import defaultdict
from functools import partial
from statistics import fmean, stdev

import torch
from torch import Tensor

import acfg
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.options import Options
from acfg.method.planner import predict
from acfg.method.query import Query
from acfg.sampling.prompts import make_layout
from acfg.settings import MODEL, Settings
from benchmarks.meters import interleaved, ratio

LENGTH, STEPS = 16, 4


@torch.inference_mode()
def observe(model: acfg.Model, ids: Tensor, guidances: list[acfg.Guidance | None]) -> list[tuple[Tensor, set[int]]]:
    """For each guidance, its log-probabilities at the masks and its re-mask set."""
    masks = ids == model.mask_id
    (predictions,) = predict(model._runner, [Query(ids, ~masks, masks.nonzero()[:, 0], guidances, seed=0)])
    return [
        (
            model._runner.head(each.rows).log_softmax(-1),
            set((each.passes[-1].ids.cpu() != ids).nonzero()[:, 0].tolist()),
        )
        for each in predictions
    ]


def follow(exact: acfg.Model, others: dict[str, acfg.Model], prompt: str) -> dict[str, list[float]]:
    """Along the float32 run's tokens: each one's mean KL, top-token agreement and re-mask overlap."""
    ids, found = torch.tensor(make_layout(exact, prompt, Settings(length=LENGTH)).ids), defaultdict(list)
    for _ in range(STEPS):
        (truth, hidden), unguided = observe(exact, ids, [acfg.Adaptive(), None])
        guesses = {name: observe(model, ids, [acfg.Adaptive()])[0] for name, model in others.items()}
        for name, (guess, theirs) in (guesses | {"no guidance": unguided}).items():
            kl, same = (truth.exp() * (truth - guess)).sum(-1), truth.argmax(-1) == guess.argmax(-1)
            found[name].append(
                (float(kl.mean()), float(same.float().mean()), len(hidden & theirs) / len(hidden | theirs))
            )
        sure, tokens = truth.cpu().max(-1)
        chosen = sure.topk(LENGTH // STEPS).indices
        ids[(ids == exact.mask_id).nonzero()[chosen, 0]] = tokens[chosen]
    return {name: list(map(fmean, zip(*rows, strict=True))) for name, rows in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", help="holds gsm8k/; without it the questions come from the Hub")
    parser.add_argument("--prompts", type=int, default=30)
    arguments = parser.parse_args()

    (task,) = build_tasks(Options(["gsm8k"], arguments.data_dir, limit=arguments.prompts, shots=0))
    prompts, load = [item.requests[0].prompt for item in task.items], partial(acfg.load, arguments.model)
    exact = load(dtype="float32")
    others = {"int8": load(dtype="float32", quantize="int8"), "bfloat16": load(dtype="bfloat16")}
    runs = [follow(exact, others, prompt) for prompt in prompts]
    write = partial(acfg.generate, prompts=prompts[0], length=LENGTH, steps=STEPS, stop_at_eos=False)
    seconds = interleaved(
        {name: partial(write, model) for name, model in ({"exact": exact} | others).items()}, rounds=5
    )

    print("| | KL ± standard error | Same token | Re-mask overlap | Speed |\n|---|---|---|---|---|")
    for name in runs[0]:
        kl, same, overlap = zip(*(run[name] for run in runs), strict=True)
        rest = f"{fmean(overlap):.3f} | {ratio(seconds['exact'], seconds[name])}" if name in others else " | "
        print(f"| {name} | {fmean(kl):.3f} ± {stdev(kl) / len(kl) ** 0.5:.3f} | {fmean(same):.1%} | {rest} |")
