"""Reads safetensors files, sharded or not, into a network, one tensor at a time."""

import re
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from acfg.models.architecture import Architecture
from acfg.models.files import read_json
from acfg.models.linear import Linear, packed
from acfg.models.network import Network
from acfg.models.weight_names import Table

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        if not (folder / SINGLE).exists():
            raise ValueError(f"{folder} has no {SINGLE} or {INDEX} (pickled weights are never loaded)")
        return [folder / SINGLE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if PurePosixPath(name.replace("\\", "/")).name != name:
            raise ValueError(f"{folder / INDEX} points outside its folder, to {name!r}")
    return [folder / name for name in names]


def stored_names(network: Network, table: Table) -> dict[str, list[str]]:
    """For each of our parameters, the checkpoint's tensors that make it up."""
    sources = {}
    for name, _ in network.named_parameters():
        module = name.removesuffix(".weight").removesuffix(".bias")
        kind = "bias" if name.endswith(".bias") else "weight"
        layer = re.search(r"\d+", module)
        patterns = table[re.sub(r"\d+", "{n}", module)]
        experts = range(network.arch.experts if "{e}" in patterns[0] else 1)
        sources[name] = [f"{p.format(n=layer and layer[0], e=e)}.{kind}" for e in experts for p in patterns]
    if network.arch.tied:
        del sources["head.weight"]
    return sources


def load_network(
    folder: Path, arch: Architecture, table: Table, device: torch.device, dtype: torch.dtype, pack: bool
) -> Network:
    with torch.device("meta"):
        network = Network(arch)
    sources = stored_names(network, table)
    with ExitStack() as stack:
        files = [stack.enter_context(_open(path)) for path in weight_files(folder)]
        homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        # A tied checkpoint may store its head too. Upstream ignores that copy.
        _check_names(folder, set(homes) - ({f"{table['head'][0]}.weight"} if arch.tied else set()), sources)
        for name, parts in sources.items():
            value = torch.empty(network.get_parameter(name).shape, device=device, dtype=dtype)
            _fill(value, {part: homes[part] for part in parts})
            path, _, attribute = name.rpartition(".")
            module = network.get_submodule(path)
            if pack and isinstance(module, Linear) and attribute == "weight":
                value = packed(value)
            setattr(module, attribute, nn.Parameter(value, requires_grad=False))
    if arch.tied:
        network.head.weight = network.embedding  # unpacked, or it would be held twice
    return network.eval()


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except FileNotFoundError:
        raise ValueError(f"the weights file {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is truncated or damaged ({error})") from None


def _check_names(folder: Path, stored: set[str], sources: dict[str, list[str]]) -> None:
    wanted = {part for parts in sources.values() for part in parts}
    unused = {name for name in stored - wanted if not name.endswith(".inv_freq")}  # old files store this constant
    for names, problem in ((wanted - stored, "lack"), (unused, "hold, beyond what config.json describes,")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"the weights in {folder} {problem} {min(names)}{more}")


def _fill(value: Tensor, parts: dict[str, Any]) -> None:
    rows = value.flatten(0, 1) if value.ndim == 3 else value  # experts are stacked like everything else
    shapes = [file.get_slice(name).get_shape() for name, file in parts.items()]
    if any(not s or s[1:] != list(rows.shape[1:]) for s in shapes) or sum(s[0] for s in shapes) != len(rows):
        raise ValueError(f"{next(iter(parts))} has shape {shapes[0]}, which does not fit config.json")
    for target, (name, file) in zip(rows.split([shape[0] for shape in shapes]), parts.items(), strict=True):
        stored = file.get_tensor(name)
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise ValueError(f"{name} is stored as {stored.dtype}: quantized checkpoints are not supported")
        target.copy_(stored)
