"""How much memory a device has left, and what to do when a batch exhausts it."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from acfg.util.logs import log

# For each version of Linux's control groups: its folder, the limit, and the use that cannot be dropped.
CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_bytes(device: torch.device) -> int | None:
    """None if the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    with suppress(OSError, KeyError):
        return min([_numbers(Path("/proc/meminfo"))["MemAvailable"] * 1024, *_cgroup_room()])
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _cgroup_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """A container or a Slurm job may be allowed far less than the machine has, at any level of its hierarchy."""
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in CGROUPS:
            mount, limit, used = CGROUPS[controller]
            for level in (own := Path(group.lstrip("/")), *own.parents):
                folder = root / mount / level
                with suppress(OSError, ValueError, KeyError):  # no such level, or a limit of "max"
                    yield int((folder / limit).read_text()) - _numbers(folder / "memory.stat")[used]


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}


def trim_heap() -> None:
    """Give freed pages back to the system. glibc keeps those that lie between blocks in use."""
    with suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def keep_freed_pages() -> None:
    """For the whole process. Off the main thread, glibc returns a step's activations and faults them in at the next."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # their numbers in malloc.h
    with suppress(OSError):
        for option, mebibytes in {trim_threshold: 256, top_pad: 64, mmap_threshold: 32}.items():
            ctypes.CDLL("libc.so.6").mallopt(option, mebibytes * 2**20)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has a class for it. torch gives the others' nothing but a message.
    said = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def can_halve(error: Exception, device: torch.device, batch: int) -> bool:
    """Whether a batch of more than one ran out of memory. It warns that the caller goes on with half."""
    if batch < 2 or not is_out_of_memory(error):
        return False
    error.__traceback__ = None  # its frames hold the batch's tensors
    log.warning("%s ran out of memory on a batch of %d: going on with half of that", device, batch)
    return True
