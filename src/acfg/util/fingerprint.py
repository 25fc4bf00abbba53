"""Identifies a user's code, since stored answers are valid only while it stays the same.

A fingerprint hashes an object's data, and its bytecode with the defaults, closures and globals that it uses, so it also
works in a notebook. Library code is hashed by name. A digest may change although the object did not, which only costs
a rerun. The files that the code opens or imports later, while it runs, are watched separately.
"""

import ast
import linecache
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from hashlib import file_digest, sha256
from importlib.util import resolve_name, source_from_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

CACHED_FUNCTION: Any = type(cache(print))
# Attributes that Python and dataclasses add to a class. They hold locations, and do not affect results.
IGNORED_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__"),
    *("__repr__", "__orig_bases__", "__parameters__"),
}
Digests = dict[str, str | None]  # by path. None stands for a file that was looked for, and did not exist
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
EVENTS = ("open", "os.listdir", "os.scandir")
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
_opened: dict[str, dict[str, Digests]] = {}  # by the module and the name of the code
_current: ContextVar[Digests | None] = ContextVar("current", default=None)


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
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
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


@contextmanager
def watching(code: Any) -> Iterator[None]:
    _add_hook()
    module, name = _names(code)
    token = _current.set(_opened.setdefault(module, {}).setdefault(name, {}))
    try:
        yield
    finally:
        _current.reset(token)


@cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS or (found := _current.get()) is None or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0] or ".")
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_search_for_a_module = event != "open" and "importlib" in sys._getframe(1).f_code.co_filename
    if is_written or is_search_for_a_module or path.startswith(SYSTEM_FOLDERS) or is_library_file(path):
        return
    with suppress(ValueError):
        path = source_from_cache(path) if path.endswith(".pyc") else path
    # safetensors opens its files outside Python, so a model's weights are noted together with its config.
    weights = Path(path).parent.glob("*.safetensors") if os.path.basename(path) == "config.json" else ()
    token = _current.set(None)  # hashing opens files too
    found.update({each: digest_of(each) for each in (path, *map(str, weights))})
    _current.reset(token)


def _names(code: Any) -> tuple[str, str]:
    code = getattr(code, "func", code)  # as in functools.partial
    named = code if hasattr(code, "__qualname__") else type(code)
    return named.__module__, named.__qualname__


def _file_of(code: Any) -> str:
    function = next(filter(None, (getattr(code, name, None) for name in ("func", "hide", "weaken"))), code)
    in_notebook = getattr(getattr(function, "__code__", None), "co_filename", "")
    return getattr(sys.modules.get(_names(code)[0]), "__file__", None) or in_notebook


def _folder_of(code: Any) -> str:
    return os.path.dirname(os.path.abspath(_file_of(code))) + os.sep


def files_read(code: Any, shares_module: bool = True) -> Digests:
    """The files that `code` has read so far. Those in its folder are named from there, so a project can be copied."""
    module, name = _names(code)
    by_name, home = _opened.setdefault(module, {}), _folder_of(code)
    found = by_name.setdefault(name, {})
    for path in _late_imports(_file_of(code), module, len(sys.modules)):
        found.setdefault(path, digest_of(path))
    if shares_module:  # other code in the module may have filled a cache that this code uses
        found = {
            path: old for other in by_name.values() for path, old in other.items() if old == digest_of(path)
        } | found
    return {path.replace(home, "<code>/", 1) if path.startswith(home) else path: old for path, old in found.items()}


def _codes(guidance: Any, sampler: Any) -> dict[str, Any]:
    """The code that runs for an answer, by its role. A sampler's option may be a function too, such as a reward."""
    codes = {"guidance": guidance, "sampler": getattr(sampler, "function", None)}
    codes |= {name: value for name, value in getattr(sampler, "options", {}).items() if callable(value)}
    return {role: code for role, code in codes.items() if code is not None}


def reads_of(guidance: Any, sampler: Any) -> Digests:
    """What to store with an answer of this guidance and sampler."""
    codes = _codes(guidance, sampler)
    return {f"{role}:{path}": digest for role, code in codes.items() for path, digest in files_read(code).items()}


def are_unchanged(reads: Mapping[str, str | None], guidance: Any, sampler: Any) -> bool:
    codes = _codes(guidance, sampler)
    for name, old in reads.items():
        role, _, path = name.partition(":")
        if digest_of(path.replace("<code>/", _folder_of(codes[role]), 1)) != old:
            return False
    return True


def agree(reads: Mapping[str, str | None], other: Mapping[str, str | None]) -> bool:
    return all(other.get(name, digest) == digest for name, digest in reads.items())


def forget_edited_modules() -> None:
    """Make the next import of an edited helper read its file again."""
    for found in (found for by_name in _opened.values() for found in by_name.values()):
        edited = {path for path, old in found.items() if path.endswith(".py") and digest_of(path) != old}
        for name, module in list(sys.modules.items()) if edited else ():
            if (path := getattr(module, "__dict__", {}).get("__file__")) in edited:
                del sys.modules[name], found[path]


@lru_cache(maxsize=64)
def _late_imports(file: str, module: str, modules_loaded: int) -> list[str]:
    """The user's modules that functions import. Python opens no file for a module that is loaded already."""
    places = [(file, module, False)] if file and not is_library_file(file) else []
    for path, name, is_late in places:  # the list grows
        package = getattr(sys.modules.get(name), "__package__", None)
        with suppress(SyntaxError, ImportError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
                if not isinstance(node, ast.Import | ast.ImportFrom):
                    continue
                names = [alias.name for alias in node.names]
                if isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names = [base, *(f"{base}.{each}" for each in names)]
                for imported in names:
                    found = getattr(sys.modules.get(imported), "__file__", None)
                    place = found, imported, is_late or node.col_offset > 0
                    if found and not is_library_file(found) and place not in places:
                        places.append(place)  # type: ignore[arg-type]
    return [path for path, _, is_late in places if is_late]


def digest_of(path: str) -> str | None:
    if os.path.isdir(path):
        return sha256(repr(sorted(os.listdir(path))).encode()).hexdigest()[:32]
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return _hash(os.path.abspath(path), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _hash(path: str, size: int, changed: int) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return file_digest(file, "sha256").hexdigest()[:32]
    return None


def is_library_file(file: str) -> bool:
    """Whether the file belongs to Python itself, to an installed package or to acfg."""
    return file.startswith(LIBRARY_FOLDERS) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))
