"""Finds a user's code by `file.py:name` or `package.module:name`."""

import os
import sys
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from acfg.errors import GuidanceError, SettingError
from acfg.method.guidance import Guidance

_folders: dict[str, set[str]] = {}  # each folder of a user's file, with the names that can be imported from it
_set_aside: dict[str, dict[str, ModuleType]] = {}  # by folder, its modules whose names another folder uses now


def import_class(reference: str) -> type[Guidance]:
    place, _, name = reference.rpartition(":")
    found = vars(import_place(place, "guidance"))
    kinds = {key: value for key, value in found.items() if isinstance(value, type) and issubclass(value, Guidance)}
    if name not in kinds:
        held = ", ".join(kinds) or "none"
        raise SettingError(f"{place} has no subclass of acfg.Guidance named {name!r}: it has {held}", "guidance")
    return kinds[name]


def import_place(place: str, setting: str) -> ModuleType:
    """A file or a module. As under `python file.py` and `python -m module`, it can import its neighbours."""
    path, is_file = Path(place).expanduser().absolute(), place.endswith(".py")
    if is_file and not path.is_file():
        raise SettingError(f"{setting}: there is no file {place}", setting)
    folder = path.parent if is_file else Path.cwd()
    _folders[str(folder)] = {
        entry.stem for entry in folder.iterdir() if entry.suffix == ".py" or any(entry.glob("*.py"))
    }
    _use_folder(str(folder))
    try:
        return _run_file(path) if is_file else import_module(place)
    except Exception as error:  # the user's own code
        raise GuidanceError(f"{place} could not be imported: {type(error).__name__}: {error}") from error


def use_neighbours_of(code: object) -> None:
    """Before each call, since a function may import as it runs."""
    if len(_folders) > 1:
        file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None) or ""
        if os.path.dirname(file) in _folders:
            _use_folder(os.path.dirname(file))


def _use_folder(folder: str) -> None:
    """Two versions of a file may each have a `helper.py` beside them, and Python knows a module by its name alone."""
    if folder not in sys.path:
        sys.path.append(folder)
    first, own = next(i for i, entry in enumerate(sys.path) if entry in _folders), sys.path.index(folder)
    sys.path.insert(first, sys.path.pop(own))
    for name in _folders[folder] & sys.modules.keys():
        module = sys.modules[name]
        home = os.path.dirname(next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None) or ""))
        if home != folder and home in _folders:
            for key in [key for key in sys.modules if key.partition(".")[0] == name]:
                _set_aside.setdefault(home, {})[key] = sys.modules.pop(key)
    sys.modules.update(_set_aside.pop(folder, {}))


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
    name = f"acfg_guidance_{sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up while it runs
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
