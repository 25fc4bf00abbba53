"""Evaluate guidance while a model trains. A tiny transformer learns, by masked diffusion, to reverse four digits."""

import random

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models
from torch import nn

import acfg

PIECES = [*"0123456789= ", "<mask>"]
MASK, PROMPT, LENGTH = PIECES.index("<mask>"), 6, 10  # as in "1234= 4321"


class Denoiser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(PIECES), width), nn.Embedding(LENGTH, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.head = nn.Linear(width, len(PIECES))

    def forward(self, ids):
        return self.head(self.layer(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))


torch.manual_seed(0)
tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, []))
tokenizer.decoder = decoders.Fuse()
numbers = [f"{number:04}" for number in random.Random(0).sample(range(10_000), 2050)]
held_out = [{"prompt": f"{digits}= ", "answer": digits[::-1]} for digits in numbers[:50]]
training = torch.tensor([tokenizer.encode(f"{digits}= {digits[::-1]}").ids for digits in numbers[50:]])

network = Denoiser()
optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
model = acfg.wrap(network, tokenizer, mask_id=MASK)  # wrap it once: the model always uses the current weights

for step in range(1, 151):
    clean = training[torch.randint(len(training), (64,))]
    masked = (torch.rand(clean.shape) < torch.rand(len(clean), 1)) & (torch.arange(LENGTH) >= PROMPT)
    loss = F.cross_entropy(network(clean.masked_fill(masked, MASK))[masked], clean[masked])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        run = acfg.evaluate(model, held_out, [None, acfg.Adaptive()], length=4)
        scores = {row["guidance"]: row["value"] for row in run.rows if row["metric"] == "exact_match"}
        print(f"step {step}: loss {loss:.2f}, exact match {scores}")
