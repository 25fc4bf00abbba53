"""Finds a checkpoint's weight files and the tensors in them, and refuses a folder with several sets of weights."""

import re
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.models.checkpoint.files import ADAPTER_CONFIG, open_weights
from acfg.util.reading import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
STANDARD_NAME = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# torch.compile, DistributedDataParallel, FSDP and activation checkpointing insert these parts into tensor names.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    path: Path
    file: Any
    key: str

    @property
    def shape(self) -> list[int]:
        return self.file.get_slice(self.key).get_shape()

    def read(self) -> Tensor:
        return self.file.get_tensor(self.key)

    def equals(self, other: "Stored") -> bool:
        return torch.equal(self.read(), other.read())


def weight_files(folder: Path) -> list[Path]:
    single = folder / SINGLE
    if (folder / INDEX).exists():
        shards = _indexed_files(folder)
        # When transformers saves a single file over a sharded checkpoint, it deletes the shards but leaves the index.
        if not single.exists() or any(shard.exists() for shard in shards):
            return shards
    if single.exists():
        return [single]
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{folder} holds an adapter and no model: pass it as adapter= (--adapter), and give its base")
    raise ValueError(f"{folder} has no {SINGLE} or {INDEX} (pickled weights are never loaded)")


def _indexed_files(folder: Path) -> list[Path]:
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if PurePosixPath(name.replace("\\", "/")).name != name:
            raise ValueError(f"{folder / INDEX} points outside its folder, to {name!r}")
    return [folder / name for name in names]


def open_checkpoint(stack: ExitStack, folder: Path) -> dict[str, Stored]:
    """Open a checkpoint's tensors. The folder may also hold a copy of them, as a single file or as other shards."""
    paths = weight_files(folder)
    tensors = open_tensors(stack, paths)
    copies = sorted(path for path in folder.iterdir() if STANDARD_NAME.fullmatch(path.name) and path not in paths)
    for name, other in open_tensors(stack, copies).items():
        if name not in tensors or not tensors[name].equals(other):
            raise _two_sets(paths[0], other.path)
    check_pickles(folder, "pytorch_model*.bin", tensors)
    return tensors


def _two_sets(one: Path, other: Path) -> ValueError:
    return ValueError(
        f"{one.parent} holds two different sets of weights, one with {one.name} and one with {other.name}: "
        "move the set that you do not want to another folder"
    )


def open_tensors(stack: ExitStack, paths: list[Path]) -> dict[str, Stored]:
    """Open the tensors in `paths`, keyed by their names without wrapper parts."""
    tensors: dict[str, Stored] = {}
    for path in paths:
        file = stack.enter_context(open_weights(path))
        for key in file.keys():  # noqa: SIM118 (not a dict)
            tensor = Stored(path, file, key)
            name = ".".join(part for part in key.split(".") if part not in WRAPPERS)
            if 0 in tensor.shape and (name.endswith(".weight") or ".lora_" in name):
                raise ValueError(
                    f"{key} in {path} is empty, as when DeepSpeed's ZeRO-3 or FSDP saves without gathering the "
                    "weights from all ranks: gather them, and save again"
                )
            first = tensors.setdefault(name, tensor)
            if first is not tensor and not first.equals(tensor):
                raise ValueError(
                    f"{path.parent} holds {name} twice with different values, as {first.key} in {first.path.name} "
                    f"and as {key} in {path.name}: save the model again, into an empty folder"
                )
    return tensors


def check_pickles(folder: Path, pattern: str, tensors: dict[str, Stored]) -> None:
    """Refuse pickled weights that were saved after these tensors, and differ from them.

    torch saves a zip archive with one entry for each tensor, so their checksums can be compared without unpickling.
    """
    pickles = [path for path in sorted(folder.glob(pattern)) if zipfile.is_zipfile(path)]
    if (
        not pickles or not tensors or folder.parent.name == "snapshots"
    ):  # in the Hub's cache, a file's time is that of its download
        return
    used = next(iter(tensors.values())).path
    if pickles[0].stat().st_mtime <= used.stat().st_mtime:
        return
    checksums = {entry.CRC for path in pickles for entry in zipfile.ZipFile(path).infolist()}
    if any(
        zlib.crc32(each.read().reshape(-1).view(torch.uint8).numpy().data) not in checksums for each in tensors.values()
    ):
        raise ValueError(f"{_two_sets(used, pickles[0])}. acfg loads only safetensors, and the other set is newer")
