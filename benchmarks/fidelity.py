"""Measures how far each approximation's predictions are from the exact ones, on few-shot prompts and three blocks.

Every mode is forced to write the same tokens in the same order, and is compared with its own guidance's exact
predictions. No compared mode chose those tokens: unguided decoding did.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any

import acfg
from acfg.evals.tasks.task import digest
from acfg.sampling.fidelity import Distances, ExactStep, Fidelity, exact_steps, follow
from acfg.sampling.prompts import make_layout
from acfg.settings import MODEL, Settings
from acfg.util.writing import write_text
from benchmarks.modes import ADAPTIVE, ALL, Mode
from benchmarks.workloads import PARTS, few_shot_prompts

SHAPE = {"length": 96, "block": 32, "stop_at_eos": False}
MODES = [name for name in ALL if name not in ("exact", "no guidance", "shallow")]
# An exact prediction is slow, so only every 8th step is compared. The offset changes from prompt to prompt, so that
# 8 prompts cover all steps.
COMPARE_EVERY = 8


def exact_predictions(
    model: acfg.Model, prompt: str, guidance: acfg.Guidance, steps: list[ExactStep], offset: int
) -> list[ExactStep]:
    """The same steps and tokens, with this guidance's exact logits at the compared steps."""
    found = []

    def replaying(x: acfg.Canvas) -> Any:
        for i, step in enumerate(steps):
            p = None if (i + offset) % COMPARE_EVERY else (yield x.predict(step.positions))
            found.append(step._replace(logits=p and (lambda p=p: (p.logits, p.unguided))))
            x.write(list(step.tokens), list(step.tokens.values()))

    acfg.generate(model, prompt, guidance, sampler=replaying, **SHAPE)
    return found


def measure_prompt(
    models: dict[str | None, acfg.Model], prompt: str, index: int, modes: dict[str, Mode], folder: Path
) -> Iterator[tuple[str, Distances]]:
    """Each result takes up to a minute, so it is saved. Delete the folder if the model or a mode changes."""
    model = models[None]
    layout = make_layout(model, prompt, Settings(**SHAPE))
    written = cache(lambda: exact_steps(model, layout, (None, Settings.of(SHAPE | {"speed": "careful"}))))
    exact = cache(lambda guidance: exact_predictions(model, prompt, guidance, written(), index))
    for name, mode in modes.items():
        if not (path := folder / f"{digest([model.name, prompt, index, name])}.json").exists():
            tested = {name: (mode.guidance, Settings.of(SHAPE | mode.options))}
            found = follow(models[mode.quantize], layout, tested, exact(mode.guidance or ADAPTIVE))[name]
            folder.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(asdict(found)))
        yield name, Distances(**json.loads(path.read_text()))


def summarize(prompts: list[Distances]) -> dict[str, Any]:
    shares = [fmean(each.kl) / fmean(each.unguided_kl) for each in prompts]
    return asdict(Fidelity.over(prompts)) | {"shares": shares}


def measure(model: acfg.Model, prompts: list[str], modes: dict[str, Mode], folder: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, list[Distances]] = {name: [] for name in modes}
    models: dict[str | None, acfg.Model] = {None: model}
    for quantize in {mode.quantize for mode in modes.values() if mode.quantize}:
        models[quantize] = acfg.load(model.name, device=model.device, quantize=quantize)
    for index, prompt in enumerate(prompts):
        for name, distances in measure_prompt(models, prompt, index, modes, folder):
            found[name].append(distances)
        print(f"{index + 1} of {len(prompts)} prompts", flush=True)
    return {name: summarize(each) for name, each in found.items()}


def show(found: dict[str, dict[str, Any]]) -> None:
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
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument(
        "--out", type=Path, default=Path("runs"), help="the folder for distances/ and fidelity-PART.json"
    )
    arguments = parser.parse_args()

    model = acfg.load(arguments.model)
    prompts = few_shot_prompts(model, arguments.data_dir, arguments.part)[: arguments.prompts]
    found = measure(model, prompts, {name: ALL[name] for name in arguments.modes}, arguments.out / "distances")
    show(found)
    path = arguments.out / f"fidelity-{arguments.part}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}  # modes may be measured a few at a time
    path.write_text(json.dumps(earlier | found, indent=2))
