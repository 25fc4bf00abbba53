"""The file of `acfg generate --out`, which docs/formats.md describes. A whole line in it is never changed."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex
from typing import Any

import acfg
from acfg.cli.terminal import json_line
from acfg.evals.revisions import revision_of
from acfg.evals.tasks.task import digest
from acfg.settings import Settings
from acfg.util.locks import sole_writer
from acfg.util.ranks import Ranks
from acfg.util.reading import SHEET_ENDINGS
from acfg.util.rows import Row
from acfg.util.writing import SYNC_SECONDS, check_writable, writing_to

FORMAT_VERSION = 1
STAMP = "acfg"  # the first field of each line
OPENING = f'{{"{STAMP}": {{"format_version": '.encode()
DIFFERENCES = {
    "model": "another model",
    "guidance": "another guidance",
    "revision": "other settings, or a revision of acfg that gave other results",
    "settings": "other settings",
    "row": "another row, or one that has been edited since",
}


def origin_of(model: "acfg.Model", guidance: "acfg.Guidance | None", settings: Settings, team: Ranks) -> dict[str, Any]:
    """All that an answer depends on, but its row."""
    from acfg.evals.identity import identify_guidances, identify_sampler, model_digest
    from acfg.sampling.choosing import sampler_of

    unique = team.exchange(token_hex(16))[0]
    weights = model_digest(model, unique)
    (guided,) = identify_guidances([guidance], unique)
    # Defaults are left out, so that an option added later leaves stored digests as they are.
    defaults = asdict(Settings())
    settings = replace(settings, sampler=identify_sampler(sampler_of(settings), unique))
    if not model.block:
        settings = replace(settings, threshold_given=False)  # it changes nothing there
    guided |= {"options": {name: value for name, value in guided["options"].items() if value is not None}}
    origin = {
        "model": weights,
        "guidance": digest({name: value for name, value in guided.items() if value is not None}),
        "settings": digest({name: value for name, value in asdict(settings).items() if value != defaults[name]}),
        "revision": revision_of(vars(settings), guidance is not None, model.family, model.block),
    }
    if any(other != origin for other in team.exchange(origin)):
        raise ValueError("the ranks differ in their model, type or settings: give every node the same")
    return origin


@contextmanager
def opened(path: Path) -> Iterator["AnswerFile"]:
    """Refuses a file that is foreign or in use, before a model is loaded for nothing."""
    if path.suffix.lower() in (*SHEET_ENDINGS, ".parquet"):
        raise ValueError(f"--out writes JSON Lines, so {path} would have the wrong ending: name a .jsonl file")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file: name one for --out")
    check_writable(path)
    real = path.resolve()
    refusal = f"another acfg generate is writing {path}: wait for it, or name another file"
    with sole_writer(path, real.with_name(f".{real.name}.acfg-lock"), refusal):
        file = AnswerFile(path)
        yield file
        file.sync()


class AnswerFile:
    def __init__(self, path: Path) -> None:
        self.path, self.synced = path, time.monotonic()
        self.origin: dict[str, Any] = {}
        self.stamps: list[dict[str, Any]] = []  # of the answers that it holds
        self.size = 0  # up to the end of the last of them
        self.lacks_line_end = False
        if path.exists():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self._take(number, line)

    def _take(self, number: int, line: bytes) -> None:
        try:
            stamp = json.loads(line)[STAMP]
            version = stamp["format_version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            is_cut_short = not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)])
            if is_cut_short:  # by a kill or a full disk
                return
            raise ValueError(
                f"{self.path}, line {number} was not written by acfg generate --out, so the file is left alone: "
                "name a new one"
            ) from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version!r}, and this acfg reads version {FORMAT_VERSION}"
            )
        self.stamps.append(stamp)
        self.size += len(line)
        self.lacks_line_end = not line.endswith(b"\n")

    def resume(self, origin: dict[str, Any], rows: list[Row], n: int) -> int:
        """How many answers it holds. They must be the first of those that this run would give."""
        self.origin = origin
        for index, stamp in enumerate(self.stamps):
            if index >= len(rows) * n:
                raise ValueError(f"{self.path} holds more answers than the {len(rows) * n} asked for: name a new file")
            row = rows[index // n]
            expected = self._stamp(row)
            for name, difference in DIFFERENCES.items():
                if stamp.get(name) != expected[name]:
                    raise ValueError(
                        f"{self.path}, line {index + 1} does not answer {row.where}: it comes from {difference}. "
                        "Name a new file, or delete that line and those after it"
                    )
        with writing_to(self.path), self.path.open("ab") as file:
            file.truncate(self.size)
            if self.lacks_line_end:
                file.write(b"\n")
        return len(self.stamps)

    def append(self, row: Row, record: dict[str, Any]) -> None:
        with writing_to(self.path), self.path.open("ab") as file:
            file.write(f"{json_line({STAMP: self._stamp(row)} | record)}\n".encode())
        if time.monotonic() - self.synced > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with writing_to(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
        self.synced = time.monotonic()

    def _stamp(self, row: Row) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.origin | {"row": digest(row.fields)}
