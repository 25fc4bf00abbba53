"""Trains a small masked diffusion model: python -m training.train OUT. Run it again to resume."""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from training import puzzles as task
from training.muon import Muon
from training.network import Network

SHAPE = {"d_model": 128, "n_layers": 5, "n_heads": 4, "mlp_hidden_size": 256, "rope_theta": 100.0, "rms_norm_eps": 1e-5}
STEPS = 14_000
SAVE_EVERY = 1000
MUON_RATE, ADAM_RATE = 0.01, 0.003
WARMUP_STEPS = 100
DECAY_SHARE = 0.5  # the learning rates decay to zero during this final share of the steps


def build_config(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "model_type": "llada",
        **SHAPE,
        "max_sequence_length": 512,
        "vocab_size": tokenizer.get_vocab_size(),
        "mask_token_id": tokenizer.token_to_id(task.MASK),
        "acfg": task.DOMAIN | {"unknown_token_id": tokenizer.token_to_id(task.UNKNOWN)},
    }


def encode(tokenizer: Tokenizer, pairs: list[tuple[str, str]], rng: random.Random) -> tuple[Tensor, int]:
    """Return the ids [batch, n] of prompts and answers, padded with end tokens, and the length of the prompts."""
    prompts = [tokenizer.encode(prompt).ids for prompt, _ in pairs]
    answers = [tokenizer.encode(answer).ids for _, answer in pairs]
    # Vary the answer length: the model should work with any length that fits, and short ones train faster.
    length = rng.randint(max(map(len, answers)), task.ANSWER_LENGTH + 3)
    length = min(length, task.ANSWER_LENGTH)
    padding = [tokenizer.token_to_id(task.END)] * length
    rows = [prompt + (answer + padding)[:length] for prompt, answer in zip(prompts, answers, strict=True)]
    return torch.tensor(rows), len(prompts[0])


def draw_masks(rows: int, n: int, prompt_length: int) -> Tensor:
    """[rows, n] bool. Each row masks its answer at a rate drawn uniformly, as LLaDA's training does."""
    rates = torch.rand(rows, 1).repeat(1, n)
    # An unconditional pass masks some (A-CFG) or all (standard CFG) of the prompt, so a quarter of the rows do too.
    prompt_rates = (1.4 * torch.rand(rows, 1)).clamp(max=1)
    rates[:, :prompt_length] = prompt_rates * (torch.rand(rows, 1) < 0.25)
    return torch.rand(rows, n) < rates


def save_checkpoint(folder: Path, network: Network, config: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Write a folder that `acfg.load` can read."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"model.transformer.{name}": value.bfloat16() for name, value in network.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def train(out: Path, steps: int, seed: int, data_dir: str | None, compiled: bool) -> None:
    tokenizer, data = task.build_tokenizer(), task.Data(data_dir)
    mask_id = tokenizer.token_to_id(task.MASK)
    config = build_config(tokenizer)

    torch.manual_seed(seed)
    network = Network(config)
    numbers = task.number_embeddings(SHAPE["d_model"])
    network.wte.weight.data[: len(numbers)] = numbers
    network.ff_out.weight.data[: len(numbers)] = 0.02 * numbers
    matrices = [weight for weight in network.blocks.parameters() if weight.ndim == 2]
    others = [weight for weight in network.parameters() if all(weight is not matrix for matrix in matrices)]
    optimizers = [
        Muon(matrices, MUON_RATE, weight_decay=0.02),
        torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.98), weight_decay=0),
    ]
    forward = torch.compile(network, dynamic=True) if compiled else network

    first_step, state_file = 0, out / "state.pt"
    if state_file.exists():
        first_step, states = torch.load(state_file)
        for part, state in zip([network, *optimizers], states, strict=True):
            part.load_state_dict(state)

    history, started = [], time.monotonic()
    for step in range(first_step, steps):
        rng = random.Random(f"{seed}/{step}")  # seeded by the step number, so resuming gives the same result
        torch.manual_seed(rng.getrandbits(63))
        losses = []
        for pairs in data.batches(rng):
            ids, prompt_length = encode(tokenizer, pairs, rng)
            masked = draw_masks(*ids.shape, prompt_length)
            logits = forward(ids.masked_fill(masked, mask_id))
            loss = F.cross_entropy(logits[masked], ids[masked], reduction="sum")
            loss.backward()
            losses.append(loss.item() / len(ids))
        history.append(losses)

        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        factor = min((step + 1) / WARMUP_STEPS, 1, (1 - step / steps) / DECAY_SHARE)
        for optimizer, rate in zip(optimizers, (MUON_RATE, ADAM_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = rate * factor
            optimizer.step()
            optimizer.zero_grad()

        if (step + 1) % 100 == 0:
            means = ", ".join(f"{loss:.2f}" for loss in torch.tensor(history[-100:]).mean(0))
            print(f"step {step + 1}, {time.monotonic() - started:.0f} s: loss per row, by batch: {means}", flush=True)
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == steps:
            save_checkpoint(out / f"step-{step + 1}", network, config, tokenizer)
            torch.save((step + 1, [part.state_dict() for part in [network, *optimizers]]), out / "state.tmp")
            (out / "state.tmp").replace(state_file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the checkpoints")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--data-dir", help="as in acfg eval; Dream's test puzzles are read to exclude them from training"
    )
    parser.add_argument("--compiled", action="store_true", help="use torch.compile, which needs a C++ compiler")
    train(**vars(parser.parse_args()))
