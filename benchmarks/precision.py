"""Compares int8, nf4 and bfloat16 with float32: A-CFG's predictions, its re-masked positions, and its speed."""

import argparse
from collections import defaultdict
from functools import partial
from statistics import fmean, stdev

import torch
from torch import Tensor

import acfg
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.method.algorithm import predict
from acfg.method.mixing import logit_chunks
from acfg.method.passes import Query
from acfg.sampling.prompts import make_layout
from acfg.settings import MODEL, Settings
from benchmarks.meters import interleaved, ratio

LENGTH, STEPS = 16, 4


@torch.inference_mode()
def predict_once(
    model: acfg.Model, ids: Tensor, guidances: list[acfg.Guidance | None]
) -> list[tuple[Tensor, set[int]]]:
    """For each guidance, return the log-probabilities at the masks and the set of re-masked positions."""
    masks = ids == model.mask_id
    x = Query(ids, ~masks, masks.nonzero()[:, 0])
    predictions = predict(model.runner, [(x, guidance) for guidance in guidances])
    return [
        (
            torch.cat([logits for _, logits in logit_chunks(model.runner, [each])]).log_softmax(-1),
            set((each.passes[-1].ids.cpu() != ids).nonzero()[:, 0].tolist()),
        )
        for each in predictions
    ]


def compare_on_prompt(exact: acfg.Model, others: dict[str, acfg.Model], prompt: str) -> dict[str, list[float]]:
    """Follow the float32 run's tokens. Return each model's mean KL, top-token agreement and re-mask overlap."""
    ids, found = torch.tensor(make_layout(exact, prompt, Settings(length=LENGTH)).ids), defaultdict(list)
    for _ in range(STEPS):
        (expected, remasked), unguided = predict_once(exact, ids, [acfg.Adaptive(), None])
        predictions = {name: predict_once(model, ids, [acfg.Adaptive()])[0] for name, model in others.items()}
        for name, (actual, other_remasked) in (predictions | {"no guidance": unguided}).items():
            kl, same = (expected.exp() * (expected - actual)).sum(-1), expected.argmax(-1) == actual.argmax(-1)
            overlap = len(remasked & other_remasked) / len(remasked | other_remasked)
            found[name].append((float(kl.mean()), float(same.float().mean()), overlap))
        confidence, tokens = expected.cpu().max(-1)
        chosen = confidence.topk(LENGTH // STEPS).indices
        ids[(ids == exact.mask_id).nonzero()[chosen, 0]] = tokens[chosen]
    return {name: list(map(fmean, zip(*rows, strict=True))) for name, rows in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", help="a folder that contains gsm8k/ (default: download from the Hub)")
    parser.add_argument("--prompts", type=int, default=30)
    arguments = parser.parse_args()

    (task,) = build_tasks(Spec(["gsm8k"], arguments.data_dir, limit=arguments.prompts, shots=0))
    prompts, load = [item.requests[0].prompt for item in task.items], partial(acfg.load, arguments.model)
    exact = load(dtype="float32")
    others = {name: load(dtype="float32", quantize=name) for name in ("int8", "nf4")}
    others["bfloat16"] = load(dtype="bfloat16")
    runs = [compare_on_prompt(exact, others, prompt) for prompt in prompts]
    generate = partial(acfg.generate, prompts=prompts[0], length=LENGTH, steps=STEPS, stop_at_eos=False)
    seconds = interleaved(
        {name: partial(generate, model) for name, model in ({"exact": exact} | others).items()}, rounds=5
    )

    print("| | KL ± standard error | Same token | Re-mask overlap | Speed |\n|---|---|---|---|---|")
    for name in runs[0]:
        kl, same, overlap = zip(*(run[name] for run in runs), strict=True)
        rest = f"{fmean(overlap):.3f} | {ratio(seconds['exact'], seconds[name])}" if name in others else " | "
        print(f"| {name} | {fmean(kl):.3f} ± {stdev(kl) / len(kl) ** 0.5:.3f} | {fmean(same):.1%} | {rest} |")
