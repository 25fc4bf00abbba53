"""Times a block diffusion model's exact KV cache: generation against reference/blocks.py, and MMLU prefix sharing."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.settings import MODEL
from benchmarks.meters import interleaved, ratio
from benchmarks.workloads import random_prompts
from reference import blocks, plain
from reference.families import write_family

# Workload P's sizes, in SDAR's layout.
SIZES = {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 1536, "vocab_size": 4096, "head_dim": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 4096}
PROMPT, LENGTH, BLOCK = 768, 64, 32
GUIDANCES = {"none": None, "static": acfg.Static(), "adaptive": acfg.Adaptive()}


def time_generation(model: acfg.Model, network: Callable[..., torch.Tensor], rounds: int) -> None:
    (prompt,), masked, outputs = random_prompts(model, 1, PROMPT), blocks.blockwise(network, BLOCK), {}
    static, adaptive = GUIDANCES["static"], GUIDANCES["adaptive"]
    predictors = {
        "none": masked,
        "static": plain.static(masked, model.mask_id, static.scale, PROMPT),
        "adaptive": plain.adaptive(masked, model.mask_id, adaptive.scale, adaptive.rho),
    }

    def run_reference(name: str) -> None:
        arguments = torch.tensor(prompt), model.mask_id, LENGTH, BLOCK, len(model.tokenizer)
        outputs["reference"] = blocks.generate(predictors[name], *arguments).tolist()

    def run_acfg(name: str, cache: str) -> None:
        settings = {"length": LENGTH, "block": BLOCK, "threshold": 1, "stop_at_eos": False, "cache": cache}
        outputs[cache] = acfg.generate(model, [prompt], GUIDANCES[name], **settings)[0].ids

    run_acfg("static", "none")  # warms up
    print("| Guidance | Cache | Reference, s | Ours, s | Faster by | Same tokens |\n|---|---|---|---|---|---|")
    for name in GUIDANCES:
        caches = ["none", "weak"] if name == "adaptive" else ["none"]
        runs = {"reference": partial(run_reference, name)} | {cache: partial(run_acfg, name, cache) for cache in caches}
        seconds = interleaved(runs, rounds)
        for cache in caches:
            slow, fast = seconds["reference"], seconds[cache]
            same = sum(a == b for a, b in zip(outputs["reference"], outputs[cache], strict=True))
            times = f"{median(slow):.1f} | {median(fast):.2f} | {ratio(slow, fast)}"
            print(f"| {name} | {cache} | {times} | {same} of {LENGTH} |", flush=True)


def time_prefix_sharing(model: acfg.Model, data_dir: str | None, subjects: list[str], items: int, rounds: int) -> None:
    tasks = build_tasks(Spec([f"mmlu_{subject}" for subject in subjects], data_dir, limit=items, shots=5))
    requests, values = [request for task in tasks for item in task.items for request in item.requests], {}

    def run(name: str, mode: str) -> None:
        configured = [replace(each, settings=each.settings | {"exact_cache": mode == "shared"}) for each in requests]
        answers = dict(Answerer(model).answer(configured, [GUIDANCES[name]]))
        values[mode] = torch.tensor([answers[index][0]["value"] for index in range(len(requests))])

    sizes = [len(Answerer(model).pairs(request)[0].context) for request in requests]
    print(f"\n{len(requests) // 4} items of {', '.join(subjects)}; the median prompt has {median(sizes):.0f} tokens\n")
    print("| Guidance | Not shared, s | Shared, s | Faster by | Largest difference |\n|---|---|---|---|---|")
    for name in GUIDANCES:
        runs = {mode: partial(run, name, mode) for mode in ("unshared", "shared")}
        unshared, shared = interleaved(runs, rounds).values()
        difference = float((values["unshared"] - values["shared"]).abs().max())
        times = f"{median(unshared):.1f} | {median(shared):.1f} | {ratio(unshared, shared)}"
        print(f"| {name} | {times} | {difference:.1g} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["generation", "mmlu"])
    parser.add_argument("--data-dir", help="a folder that contains mmlu/ (default: download from the Hub)")
    parser.add_argument("--subjects", nargs="+", default=["anatomy", "astronomy"])
    parser.add_argument("--items", type=int, default=25, help="the number of items per subject")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        network = write_family(Path(name), "sdar", std=0.05, **SIZES)
        if arguments.only != "mmlu":
            time_generation(acfg.load(name, device="cpu"), network, arguments.rounds)
        if arguments.only != "generation":
            # With a real tokenizer, prompts have their real length and each letter is one token.
            write_family(Path(name), "sdar", std=0.05, **SIZES | {"vocab_size": 50368})
            model = acfg.load(name, device="cpu", tokenizer=MODEL)
            time_prefix_sharing(model, arguments.data_dir, arguments.subjects, arguments.items, arguments.rounds)
