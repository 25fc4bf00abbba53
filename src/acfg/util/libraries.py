"""Distinguishes library code from a user's own code."""

import sysconfig
from pathlib import Path

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


def is_library_file(file: str) -> bool:
    """Whether the file belongs to Python itself, to an installed package or to acfg."""
    return file.startswith(LIBRARY_FOLDERS) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))
