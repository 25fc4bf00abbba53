"""Measures a device's free memory, and handles out-of-memory errors."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

# For cgroups v2 and v1: the folder, the file with the limit, and the statistic for memory that cannot be reclaimed.
CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_bytes(device: torch.device) -> int | None:
    """The device's free memory, or None if the system does not report it."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    with suppress(OSError, KeyError):
        return min([_read_statistics(Path("/proc/meminfo"))["MemAvailable"] * 1024, *_cgroup_free_bytes()])
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _cgroup_free_bytes(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """Yield the free memory at each level of this process's cgroups. Containers and Slurm jobs set such limits."""
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in CGROUPS:
            mount, limit, used = CGROUPS[controller]
            for level in (own := Path(group.lstrip("/")), *own.parents):
                folder = root / mount / level
                with suppress(OSError, ValueError, KeyError):  # no such level, or a limit of "max"
                    yield int((folder / limit).read_text()) - _read_statistics(folder / "memory.stat")[used]


def _read_statistics(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}


def trim_heap() -> None:
    """Return freed pages to the system. Otherwise glibc keeps the free pages that lie between allocated blocks."""
    with suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def keep_freed_pages() -> None:
    """Make glibc keep freed pages, in the whole process.

    Outside the main thread, glibc returns a step's activations to the system, so the next step has page faults.
    """
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # their numbers in malloc.h
    with suppress(OSError):
        for option, mebibytes in {trim_threshold: 256, top_pad: 64, mmap_threshold: 32}.items():
            ctypes.CDLL("libc.so.6").mallopt(option, mebibytes * 2**20)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception class for this. Other devices raise a RuntimeError, so the message is checked.
    if isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError)
