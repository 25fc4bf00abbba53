"""Tracks which report files acfg wrote in a folder. Only those are ever replaced or moved, and only if unedited."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

from acfg.evals.old_folders import REPORT_BEGINNINGS, is_old_report
from acfg.util.reading import read_json
from acfg.util.writing import write_bytes, write_text, writing_to

DIGESTS_FILE = ".acfg-report.json"  # for each file, the digests of what acfg has written there
PLOTS = [f"report-{plot}.{format}" for plot in ("differences", "cost", "entropy") for format in ("pdf", "svg")]
NAMES = [*REPORT_BEGINNINGS, *PLOTS]


def _read_digests(folder: Path) -> dict[str, list[str]]:
    return read_json(folder / DIGESTS_FILE, optional=True).get("files", {}) if folder.is_dir() else {}


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()


def unedited_report_files(folder: Path) -> list[Path]:
    """The report files in the folder that acfg wrote and nobody has edited."""
    digests, found = _read_digests(folder), []
    for name in NAMES:
        path = folder / name
        if not path.is_file() or path.is_symlink():
            continue
        content = path.read_bytes()
        if _digest(content) in digests[name] if name in digests else is_old_report(name, content):
            found.append(path)
    return found


def write_report_files(folder: Path, contents: dict[str, bytes]) -> None:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    ours, old_digests = unedited_report_files(folder), _read_digests(folder)
    for path in (folder / name for name in contents):
        if (path.exists() or path.is_symlink()) and path not in ours:
            raise ValueError(f"{path} was edited or is not acfg's, so nothing was written: move it, or change --out")
    # Write the digests first, with the old ones, so that every file is still recognized after an interruption.
    digests = {name: [_digest(content)] for name, content in contents.items()}
    for path in ours:
        old = _digest(path.read_bytes())
        digests.setdefault(path.name, []).append(old)
        if path.name not in old_digests:  # only its beginning was recognized, so it may have been edited
            with writing_to(folder):
                shutil.copyfile(path, path.with_name(f"{path.name}.{old[:8]}.bak"))
    write_text(folder / DIGESTS_FILE, json.dumps({"format_version": 1, "files": digests}))
    for name, content in contents.items():
        write_bytes(folder / name, content)
