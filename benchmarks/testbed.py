"""Trains a small masked diffusion model in LLaDA's layout on Sudoku or 3-number Countdown.

It is a fixture for studying guidance, on puzzles from acfg's generators. Dream's test puzzles are held out. Their
solutions cannot be for Sudoku, which has only 288 solved grids.
"""

import argparse
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from acfg.evals.tasks.options import Options
from acfg.evals.tasks.planning import PUZZLES, Planning
from acfg.models.loading import load_outline
from reference.checkpoint import byte_tokenizer, write_checkpoint
from reference.network import PlainNetwork

BATCH = 64


class Recipe(NamedTuple):
    task: str
    puzzles: int  # a level
    length: int  # of an answer with its end tokens
    width: int
    steps: int
    words: list[str]  # tokens beyond the single bytes


RECIPES = {
    "sudoku": Recipe("sudoku", 4000, 20, 64, 1500, []),
    # With a token for each digit, a model of this size does not even learn to copy the numbers in that time.
    "countdown": Recipe("countdown:3", 200_000, 14, 96, 10_000, ["Input: ", "\nOutput:", *map(str, range(10, 200))]),
}


def identity(puzzle: str) -> tuple[str, ...]:
    """Countdown's numbers in another order are the same puzzle."""
    *numbers, last = puzzle.split(",")
    return *sorted(numbers), last


def training_pairs(name: str, count: int, data_dir: str | None) -> Iterator[tuple[str, str]]:
    """Zero-shot prompts with no instruction, and their answers."""
    test, puzzle = Planning(RECIPES[name].task, Options(data_dir=data_dir)), PUZZLES[name]
    held_out = {identity(item.question) for item in test.items}
    ending, lead = puzzle.gap.rstrip(" "), puzzle.gap.rstrip("\n")
    for level in test.sizes:
        fresh = (pair for pair in puzzle.rules.generate(level, random.Random(0)) if identity(pair[0]) not in held_out)
        yield from ((f"Input:{puzzle.gap}{q}\nOutput:{ending}", lead + answer) for q, answer in islice(fresh, count))


def diffusion_loss(network: PlainNetwork, ids: Tensor, length: int, mask_id: int) -> Tensor:
    """Half of the sequences have their prompts masked too, as in pre-training, so that a weakened pass is trained."""
    noise = torch.rand(ids.shape)
    masked = noise < torch.rand(len(ids), 1)
    masked[: len(ids) // 2, :-length] = False
    losses = F.cross_entropy(network(ids.masked_fill(masked, mask_id)).transpose(1, 2), ids, reduction="none")
    return ((losses * masked).sum(1) / masked.sum(1).clamp(min=1)).mean()


def train(name: str, folder: Path, recipe: Recipe, data_dir: str | None) -> list[float]:
    torch.manual_seed(0)
    (backend := byte_tokenizer(260)).add_tokens(recipe.words)
    sizes = {"vocabulary": backend.get_vocab_size(), "spare_ids": len(recipe.words)}
    write_checkpoint(folder, layers=4, width=recipe.width, inner=3 * recipe.width, **sizes)
    backend.save(str(folder / "tokenizer.json"))
    network, tokenizer = PlainNetwork(folder), load_outline(str(folder)).tokenizer
    by_size: dict[int, list[list[int]]] = {}  # a batch needs no padding if its prompts are equally long
    for prompt, answer in training_pairs(name, recipe.puzzles, data_dir):
        ids = (
            tokenizer.encode(prompt)
            + (tokenizer.encode(answer) + [*tokenizer.end_ids] * recipe.length)[: recipe.length]
        )
        by_size.setdefault(len(ids), []).append(ids)
    groups, rng = [torch.tensor(rows) for rows in by_size.values()], random.Random(0)

    weights = [weight.requires_grad_() for weight in network.weights.values()]
    for weight in weights:
        torch.nn.init.normal_(weight, *((1, 0) if weight.ndim == 1 else (0, 0.5 * weight.shape[1] ** -0.5)))
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, recipe.steps, pct_start=0.1, cycle_momentum=False)
    losses = []
    for step in range(1, recipe.steps + 1):
        (group,) = rng.choices(groups, [len(rows) for rows in groups])
        loss = diffusion_loss(network, group[torch.randint(len(group), (BATCH,))], recipe.length, tokenizer.mask_id)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0:
            print(f"step {step} of {recipe.steps}: loss {sum(losses[-100:]) / 100:.3f}", flush=True)
    stored = {f"model.transformer.{name}.weight": value.detach() for name, value in network.weights.items()}
    save_file(stored, folder / "model.safetensors")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("puzzle", choices=RECIPES)
    parser.add_argument("out", type=Path, help="the checkpoint's folder")
    parser.add_argument("--data-dir", help="holds planning/; without it the test files are downloaded")
    arguments = parser.parse_args()
    train(arguments.puzzle, arguments.out, RECIPES[arguments.puzzle], arguments.data_dir)
