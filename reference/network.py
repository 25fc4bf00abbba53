"""LLaDA's network as its description reads: no padding, separate projections, logits at every position."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor


class PlainNetwork:
    """Maps ids [..., n] to logits [..., n, V], from a single-file checkpoint in LLaDA's layout."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {
            name.removeprefix("model.transformer.").removesuffix(".weight"): value.clone()
            for name, value in load_file(folder / "model.safetensors").items()
        }

    def __call__(self, ids: Tensor) -> Tensor:
        n, size = ids.shape[-1], self.config["d_model"] // self.config["n_heads"]
        angles = torch.arange(n)[:, None] * self.config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat([-second, first], dim=-1) * sin

        def heads(x: Tensor) -> Tensor:
            return x.view(len(x), n, -1, size).transpose(1, 2)

        x = F.embedding(ids.view(-1, n), self.weights["wte"])
        for layer in (f"blocks.{i}" for i in range(self.config["n_layers"])):
            y = self.norm(x, f"{layer}.attn_norm")
            q, k, v = (heads(self.linear(y, f"{layer}.{name}_proj")) for name in "qkv")
            attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, enable_gqa=k.shape[1] < q.shape[1])
            x = x + self.linear(attended.transpose(1, 2).flatten(2), f"{layer}.attn_out")
            y = self.norm(x, f"{layer}.ff_norm")
            gated = F.silu(self.linear(y, f"{layer}.ff_proj")) * self.linear(y, f"{layer}.up_proj")
            x = x + self.linear(gated, f"{layer}.ff_out")
        return self.linear(self.norm(x, "ln_f"), "ff_out").view(*ids.shape, -1)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.weights[name] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.config["rms_norm_eps"]))
