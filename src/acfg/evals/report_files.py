"""Which of a folder's report files acfg wrote. Only those, unedited, are ever replaced or moved."""

import json
import re
import shutil
from hashlib import sha256
from pathlib import Path

from acfg.util.reading import read_json
from acfg.util.writing import write_bytes, write_text, writing_to

LEDGER = ".acfg-report.json"  # for each file, the digests of what acfg has written there
# How each file begins. In a folder from before the ledger, that is all there is to go by.
BEGINNINGS = {
    "report.html": r"<!doctype html>.{0,400}<title>acfg report",
    "report.md": r"(.*\n)?## ([^\n]*: scores with 95% intervals|Does guidance help\?)\n",
    "report-paper.md": r"## Guidance on |\n\Z",
    "report-paper.tex": r"% Needs \\usepackage\{adjustbox,booktabs\}\n",
    "report.tex": r"% Needs \\usepackage\{adjustbox,booktabs\}\n\n\\begin\{table\*\}",
    "report.csv": r"run,task,level,metric,filter,guidance,scale,",
    "report-comparisons.csv": r"task,metric,setting,against,held_out,|\r\n\Z",
    "report-flipped.csv": r"task,metric,setting,against,item,|\r\n\Z",
}


PLOTS = [f"report-{plot}.{format}" for plot in ("differences", "cost", "entropy") for format in ("pdf", "svg")]
NAMES = [*BEGINNINGS, *PLOTS]


def _ledger(folder: Path) -> dict[str, list[str]]:
    return read_json(folder / LEDGER, optional=True).get("files", {}) if folder.is_dir() else {}


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()


def ours_in(folder: Path) -> list[Path]:
    ledger, found = _ledger(folder), []
    for name, path in ((name, folder / name) for name in NAMES):
        if not path.is_file() or path.is_symlink():
            continue
        content = path.read_bytes()
        if name in ledger:
            is_ours = _digest(content) in ledger[name]
        else:
            beginning = content[:2000].decode("utf-8-sig", "replace")
            is_ours = name in BEGINNINGS and bool(re.match(BEGINNINGS[name], beginning, re.DOTALL))
        if is_ours:
            found.append(path)
    return found


def write_report_files(folder: Path, contents: dict[str, bytes]) -> None:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    ours, listed = ours_in(folder), _ledger(folder)
    for path in (folder / name for name in contents):
        if (path.exists() or path.is_symlink()) and path not in ours:
            raise ValueError(f"{path} is not as acfg wrote it, so no file was written: move it, or name another --out")
    # The ledger comes first and holds the old digests too, so that an interruption leaves every file accounted for.
    ledger = {name: [_digest(content)] for name, content in contents.items()}
    for path in ours:
        ledger.setdefault(path.name, []).append(old := _digest(path.read_bytes()))
        if path.name not in listed:  # it only begins like ours, and may have been edited since
            with writing_to(folder):
                shutil.copyfile(path, path.with_name(f"{path.name}.{old[:8]}.bak"))
    write_text(folder / LEDGER, json.dumps({"format_version": 1, "files": ledger}))
    for name, content in contents.items():
        write_bytes(folder / name, content)
