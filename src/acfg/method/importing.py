"""Finds a user's code by `file.py:name` or `package.module:name`."""

import os
import sys
from collections.abc import Callable
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from acfg.errors import GuidanceError, SettingError
from acfg.method.guidance import Guidance
from acfg.util.libraries import is_library_file

FILE_MODULE = "acfg_guidance_"  # begins the name of a module that was run from a named file
_folders: list[str] = []  # of users' files; the one in use is the last
_set_aside: dict[str, dict[str, ModuleType]] = {}  # by folder, its modules whose names another folder uses now
_elsewhere: set[str] = set()  # installed modules, which never need to be set aside


def import_class(reference: str) -> type[Guidance]:
    place, _, name = reference.rpartition(":")
    found = vars(import_place(place, "guidance"))
    kinds = {key: value for key, value in found.items() if isinstance(value, type) and issubclass(value, Guidance)}
    if name not in kinds:
        held = ", ".join(kinds) or "none"
        raise SettingError(f"{place} has no subclass of acfg.Guidance named {name!r}: it has {held}", "guidance")
    return kinds[name]


def import_function(reference: str, setting: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    if not callable(found := getattr(import_place(place, setting), name, None)):
        raise SettingError(f"{place} has no function named {name!r}", setting)
    return found


def import_place(place: str, setting: str) -> ModuleType:
    """A file or a module. As under `python file.py` and `python -m module`, it can import its neighbours."""
    path, is_file = Path(place).expanduser().absolute(), place.endswith(".py")
    if is_file and not path.is_file():
        raise SettingError(f"{setting}: there is no file {place}", setting)
    _use_folder(str(path.parent if is_file else Path.cwd()))
    try:
        return _run_file(path) if is_file else import_module(place)
    except Exception as error:  # the user's own code
        raise GuidanceError(f"{place} could not be imported: {type(error).__name__}: {error}") from error


def use_neighbours_of(code: object) -> None:
    """Before each call, since a function may import as it runs."""
    if len(_folders) > 1:
        file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None) or ""
        if os.path.dirname(file) in _folders[:-1]:
            _use_folder(os.path.dirname(file))


def _use_folder(folder: str) -> None:
    """Two versions of a file may each have a `helper.py` beside them, and Python knows a module by its name alone."""
    _folders[:] = [*(each for each in _folders if each != folder), folder]
    if folder not in sys.path:
        sys.path.append(folder)
    if len(_folders) == 1:
        return
    places = [i for i, entry in enumerate(sys.path) if _home_of(entry)]
    own_first = sorted((sys.path[i] for i in places), key=lambda entry: _home_of(entry) != folder)
    for i, entry in zip(places, own_first, strict=True):
        sys.path[i] = entry

    for name in sys.modules.keys() - _elsewhere:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
        if file and is_library_file(file):
            _elsewhere.add(name)
        elif (home := _home_of(file)) not in (None, folder) and _has_twin(name, os.path.relpath(file, home), folder):
            package = name.partition(".")[0]
            for key in [key for key in sys.modules if key.partition(".")[0] == package]:
                _set_aside.setdefault(str(home), {})[key] = sys.modules.pop(key)
    sys.modules.update(_set_aside.pop(folder, {}))


def _home_of(path: str) -> str | None:
    """The innermost of the users' folders that holds it."""
    holding = [folder for folder in _folders if (path + os.sep).startswith(folder + os.sep)]
    return max(holding, key=len) if holding and not is_library_file(path) else None


def _has_twin(module: str, file: str, folder: str) -> bool:
    """Whether the folder has the same file, or a module of the same name."""
    if module == "__main__" or module.startswith(FILE_MODULE):
        return False
    stem = module.replace(".", os.sep)
    return any(Path(folder, each).is_file() for each in (file, f"{stem}.py", f"{stem}/__init__.py"))


def reference_to(code: Any) -> str | None:
    """What a class or function is imported by. A script's or a notebook's has none: importing would run the study."""
    module, name = sys.modules.get(getattr(code, "__module__", "")), getattr(code, "__name__", "")
    file = getattr(module, "__file__", None)
    if not file or code.__module__ == "__main__" or getattr(module, name, None) is not code:
        return None
    return f"{code.__module__ if getattr(module, '__package__', None) else Path(file).absolute()}:{name}"


def _run_file(path: Path) -> ModuleType:
    """From its text: Python's bytecode cache misses an edit that keeps the size within the same second."""
    source = path.read_bytes()
    name = f"{FILE_MODULE}{sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up while it runs
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
