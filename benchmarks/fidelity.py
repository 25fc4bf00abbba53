"""How far each approximation's predictions are from exact A-CFG's, on few-shot prompts and one block of 32."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

import acfg
from acfg.evals.tasks.task import digest
from acfg.sampling.fidelity import ExactStep, Fidelity, exact_run, follow
from acfg.sampling.prompts import make_layout
from acfg.settings import MODEL, Settings
from benchmarks.modes import ADAPTIVE, ALL, Mode
from benchmarks.workloads import PARTS, few_shot_prompts

SHAPE = {"length": 32, "stop_at_eos": False}
MODES = [name for name in ALL if name not in ("exact", "no guidance")]


def stored_steps(model: acfg.Model, prompt: str, folder: Path) -> list[ExactStep]:
    """The exact run takes minutes, so its hidden rows are kept. Delete them if the model or the exact path changes."""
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


def measure(model: acfg.Model, prompts: list[str], modes: dict[str, Mode], folder: Path) -> dict[str, Fidelity]:
    checked = {name: (guidance, Settings.of(SHAPE | options)) for name, (guidance, options) in modes.items()}
    runs = []
    for prompt in prompts:
        layout = make_layout(model, prompt, Settings(**SHAPE))
        runs.append(follow(model, layout, checked, stored_steps(model, prompt, folder)))
        print(f"{len(runs)} of {len(prompts)} prompts", flush=True)
    return {name: Fidelity.over([run[name] for run in runs]) for name in modes}


def print_table(found: dict[str, Fidelity]) -> None:
    print("| Mode | KL | Of no guidance's | Same top token | Same written | Tokens a step |\n|---|---|---|---|---|---|")
    for name, row in found.items():
        errors = f"{row.kl:.3f} | {row.share:.3f} ± {row.share_stderr:.3f}"
        print(f"| {name} | {errors} | {row.same_top:.1%} | {row.same_written:.1%} | {row.tokens_a_step:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data-dir", help="holds gsm8k/; without it the questions come from the Hub")
    parser.add_argument("--part", choices=PARTS, default="test", help="choose settings on `tuning` alone")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="for exact/ and fidelity-PART.json")
    arguments = parser.parse_args()

    model = acfg.load(arguments.model)
    prompts = few_shot_prompts(model, arguments.data_dir, arguments.part)
    found = measure(model, prompts, {name: ALL[name] for name in arguments.modes}, arguments.out / "exact")
    print_table(found)
    path = arguments.out / f"fidelity-{arguments.part}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}  # modes may be measured a few at a time
    path.write_text(json.dumps(earlier | {name: asdict(row) for name, row in found.items()}, indent=2))
