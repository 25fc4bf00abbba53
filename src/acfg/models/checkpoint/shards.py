"""Finds a checkpoint's weight files and the tensors in them, and warns of weights that are not used."""

from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.models.checkpoint.files import ADAPTER_CONFIG, open_weights
from acfg.util.logs import log
from acfg.util.reading import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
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


def open_checkpoint(stack: ExitStack, folder: Path, prefers_single: bool = False) -> dict[str, Stored]:
    """Open a checkpoint's tensors. If there are both shards and a single file, `prefers_single` chooses.

    Our loader uses the shards, and transformers uses the single file.
    """
    paths, single = weight_files(folder), folder / SINGLE
    for stray in sorted(set(folder.glob("model*.safetensors")) - {single, *paths}):
        log.warning("%s is not used: the weights are loaded from %s", stray, SINGLE if single in paths else INDEX)
    if single.exists() and single not in paths and not _have_same_tensors(paths, [single]):
        paths = [single] if prefers_single else paths
        log.warning(
            f"{folder} holds two different sets of weights, {SINGLE} and the shards that {INDEX} lists. "
            f"{'The single file is' if prefers_single else 'The shards are'} used: remove the set that you do not want"
        )
    tensors = open_tensors(stack, paths)
    warn_of_newer_pickles(folder, "pytorch_model*.bin", paths)
    return tensors


def _have_same_tensors(paths: list[Path], others: list[Path]) -> bool:
    with ExitStack() as stack:
        try:
            first, second = open_tensors(stack, paths), open_tensors(stack, others)
        except ValueError:  # a damaged file is an error only if it is the one that is loaded
            return False
        return first.keys() == second.keys() and all(first[name].equals(second[name]) for name in first)


def open_tensors(stack: ExitStack, paths: list[Path]) -> dict[str, Stored]:
    """Open the tensors in `paths`, keyed by their names without wrapper parts.

    If a name occurs twice, the later tensor wins, unless only the later one has a wrapper part in its name.
    """
    tensors: dict[str, Stored] = {}
    repeated = []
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
                repeated.append(name)
                if key == name or first.key != name:
                    tensors[name] = tensor
    if repeated:
        used, more = tensors[repeated[0]], f" (and {len(repeated) - 1} more)" if len(repeated) > 1 else ""
        log.warning(
            f"{used.path.parent} holds {repeated[0]} twice{more}, with different values: "
            f"{used.key} in {used.path.name} is used"
        )
    return tensors


def warn_of_newer_pickles(folder: Path, pattern: str, used: list[Path]) -> None:
    # Only a warning: many checkpoints come in both formats, and copying a folder changes the files' times.
    for path in sorted(folder.glob(pattern)):
        if path.is_file() and all(path.stat().st_mtime > each.stat().st_mtime for each in used):
            log.warning("%s is newer than the safetensors weights in use: pickled weights are never loaded", path)
            return
