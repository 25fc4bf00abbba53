"""Reads safetensors files, sharded or not, into a network, one tensor at a time."""

import re
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from acfg.models.checkpoint.families import Family
from acfg.models.checkpoint.files import Stored, open_checkpoint
from acfg.models.checkpoint.lora import Lora
from acfg.models.network.linear import Linear, packed
from acfg.models.network.quantized import Int8GroupedLinear, Int8Linear, NF4GroupedLinear, NF4Linear, W8A8Linear
from acfg.models.network.transformer import GroupedLinear, Network
from acfg.settings import QUANTIZATIONS
from acfg.util.progress import Progress
from acfg.util.reading import read_package_file

NAMES = read_package_file("models/checkpoint/weight_names.yaml")
DIFFERENT_HEAD = (
    "config.json ties the LM head to the embedding, but the weights in {} hold a different head. "
    "To use that head, turn off weight tying in config.json. To use the embedding, save the weights without the head"
)
EXPERT_BIAS = ".expert_bias"  # stored without a .weight or .bias suffix, and kept in float32


def stored_names(network: Network, family: Family) -> dict[str, list[str]]:
    """Map each of our parameters to the names of the checkpoint's tensors that it is built from."""
    sources = {}
    for name, _ in network.named_parameters():
        module = name.removesuffix(".weight").removesuffix(".bias")
        suffix = "" if name.endswith(EXPERT_BIAS) else ".bias" if name.endswith(".bias") else ".weight"
        layer = re.search(r"\d+", module)
        patterns = NAMES[family.names][re.sub(r"\d+", "{n}", module)]
        experts = range(network.arch.experts if "{e}" in patterns[0] else 1)
        sources[name] = [p.format(n=layer and layer[0], e=e) + suffix for e in experts for p in patterns]
    if network.arch.tied:
        del sources["head.weight"]
    return sources


def load_weights(
    network: Network, folder: Path, family: Family, like: Tensor, lora: Lora | None, mask_id: int, layout: str
) -> None:
    """Fill a network on the meta device with weights like `like`. At most one tensor is in memory twice at any time."""
    sources, tied = stored_names(network, family), network.arch.tied
    embedding, head = (f"{NAMES[family.names][module][0]}.weight" for module in ("embedding", "head"))
    with ExitStack() as stack:
        tensors = open_checkpoint(stack, folder)
        if family.fold:
            tensors = family.fold(tensors, len(network.arch.layers), mask_id)
        if tied and head in tensors:
            stored_head = tensors.pop(head)
            tensors.setdefault(embedding, stored_head)  # safetensors saves a tied tensor under either name
            if not family.stores_unused_head and not stored_head.equals(tensors[embedding]):
                raise ValueError(DIFFERENT_HEAD.format(folder))
        _check_names(folder, set(tensors), sources)
        if lora:
            lora.open(stack, tensors.keys() - ({embedding} if tied else set()))
        shapes = {name: network.get_parameter(name).shape for name in sources}
        progress = stack.enter_context(Progress("loading the weights"))
        loaded, total = 0, sum(shape.numel() for shape in shapes.values())
        # The LM head is the largest tensor that is briefly in memory twice, so it loads first, while memory is free.
        for name in sorted(sources, key=lambda name: name != "head.weight"):
            value = like.new_empty(shapes[name], dtype=torch.float32 if name.endswith(EXPERT_BIAS) else like.dtype)
            _read_into(value, {part: tensors[part] for part in sources[name]}, lora)
            _set_parameter(network, name, value, layout)
            del value
            loaded += shapes[name].numel()
            progress.show("loading the weights", loaded / total)
    if tied:
        network.head.weight = network.embedding  # not packed or quantized, since that would make a second copy
    network.eval()


def _set_parameter(network: Network, name: str, value: Tensor, layout: str) -> None:
    """The `layout` of a linear layer's weight is "plain", "packed" or a quantization."""
    path, _, attribute = name.rpartition(".")
    module = network.get_submodule(path)
    is_matrix = isinstance(module, Linear) and attribute == "weight"
    may_quantize = is_matrix and not path.endswith(".router")  # a router is small, and sensitive to rounding
    if isinstance(module, GroupedLinear) and layout in QUANTIZATIONS:
        network.set_submodule(path, NF4GroupedLinear(value) if layout == "nf4" else Int8GroupedLinear(value))
    elif may_quantize and layout == "int8":
        network.set_submodule(path, Int8Linear(value))  # the bias, if any, is loaded after the weight
    elif may_quantize and layout in ("w8a8", "nf4") and path.startswith("layers."):
        network.set_submodule(path, W8A8Linear(value) if layout == "w8a8" else NF4Linear(value))
    else:
        value = packed(value) if is_matrix and layout in ("packed", "w8a8") else value
        setattr(module, attribute, nn.Parameter(value, requires_grad=False))


def _check_names(folder: Path, stored: set[str], sources: dict[str, list[str]]) -> None:
    if any(".lora_" in name for name in stored):
        raise ValueError(f"the weights in {folder} hold an unmerged LoRA: save them after PEFT's merge_and_unload()")
    wanted = {part for parts in sources.values() for part in parts}
    unused = {name for name in stored - wanted if not name.endswith(".inv_freq")}  # old files store this constant
    if wanted - stored and len(unused) > len(stored) / 2:
        raise ValueError(
            f"the weights in {folder} have other names than this family uses, so another tool may have saved them: "
            f"they include {', '.join(sorted(unused)[:3])}, but acfg expects {min(wanted - stored)}. "
            "Convert them to the layout of the model's authors"
        )
    if missing := wanted - stored:
        instead = f", and hold {min(unused)} instead" if unused else ""
        raise ValueError(f"the weights in {folder} lack {_format_names(missing)}{instead}")
    if unused:
        raise ValueError(f"the weights in {folder} hold {_format_names(unused)}, which config.json does not describe")


def _format_names(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _read_into(value: Tensor, parts: dict[str, Stored], lora: Lora | None) -> None:
    rows = value.flatten(0, 1) if value.ndim == 3 else value  # treat the experts' matrices as one tall matrix
    shapes = [part.shape for part in parts.values()]
    if any(not s or s[1:] != list(rows.shape[1:]) for s in shapes) or sum(s[0] for s in shapes) != len(rows):
        raise ValueError(f"{next(iter(parts))} has shape {shapes[0]}, which does not fit config.json")
    for target, (name, part) in zip(rows.split([shape[0] for shape in shapes]), parts.items(), strict=True):
        stored = part.read()
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise ValueError(f"{name} is stored as {stored.dtype}: quantized checkpoints are not supported")
        if lora and name in lora.parts:
            lora.merge(name, stored, target)
        else:
            target.copy_(stored)
