"""Prints which models fit which GPUs, by the counts that `acfg.load` checks. It reads only each model's config."""

import argparse

import torch

from acfg.models.checkpoint import files
from acfg.models.checkpoint.variants import resolve_family
from acfg.models.hardware import weight_bytes, working_bytes
from acfg.models.network.transformer import Network
from acfg.util.reading import read_json

FREE_GIB = {8: 7.3, 16: 14.4, 24: 22.0, 80: 78.0}  # a card's size in GB -> about what torch finds free on it

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["GSAI-ML/LLaDA-8B-Base", "Dream-org/Dream-v0-Instruct-7B", "inclusionAI/LLaDA2.0-mini"]
    parser.add_argument("models", nargs="*", default=default)
    for name in parser.parse_args().models:
        config = read_json(files.fetch(name, None, ["config.json"]) / "config.json")
        with torch.device("meta"):
            network = Network(resolve_family(name, config, None).describe(config))
        weights = {kind: weight_bytes(network, torch.bfloat16, kind) for kind in (None, "int8", "nf4")}
        needed = {kind: size + working_bytes(network, torch.bfloat16, kind) for kind, size in weights.items()}
        fits = [[kind or "yes" for kind, size in needed.items() if size <= free * 2**30] for free in FREE_GIB.values()]
        sizes = " / ".join(f"{size / 1e9:.1f}" for size in weights.values())
        print(f"| {name} | {sizes} | {' | '.join(each[0] if each else 'no' for each in fits)} |")
