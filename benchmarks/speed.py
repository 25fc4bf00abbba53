"""Measures each mode's speed against exact A-CFG and reference/plain.py, a step's memory, and how time scales."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

import acfg
from acfg.models.native import GPU_ROWS
from acfg.models.network.attention import Looped
from benchmarks import workloads
from benchmarks.meters import FlopCounter, interleaved, matmul_peak, peak_memory, ratio
from benchmarks.modes import ADAPTIVE, CHEAP, MAIN, NEAR, PRESETS, Mode, only
from benchmarks.workloads import FULL_SIZE, Workload, random_prompts
from reference import plain

CPU_PARTS = [
    "paper",
    "host",
    "few-shot",
    "small",
    "small-batch",
    "modernbert",
    "memory",
    "growth",
    "short",
    "shallow",
    "speculative",
]
GPU_PARTS = [f"{name}{suffix}" for name in FULL_SIZE for suffix in ("", "-batch")]
BATCH = 8
MIB = 2**20


def compare(work: Workload, modes: dict[str, Mode], rounds: int, warm_ups: int = 0) -> dict[str, float]:
    """Print the table, and return each mode's speed against the exact one. plain.py takes one prompt at a time."""
    model, (prompt, suffix) = work.model, work.plain_input()
    guided = plain.adaptive(work.plain, model.mask_id, ADAPTIVE.scale, ADAPTIVE.rho)
    uncached_steps = work.uncached_steps or work.length
    modes = {name: mode for name, mode in modes.items() if not mode.quantize or mode.quantize in work.quantized}
    steps = {name: work.length if mode.options else uncached_steps for name, mode in modes.items()}
    steps["plain.py"] = uncached_steps
    shape = {"length": work.length, "block": work.block}
    models = {name: work.quantized[mode.quantize] if mode.quantize else model for name, mode in modes.items()}
    outputs, operations = {}, {}

    def stream(name: str) -> Iterator[acfg.Step]:
        guidance, options = modes[name].guidance, shape | modes[name].options
        return acfg.stream(models[name], work.prompts, guidance, stop_at_eos=False, steps=steps[name], **options)

    def run_plain(steps: int = uncached_steps) -> None:
        known_ids = len(model.tokenizer)
        outputs["plain"] = plain.generate(
            guided, prompt, model.mask_id, steps=steps, known_ids=known_ids, suffix=suffix, **shape
        )

    def run(name: str) -> None:
        counter = FlopCounter(models[name])
        outputs[name] = counter.count(
            lambda: [step.result.ids for step in stream(name) if step.result and not step.index]
        )
        operations[name] = counter.operations

    def first_steps(name: str) -> None:
        list(islice(stream(name), 2 * len(work.prompts)))

    # These short runs also warm everything up. Compiled models also need full warm-up runs.
    memory = {"plain.py": peak_memory(partial(run_plain, work.length // work.block), model.device)}
    memory |= {name: peak_memory(partial(first_steps, name), model.device) for name in modes}
    runs: dict[str, Callable[[], None]] = {name: partial(run, name) for name in modes}
    interleaved(runs, warm_ups)
    timed, peak = interleaved({"plain.py": run_plain} | runs, rounds), matmul_peak(model)

    same = outputs["exact"][0] == outputs["plain"].tolist()
    print(
        f"{len(work.prompts)} x {len(prompt)} prompt tokens, {shape}, {rounds} rounds; peak {peak / 1e9:,.0f} GFLOP/s"
    )
    print(f"Uncached modes are timed on {uncached_steps} steps, and scaled to {work.length}.")
    print(f"The exact mode's tokens {'equal' if same else 'DIFFER FROM'} plain.py's.\n")
    print("| Mode | Seconds/prompt | Against exact | Against plain.py | Share of peak FLOP/s | Memory above weights |")
    print("|---|---|---|---|---|---|")
    seconds = {}
    for name, times in timed.items():
        prompts = len(work.prompts) if name in modes else 1
        seconds[name] = [time * work.length / steps[name] / prompts for time in times]
    for name, times in seconds.items():
        speeds = f"{ratio(seconds['exact'], times)} | {ratio(seconds['plain.py'], times)}"
        share = f"{operations[name] / median(timed[name]) / peak:.0%}" if name in modes else ""
        print(f"| {name} | {median(times):.2f} | {speeds} | {share} | {memory[name] / MIB:.0f} MiB |", flush=True)
    return {name: median(seconds["exact"]) / median(seconds[name]) for name in modes}


def measure_step_memory() -> None:
    vocabulary, tokens = 126_464, 1280
    model = workloads.small(vocabulary=vocabulary).model
    steps = acfg.stream(model, random_prompts(model, BATCH, tokens - 256), length=256, temperature=1.0)
    used, logits = peak_memory(lambda: next(steps), model.device), 2 * BATCH * tokens * vocabulary * 4
    print(
        f"One A-CFG step, {BATCH} x {tokens} tokens, vocabulary {vocabulary:,}: {used / MIB:.0f} MiB above the weights,"
    )
    print(f"{used / logits:.1%} of the {logits / MIB:,.0f} MiB that both passes' logits would take.")


def measure_host_time() -> None:
    """Time cached steps of 32 layers that are too narrow for their arithmetic to matter. A fast GPU would wait as long.

    Attention stands still, since on a GPU it is one call for the whole batch, and on a CPU a call for each sequence.
    """
    arch = replace(workloads.TOY, layers=workloads.TOY.layers * 16)
    model = workloads.full_size(arch, device="cpu", dtype=torch.float32).model
    print("| Batch | `careful` | `fast` |\n|---|---|---|")
    for batch in (1, 32):
        prompts, cells = random_prompts(model, batch, 128), []
        for speed in PRESETS:
            steps = acfg.stream(model, prompts, length=32, speed=speed, batch_size=batch, stop_at_eos=False)
            with (
                patch.object(Looped, "__call__", lambda _, q, k, v: q.flatten(1)),
                patch.object(model.runner, "call_tokens", GPU_ROWS),
            ):
                next_steps = partial(_take, steps, 3 * batch)  # `fast` repeats itself every three steps
                next_steps()
                whole = interleaved({"": next_steps}, rounds=4)[""]
                with patch.object(model.runner, "forward", lambda rows: torch.zeros(len(rows.read), arch.width)):
                    outside = interleaved({"": next_steps}, rounds=4)[""]
            cells.append(f"{median(whole) / 3e-3:.1f} ms, {median(outside) / 3e-3:.1f} of them outside the layers")
        print(f"| {batch} | {' | '.join(cells)} |", flush=True)


def _take(steps: Iterator[acfg.Step], count: int) -> None:
    assert len(list(islice(steps, count))) == count


def measure_scaling(rounds: int) -> None:
    model = workloads.small().model
    counter, operations = FlopCounter(model), {}
    cases = {"base": (1, 256), "10x the prompt length": (1, 2560), "10x the prompts": (10, 256)}

    def run(name: str) -> None:
        counter.count(
            lambda: acfg.generate(model, random_prompts(model, *cases[name]), length=32, steps=4, stop_at_eos=False)
        )
        operations[name] = counter.operations

    run("base")
    seconds = {name: median(times) for name, times in interleaved({n: partial(run, n) for n in cases}, rounds).items()}
    print("| Exact A-CFG at | Time | FLOPs | Time / FLOPs |\n|---|---|---|---|")
    for name in list(cases)[1:]:
        time, work = seconds[name] / seconds["base"], operations[name] / operations["base"]
        print(f"| {name} | {time:.1f}x | {work:.1f}x | {time / work:.2f} |")


def measure_guidance_cost(work: Workload, guidance: acfg.Guidance, rounds: int) -> None:
    shape = {"length": work.length, "block": work.block, "steps": work.uncached_steps, "stop_at_eos": False}
    write = partial(acfg.generate, work.model, work.prompts, **shape)
    runs = {"none": partial(write, None), "guided": partial(write, guidance)}
    interleaved(runs, rounds=1)
    seconds = interleaved(runs, rounds)
    print(f"{guidance} takes {ratio(seconds['guided'], seconds['none'])} the time of no guidance.")


def measure_speculation(rounds: int) -> None:
    """Time speculative sampling on the puzzle model, since random weights give no realistic acceptance rate."""
    model = acfg.load("builtin:puzzles")
    prompts = [*workloads.puzzles("countdown", 3, 100), *workloads.puzzles("sudoku", 6, 100)]
    print("| Guidance | Same tokens | Steps | Passes | Time at batch 1 |\n|---|---|---|---|---|")
    for name, guidance in (("none", None), ("A-CFG", ADAPTIVE)):
        print(f"| {name} | {speculation_row(model, prompts, guidance, rounds)} |", flush=True)


def speculation_row(model: acfg.Model, prompts: list[str], guidance: acfg.Guidance | None, rounds: int) -> str:
    steps: dict[str, list[acfg.Step]] = {}

    def run(sampler: str) -> None:
        steps[sampler] = list(acfg.stream(model, prompts, guidance, sampler=sampler, batch_size=1))

    seconds = interleaved({sampler: partial(run, sampler) for sampler in ("default", "speculative")}, rounds)
    default, drafted = ([step.result for step in run_steps if step.result] for run_steps in steps.values())
    same = sum(one.ids == other.ids for one, other in zip(default, drafted, strict=True))
    passes = sum(result.passes for result in drafted) / sum(result.passes for result in default)
    ratios = f"{len(steps['speculative']) / len(steps['default']):.2f}x | {passes:.2f}x"
    return f"{same} of {len(prompts)} | {ratios} | {ratio(seconds['speculative'], seconds['default'])}"


def measure(part: str, rounds: int, compile: bool, data_dir: str | None) -> dict[str, float] | None:
    name, batch = part.removesuffix("-batch"), BATCH if part.endswith("-batch") else 1
    timed = partial(compare, rounds=rounds, warm_ups=2 if compile else 0)
    gpu_modes = only("exact", *PRESETS, "no guidance, dual", "shallow", "speculative", "w8a8", "nf4")
    if name in FULL_SIZE:
        return timed(workloads.full_size(FULL_SIZE[name], batch, compile=compile), gpu_modes)
    if name == "toy":
        work = workloads.full_size(workloads.TOY, batch, "cpu", compile)
        prompts = random_prompts(work.model, batch, 9)
        return timed(replace(work, prompts=prompts, length=4, block=2, uncached_steps=2), gpu_modes)
    loading = {"compile": compile, "quantized": [] if compile else ["w8a8"]}
    if name == "paper":
        return timed(workloads.paper_length(batch, **loading), only("exact", *PRESETS, *CHEAP, "no guidance, dual"))
    if name == "few-shot":
        return timed(workloads.few_shot(batch, **loading), MAIN | PRESETS | CHEAP | NEAR)
    if name == "host":
        return measure_host_time()
    if name == "small":
        return timed(workloads.small(batch, compile=compile), MAIN)
    if name == "modernbert":
        return timed(workloads.modernbert(data_dir, compile=compile), only("exact", "fast", "fastest"))
    if name == "short":
        return measure_guidance_cost(workloads.small(), acfg.ShortContext(), rounds)
    if name == "shallow":
        return measure_guidance_cost(workloads.few_shot(), acfg.Shallow(), rounds)
    if name == "speculative":
        return measure_speculation(rounds)
    return measure_step_memory() if name == "memory" else measure_scaling(rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CPU_PARTS, "few-shot-batch", *GPU_PARTS, "toy", "toy-batch"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--data-dir", help="a folder that contains gsm8k/, for the modernbert part")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where speed-PART.json files go")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and set(arguments.only or ()) & set(GPU_PARTS):
        parser.error("the full-size parts need a CUDA GPU")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in arguments.only or (GPU_PARTS if torch.cuda.is_available() else CPU_PARTS):
        print(f"\n## {part}{f' on {torch.cuda.get_device_name()}' if part in GPU_PARTS else ''}\n", flush=True)
        if speeds := measure(part, arguments.rounds, arguments.compile, arguments.data_dir):
            arguments.out.mkdir(parents=True, exist_ok=True)
            (arguments.out / f"speed-{part}.json").write_text(json.dumps(speeds, indent=2))
