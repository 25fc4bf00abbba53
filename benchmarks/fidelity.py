"""Measures how far each approximation's predictions are from the exact ones, on few-shot prompts and one block of 32.

Every mode is forced to follow the tokens of exact A-CFG. A mode with another guidance is compared with that guidance's
exact predictions for the same tokens.
"""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

import acfg
from acfg.evals.tasks.task import digest
from acfg.sampling.fidelity import Distances, ExactStep, Fidelity, exact_run, follow
from acfg.sampling.prompts import make_layout
from acfg.settings import MODEL, Settings
from benchmarks.modes import ADAPTIVE, ALL, Mode
from benchmarks.workloads import PARTS, few_shot_prompts

SHAPE = {"length": 32, "stop_at_eos": False}
MODES = [name for name in ALL if name not in ("exact", "no guidance", "shallow")]
# Modes that need extra full forward passes for each compared step are compared only at every 8th step. The offset
# changes from prompt to prompt, so that all steps are covered.
COMPARE_EVERY = 8


def load_exact_steps(model: acfg.Model, prompt: str, folder: Path) -> list[ExactStep]:
    """The exact run's steps. It takes minutes, so they are saved. Delete them if the model or exact A-CFG changes."""
    path, settings = folder / f"{digest([model.name, prompt, 'steps'])}.pt", Settings(**SHAPE)
    if not path.exists():
        steps = [
            (p.positions, p._count, tokens, torch.stack([p._passes.rows, p._passes.cond.rows]))
            for p, tokens in exact_run(model, make_layout(model, prompt, settings), (ADAPTIVE, settings))
        ]
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(steps, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)

    def logits(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(model._runner.head, rows.to(model.device)))

    return [ExactStep(*step, partial(logits, rows)) for *step, rows in torch.load(path)]


def replay_with_guidance(
    model: acfg.Model, prompt: str, guidance: acfg.Guidance, steps: list[ExactStep]
) -> list[ExactStep]:
    """Replay the same steps and tokens, and record this guidance's exact logits at the compared steps."""
    found = []

    def replaying(x: acfg.Canvas) -> Any:
        for step in steps:
            if step.logits:
                p = yield x.predict(step.positions)
                step = step._replace(logits=lambda p=p: (p.logits, p.unguided))
            found.append(step)
            x.write(list(step.tokens), list(step.tokens.values()))

    acfg.generate(model, prompt, guidance, sampler=replaying, **SHAPE)
    return found


def measure_prompt(
    model: acfg.Model, tested: acfg.Model, prompt: str, index: int, mode: Mode, folder: Path
) -> Distances:
    """Compare one mode with the exact run on prompt number `index`. `tested` is `model`, or its quantized version."""
    guidance, options = mode.guidance, SHAPE | mode.options
    steps, has_other_guidance = load_exact_steps(model, prompt, folder), guidance not in (None, ADAPTIVE)
    if has_other_guidance or mode.quantize:
        steps = [step._replace(logits=None) if (i + index) % COMPARE_EVERY else step for i, step in enumerate(steps)]
    if has_other_guidance:
        steps = replay_with_guidance(model, prompt, guidance, steps)
    layout = make_layout(tested, prompt, Settings(**SHAPE))
    return follow(tested, layout, {"mode": (guidance, Settings.of(options))}, steps)["mode"]


def summarize(prompts: list[Distances]) -> dict[str, Any]:
    shares = [fmean(each.kl) / fmean(each.unguided_kl) for each in prompts]
    return asdict(Fidelity.over(prompts)) | {"shares": shares}


def measure(model: acfg.Model, prompts: list[str], modes: dict[str, Mode], folder: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, list[Distances]] = {name: [] for name in modes}
    models: dict[str | None, acfg.Model] = {None: model}
    for quantize in {mode.quantize for mode in modes.values() if mode.quantize}:
        models[quantize] = acfg.load(model.name, device=model.device, quantize=quantize)
    for index, prompt in enumerate(prompts):
        for name, mode in modes.items():
            found[name].append(measure_prompt(model, models[mode.quantize], prompt, index, mode, folder))
        print(f"{index + 1} of {len(prompts)} prompts", flush=True)
    return {name: summarize(each) for name, each in found.items()}


def print_table(found: dict[str, dict[str, Any]]) -> None:
    header = ["Mode", "KL", "Relative KL error", "Median prompt", "Worst", "Above 1", "Same top token", "Tokens/step"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, row in found.items():
        errors, shares = f"{row['kl']:.3f} | {row['share']:.3f} ± {row['share_stderr']:.3f}", row["shares"]
        spread = f"{median(shares):.2f} | {max(shares):.2f} | {sum(share > 1 for share in shares)} of {len(shares)}"
        print(f"| {name} | {errors} | {spread} | {row['same_top']:.1%} | {row['tokens_a_step']:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", help="a folder that contains gsm8k/ (default: download from the Hub)")
    parser.add_argument("--part", choices=PARTS, default="test", help="use only `tuning` to choose settings")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for exact/ and fidelity-PART.json")
    arguments = parser.parse_args()

    model = acfg.load(arguments.model)
    prompts = few_shot_prompts(model, arguments.data_dir, arguments.part)
    found = measure(model, prompts, {name: ALL[name] for name in arguments.modes}, arguments.out / "exact")
    print_table(found)
    path = arguments.out / f"fidelity-{arguments.part}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}  # modes may be measured a few at a time
    path.write_text(json.dumps(earlier | found, indent=2))
