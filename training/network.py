"""A trainable version of LLaDA's network. Its parameters have the names that LLaDA's checkpoints use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, inner = config["d_model"], config["mlp_hidden_size"]
        self.heads = config["n_heads"]
        self.attn_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.ff_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.ff_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.ff_out = nn.Linear(inner, width, bias=False)
        nn.init.zeros_(self.attn_out.weight)  # each block starts as the identity
        nn.init.zeros_(self.ff_out.weight)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        y = self.attn_norm(x)  # [batch, n, width]
        q, k, v = (
            project(y).unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [batch, heads, n, head size]
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        # On a CPU and at these lengths, this trains faster than torch's fused attention.
        scores = rotate(q, angles) @ rotate(k, angles).mT / q.shape[-1] ** 0.5
        x = x + self.attn_out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        y = self.ff_norm(x)
        return x + self.ff_out(F.silu(self.ff_proj(y)) * self.up_proj(y))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Network(nn.Module):
    """Maps ids [batch, n] to logits [batch, n, vocabulary]."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, head_size = config["d_model"], config["d_model"] // config["n_heads"]
        self.frequencies = config["rope_theta"] ** (-torch.arange(0, head_size, 2) / head_size)
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config["n_layers"]))
        self.ln_f = nn.RMSNorm(width, config["rms_norm_eps"])
        self.ff_out = nn.Linear(width, config["vocab_size"], bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        angles = torch.arange(ids.shape[1])[:, None] * self.frequencies  # [n, head size / 2]
        x = self.wte(ids)
        for block in self.blocks:
            x = block(x, angles)
        return self.ff_out(self.ln_f(x))
