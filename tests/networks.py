"""Small random networks and prompts. No pytest here: `make gpu-check` runs without it."""

import torch

import acfg
from acfg.models.native import Native
from acfg.models.network.architecture import Architecture, ExpertGroups, LayerSpec
from acfg.models.network.transformer import Network
from acfg.models.runner import BlockDiffusionConfig


def random_ids(length, seed=0):
    return torch.randint(20, 250, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


PROMPTS = [random_ids(n, seed=n) for n in (5, 30, 12)]
SHAPE = {"length": 10, "block": 5, "stop_at_eos": False}
SIZES = {"vocabulary": 272, "width": 32, "heads": 4, "head_size": 8, "inner": 16, "eps": 1e-5, "context": 99}
ARCHITECTURES = {
    "dream": Architecture(**SIZES, kv_heads=2, layers=(LayerSpec(1e4),) * 2, qkv_bias=True, shift=True),
    "encoder": Architecture(
        **SIZES, kv_heads=4, layers=(LayerSpec(1e5), LayerSpec(1e4, 4), LayerSpec(1e4, 4)), encoder=True
    ),
    "grouped window": Architecture(**SIZES, kv_heads=2, layers=(LayerSpec(1e4, 4),) * 2),
    "experts": Architecture(
        **SIZES, kv_heads=4, layers=(LayerSpec(1e4),), qk_norm=True, experts=4, experts_per_token=2
    ),
    "blocks": Architecture(
        **SIZES,
        kv_heads=2,
        layers=(LayerSpec(1e4),) * 2,
        rotated=4,
        experts=8,
        experts_per_token=2,
        expert_groups=ExpertGroups(2, 1, 2.5),
        shared_inner=16,
        dense_layers=1,
        dense_inner=24,
    ),
}


def random_model(like, name, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    network = Network(ARCHITECTURES[name]).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.25)
    runner = Native(
        network.to(device, dtype), like.mask_id, blockwise=BlockDiffusionConfig(4) if name == "blocks" else None
    )
    return acfg.Model(name, runner, like.tokenizer, family=name, dtype=dtype, vocabulary=272, max_length=99)
