"""Finds a checkpoint's files (in a folder, in this package or on the Hugging Face Hub) and the tensors in them."""

import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from acfg.errors import check_choice
from acfg.util.reading import read_json

BUILT_IN = Path(__file__).parent.parent / "builtin"
CONFIG = ["config.json"]
TOKENIZER = ["tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json"]
TOKENIZER += ["generation_config.json", "chat_template.jinja"]
CODE = ["*.py"]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHTS = ["model*.safetensors", INDEX]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
STANDARD_NAME = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# torch.compile, DistributedDataParallel, FSDP and activation checkpointing insert these parts into tensor names.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def fetch(name: str, revision: str | None, patterns: list[str], noun: str = "model") -> Path:
    """Return a folder with the model's files that match `patterns`, and download them if needed."""
    path = Path(name).expanduser()
    if name.startswith("builtin:") and not path.is_dir():
        check_choice(noun, name, [f"builtin:{folder.name}" for folder in sorted(BUILT_IN.iterdir())])
        path = BUILT_IN / name.removeprefix("builtin:")
    if name and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to models on the Hub, and {name} is a folder")
        return path
    if path.is_file():
        raise ValueError(f"{name} is a file: give the checkpoint's folder instead")
    if not name or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1:
        raise ValueError(f"{noun} {name!r} not found: there is no such folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that appears after a delay, so it stays hidden if the files are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DelayedBar))
    except Exception as error:  # this may be an error of the Hub, of its HTTP client or of the system
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"{noun} {name!r} is not a folder, and could not be fetched from the Hub: {reason}") from None


def _open_weights(path: Path) -> Any:
    """Memory-map a safetensors file. The system can reclaim the memory of mapped tensors at any time."""
    try:
        return safe_open(path, "pt")
    except FileNotFoundError:
        raise ValueError(f"the weights file {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is truncated or damaged ({error})") from None


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: list[int]
    read: Callable[[], Tensor]
    path: Path = Path()
    key: str = ""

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
        file = stack.enter_context(_open_weights(path))
        for key in file.keys():  # noqa: SIM118 (not a dict)
            tensor = Stored(file.get_slice(key).get_shape(), partial(file.get_tensor, key), path, key)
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
    is_in_hub_cache = folder.parent.name == "snapshots"  # there, a file's time is that of its download
    if not pickles or not tensors or is_in_hub_cache:
        return
    used = next(iter(tensors.values())).path
    if pickles[0].stat().st_mtime <= used.stat().st_mtime:
        return
    checksums = {entry.CRC for path in pickles for entry in zipfile.ZipFile(path).infolist()}
    contents = (each.read().reshape(-1).view(torch.uint8).numpy().data for each in tensors.values())
    if any(zlib.crc32(content) not in checksums for content in contents):
        raise ValueError(f"{_two_sets(used, pickles[0])}. acfg loads only safetensors, and the other set is newer")
