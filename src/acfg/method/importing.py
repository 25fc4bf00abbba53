"""Finds a user's guidance class by `file.py:Class` or `package.module:Class`."""

import os
import sys
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType

from acfg.errors import GuidanceError, SettingError
from acfg.method.guidance import Guidance


def import_class(reference: str) -> type[Guidance]:
    place, _, name = reference.rpartition(":")
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise SettingError(f"guidance {reference}: there is no file {place}", "guidance")
    # As under `python file.py` and `python -m module`, so that its neighbours can be imported.
    if (folder := str(path.parent) if place.endswith(".py") else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        module = _run_file(path) if place.endswith(".py") else import_module(place)
    except Exception as error:  # the user's own code
        raise GuidanceError(f"{place} could not be imported: {type(error).__name__}: {error}") from error
    kinds = {
        key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Guidance)
    }
    if name not in kinds:
        held = ", ".join(kinds) or "none"
        raise SettingError(f"{place} has no subclass of acfg.Guidance named {name!r}: it has {held}", "guidance")
    return kinds[name]


def reference_to(kind: type[Guidance]) -> str | None:
    """What `import_class` finds it by. A script's or a notebook's class has none: importing would run the study."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if not file or kind.__module__ == "__main__" or getattr(module, kind.__name__, None) is not kind:
        return None
    return f"{kind.__module__ if getattr(module, '__package__', None) else Path(file).absolute()}:{kind.__name__}"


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
