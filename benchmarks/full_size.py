"""Measures the memory and time to load a full-size model on the CPU and run A-CFG steps. Linux only.

The weights are random, with a real checkpoint's config and shard layout. The reported memory is the process's anonymous
memory. It includes torch itself, but not memory-mapped files, which the system can reclaim.
"""

import argparse
import multiprocessing
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from safetensors.torch import save_file

import acfg
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import resolve_family
from acfg.models.checkpoint.files import INDEX
from acfg.models.checkpoint.weights import stored_names
from acfg.models.network.transformer import Network
from acfg.util.reading import read_json
from benchmarks.meters import sampled_peak
from reference.checkpoint import byte_tokenizer

PROMPT, LENGTH, STEPS = 24, 8, 2


def write_random_checkpoint(source: Path, folder: Path) -> int:
    """Write random weights in the layout of `source`, and return their size in bytes."""
    for name in ("config.json", INDEX):
        shutil.copyfile(source / name, folder / name)
    config, weight_map = read_json(folder / "config.json"), read_json(folder / INDEX)["weight_map"]
    byte_tokenizer(config["mask_token_id"] + 3).save(str(folder / "tokenizer.json"))  # its mask is third from last
    family = resolve_family(source.name, config, None)
    with torch.device("meta"):
        network = Network(arch := family.describe(config))
    shapes = {}
    for ours, parts in stored_names(network, family).items():
        rows, *rest = network.get_parameter(ours).shape
        shares = [arch.heads, arch.kv_heads, arch.kv_heads] if ".qkv." in ours else [1] * len(parts)
        shapes |= {part: (rows * share // sum(shares), *rest) for part, share in zip(parts, shares, strict=True)}

    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # repeated, since drawing billions would take minutes

    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        size = torch.Size(shape).numel()
        return noise.repeat(size // len(noise) + 1)[:size].view(shape).add_(len(shape) == 1)

    for shard in sorted(set(weight_map.values())):
        save_file({name: tensor(shapes[name]) for name in weight_map if weight_map[name] == shard}, folder / shard)
    return 2 * sum(torch.Size(shape).numel() for shape in shapes.values())


def anonymous_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(folder: Path, quantize: str | None, size: int) -> None:
    def run() -> None:
        started = time.perf_counter()
        model = acfg.load(folder, device="cpu", quantize=quantize)
        loaded, loaded_bytes = time.perf_counter(), anonymous_bytes()
        (result,) = acfg.generate(model, [list(range(PROMPT))], length=LENGTH, steps=STEPS, stop_at_eos=False)
        assert result.passes == 2 * STEPS
        step = (time.perf_counter() - loaded) / STEPS
        print(f"{quantize or 'unquantized'}, {model.dtype}: loaded in {loaded - started:.0f} s, {step:.0f} s a step;")
        print(f"  {loaded_bytes / 1e9:.2f} GB once loaded ({loaded_bytes / size:.3f}x the bfloat16 weights)", end="")

    peak = sampled_peak(run, anonymous_bytes, every=0.005)
    print(f", {peak / 1e9:.2f} GB at the peak ({peak / size:.3f}x)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["GSAI-ML/LLaDA-8B-Base", "Dream-org/Dream-v0-Instruct-7B", "JetLM/SDAR-8B-Chat"]
    parser.add_argument("models", nargs="*", default=default, help="only their config and index are read")
    parser.add_argument("--quantize", nargs="+", default=[None, "int8", "nf4"])
    given = parser.parse_args()
    for name in given.models:
        with TemporaryDirectory() as temporary:
            size = write_random_checkpoint(files.fetch(name, None, ["config.json", INDEX]), Path(temporary))
            print(f"{name}: {size / 1e9:.2f} GB in bfloat16", flush=True)
            for quantize in given.quantize:  # use a new process for each, so that their memory is measured separately
                arguments = Path(temporary), quantize, size
                (process := multiprocessing.get_context("spawn").Process(target=measure, args=arguments)).start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"the measurement failed with status {process.exitcode}")
