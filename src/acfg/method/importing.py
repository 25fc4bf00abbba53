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
from acfg.util.fingerprint import is_library_file

FILE_MODULE = "acfg_guidance_"  # the prefix of the name of a module that was loaded from a path
_folders: list[str] = []  # the folders of users' files; the last one is active
_set_aside: dict[str, dict[str, ModuleType]] = {}  # folder -> its modules that were taken out of `sys.modules`
_library_modules: set[str] = set()  # installed modules, which never need to be set aside


def import_class(reference: str) -> type[Guidance]:
    place, _, name = reference.rpartition(":")
    found = vars(import_file_or_module(place, "guidance"))
    kinds = {key: value for key, value in found.items() if isinstance(value, type) and issubclass(value, Guidance)}
    if name not in kinds:
        available = ", ".join(kinds) or "none"
        raise SettingError(f"{place} has no subclass of acfg.Guidance named {name!r}: it has {available}", "guidance")
    return kinds[name]


def import_function(reference: str, setting: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    if not callable(found := getattr(import_file_or_module(place, setting), name, None)):
        raise SettingError(f"{place} has no function named {name!r}", setting)
    return found


def import_file_or_module(place: str, setting: str) -> ModuleType:
    """Import a file or a module. As with `python file.py` or `python -m module`, it can import the files beside it."""
    path, is_file = Path(place).expanduser().absolute(), place.endswith(".py")
    if is_file and not path.is_file():
        raise SettingError(f"{setting}: there is no file {place}", setting)
    _activate_folder(str(path.parent if is_file else Path.cwd()))
    try:
        return _run_file(path) if is_file else import_module(place)
    except Exception as error:  # the user's own code
        raise GuidanceError(f"{place} could not be imported: {type(error).__name__}: {error}") from error


def activate_folder_of(code: object) -> None:
    """Make imports find the files beside `code`. Call this before each call of `code`, which may import as it runs."""
    if len(_folders) > 1:
        file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None) or ""
        if os.path.dirname(file) in _folders[:-1]:
            _activate_folder(os.path.dirname(file))


def _activate_folder(folder: str) -> None:
    """Put `folder` before the other users' folders in `sys.path`, and swap its modules into `sys.modules`.

    Two folders may each hold a `helper.py`, and Python caches a module by its name alone.
    """
    _folders[:] = [*(each for each in _folders if each != folder), folder]
    if folder not in sys.path:
        sys.path.append(folder)
    if len(_folders) == 1:
        return
    indices = [i for i, entry in enumerate(sys.path) if _user_folder_of(entry)]
    reordered = sorted((sys.path[i] for i in indices), key=lambda entry: _user_folder_of(entry) != folder)
    for i, entry in zip(indices, reordered, strict=True):
        sys.path[i] = entry

    for name in sys.modules.keys() - _library_modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
        if file and is_library_file(file):
            _library_modules.add(name)
            continue
        home = _user_folder_of(file)
        if home and home != folder and _has_name_clash(name, os.path.relpath(file, home), folder):
            package = name.partition(".")[0]
            for key in [key for key in sys.modules if key.partition(".")[0] == package]:
                _set_aside.setdefault(home, {})[key] = sys.modules.pop(key)
    sys.modules.update(_set_aside.pop(folder, {}))


def _user_folder_of(path: str) -> str | None:
    """The innermost of the users' folders that contains `path`, or None."""
    holding = [folder for folder in _folders if (path + os.sep).startswith(folder + os.sep)]
    return max(holding, key=len) if holding and not is_library_file(path) else None


def _has_name_clash(module: str, file: str, folder: str) -> bool:
    """Whether the folder has the same file, or a module of the same name."""
    if module == "__main__" or module.startswith(FILE_MODULE):
        return False
    stem = module.replace(".", os.sep)
    return any(Path(folder, each).is_file() for each in (file, f"{stem}.py", f"{stem}/__init__.py"))


def reference_to(code: Any) -> str | None:
    """The `place:name` that imports a class or function. None for a script's code: importing would rerun the script."""
    module, name = sys.modules.get(getattr(code, "__module__", "")), getattr(code, "__name__", "")
    file = getattr(module, "__file__", None)
    if not file or code.__module__ == "__main__" or getattr(module, name, None) is not code:
        return None
    return f"{code.__module__ if getattr(module, '__package__', None) else Path(file).absolute()}:{name}"


def _run_file(path: Path) -> ModuleType:
    """Import a file from its source. Python's bytecode cache would miss a same-size edit within the same second."""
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


def code_name(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)
