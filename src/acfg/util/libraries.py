"""Tells a library's files from a user's own."""

import sysconfig
from pathlib import Path

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


def is_library_file(file: str) -> bool:
    """Of Python itself, an installed package or acfg."""
    return file.startswith(LIBRARY_FOLDERS) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))
