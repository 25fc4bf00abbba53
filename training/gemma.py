"""Trains a tiny DiffusionGemma on the Sudoku puzzles, with self-conditioning: python -m training.gemma OUT."""

import argparse
import json
import random
import time
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from reference.causal import tiny_gemma
from training import puzzles as task
from training.muon import Muon

WIDTH, ROWS, LEVELS = 96, 32, range(4, 13)
MUON_RATE, ADAM_RATE, WARMUP_STEPS = 0.01, 0.003, 50
NO_PROMPT_SHARE = 0.1  # of the steps, so that the model knows the empty prompt of `static`


def batch_loss(module, prompts: torch.Tensor, answers: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Each row's answer gets uniform noise at its own rate. Half of the rows read a first prediction of the model."""
    is_noise = torch.rand(answers.shape) < (1.1 * torch.rand(len(answers), 1))
    canvas = torch.randint(vocabulary, answers.shape).where(is_noise, answers)
    cache = DynamicCache(config=module.config.get_text_config(decoder=True))
    module.model.encoder(input_ids=prompts, cache=cache)
    with torch.no_grad():
        first = module(decoder_input_ids=canvas, cache=cache).logits
    conditioning = {"self_conditioning_logits": first, "self_conditioning_mask": torch.rand(len(answers)) < 0.5}
    logits = module(decoder_input_ids=canvas, cache=cache, **conditioning).logits
    return F.cross_entropy(logits.flatten(0, 1), answers.flatten())


def train(out: Path, steps: int, data_dir: str | None) -> None:
    tokenizer, data, rng = task.build_tokenizer(), task.Data(data_dir), random.Random(0)
    end, vocabulary = tokenizer.token_to_id(task.END), tokenizer.get_vocab_size()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "head_dim": 24, "global_head_dim": 24}
    sizes |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 32, "sliding_window": 64}
    module = tiny_gemma(vocabulary, task.ANSWER_LENGTH, end, initializer_range=0.05, **sizes).train()
    weights = list(module.model.decoder.named_parameters())
    matrices = [weight for name, weight in weights if weight.ndim == 2 and "embed" not in name and "router" not in name]
    others = [weight for _, weight in weights if all(weight is not matrix for matrix in matrices)]
    optimizers = Muon(matrices, MUON_RATE, weight_decay=0.02), torch.optim.AdamW(others, ADAM_RATE, weight_decay=0)

    losses, started = [], time.process_time()
    for step in range(steps):
        pairs = [pair for _ in range(ROWS) for pair in islice(data.pairs("sudoku", rng.choice(LEVELS), rng), 1)]
        prompts = torch.tensor([[end, *tokenizer.encode(prompt).ids] for prompt, _ in pairs])  # `end` is also the BOS
        answers = torch.tensor([[*tokenizer.encode(answer).ids, end] for _, answer in pairs])
        loss = batch_loss(module, prompts[:, :1] if rng.random() < NO_PROMPT_SHARE else prompts, answers, vocabulary)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        for optimizer, rate in zip(optimizers, (MUON_RATE, ADAM_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / WARMUP_STEPS, 1, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if (step + 1) % 50 == 0:
            print(
                f"step {step + 1}, {time.process_time() - started:.0f} s: loss {sum(losses[-50:]) / 50:.3f}", flush=True
            )

    module.save_pretrained(out)
    tokenizer.save(str(out / "tokenizer.json"))
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"acfg": task.DOMAIN}, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--data-dir", help="as in acfg eval; Dream's test puzzles are read to exclude them")
    train(**vars(parser.parse_args()))
