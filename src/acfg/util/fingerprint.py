"""Hashes an object's current data and the user's code that it would run.

User code is hashed by its bytecode and the defaults, closures and globals that it uses, so this also works for a class
in a notebook. Library code is hashed by name. A digest may change although the object did not; that only costs a rerun.
"""

import pickle
import sys
from collections.abc import Callable
from functools import cache, cached_property
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from acfg.util.reads import is_library_file

CACHED_FUNCTION: Any = type(cache(print))
# Attributes that Python and dataclasses add to a class. They hold locations, and do not affect results.
IGNORED_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__"),
    *("__repr__", "__orig_bases__", "__parameters__"),
}


def fingerprint(value: object, stand_in: Callable[[Any], object] = lambda _: None) -> str | None:
    """The digest, or None if some part (such as an open file) cannot be hashed.

    `stand_in` may return a replacement for any part, which is then hashed instead.
    """
    digest = sha256()
    try:
        _Hasher(SimpleNamespace(write=digest.update), stand_in).dump(value)
    except Exception:  # pickling can raise any exception
        return None
    return digest.hexdigest()[:32]


class _Hasher(pickle.Pickler):
    def __init__(self, output: Any, stand_in: Callable[[Any], object]) -> None:
        super().__init__(output, protocol=5)
        self.stand_in = stand_in
        self.seen: dict[int, tuple[int, object]] = {}  # keeps each object alive, so that its id is not reused

    def persistent_id(self, value: Any) -> object:
        """Return what to hash instead of this value, or None to hash the pickled value."""
        if isinstance(value, str):
            # pickle would write two equal strings differently from one string that is used twice.
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return str(value.dtype), list(value.shape), sha256(data.data).digest()
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        if isinstance(value, CACHED_FUNCTION):
            return [value.__wrapped__]
        if not isinstance(value, FunctionType | type | ModuleType):
            return self.stand_in(value)
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return _describe_code(value)


def _describe_code(value: FunctionType | type | ModuleType) -> object:
    """What to hash for a function, class or module."""
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if is_library(value.__globals__.get("__name__")) and value.__code__.co_filename != "<string>":
            # A library's decorator holds the user's function in its closure.
            return value.__module__, value.__qualname__, closure
        used = {name: value.__globals__[name] for name in _names_used(value.__code__) if name in value.__globals__}
        return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used
    if isinstance(value, ModuleType):
        if is_library(value.__name__):
            return [value.__name__]
        return {name: part for name, part in vars(value).items() if not name.startswith("__")}
    # A class that `exec` made in a bare namespace claims to be from builtins.
    is_from_exec = value.__module__ == "builtins" and "__module__" in vars(value)
    if is_library(value.__module__) and not is_from_exec and "<locals>" not in value.__qualname__:
        return value.__module__, value.__qualname__
    return (
        value.__name__,
        value.__bases__,
        {name: part for name, part in vars(value).items() if name not in IGNORED_ATTRIBUTES},
    )


def _names_used(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names_used(part)]
    return [*code.co_names, *inner]


def is_library(name: str | None) -> bool:
    if name is None or name == "__main__" or name not in sys.modules:
        return False
    file = getattr(sys.modules[name], "__file__", None)
    if not file:
        return name.partition(".")[0] in {*sys.stdlib_module_names, "torch"}
    return is_library_file(file)
