"""The output file of `acfg generate --out` (see docs/formats.md). Complete lines in it are never changed."""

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
from acfg.evals.records import revision_of
from acfg.evals.tasks.task import digest
from acfg.settings import Settings
from acfg.util.ranks import Ranks
from acfg.util.reading import SHEET_ENDINGS
from acfg.util.reads import are_unchanged, reads_of
from acfg.util.rows import Row
from acfg.util.writing import SYNC_SECONDS, check_writable, write_lock, writing_to

FORMAT_VERSION = 1
STAMP = "acfg"  # the first field of each line, which records how the answer was made
LINE_START = f'{{"{STAMP}": {{"format_version": '.encode()
DIFFERENCES = {
    "model": "another model",
    "guidance": "another guidance",
    "revision": "other settings, or a version of acfg that gives different results",
    "settings": "other settings",
    "row": "another row, or a row that was edited later",
}
EDITED = "code that read a file which was edited later"


def describe_origin(
    model: "acfg.Model", guidance: "acfg.Guidance | None", settings: Settings, team: Ranks
) -> dict[str, Any]:
    """Digests of everything that an answer depends on, except its input row."""
    from acfg.evals.identity import identify_guidances, identify_sampler, model_digest
    from acfg.sampling.choosing import sampler_of

    run_token = team.exchange(token_hex(16))[0]
    model_identity = model_digest(model, run_token)
    (guidance_identity,) = identify_guidances([guidance], run_token)
    # Defaults are left out, so that an option added later leaves stored digests as they are.
    defaults = asdict(Settings())
    settings = replace(settings, sampler=identify_sampler(sampler_of(settings), run_token))
    if model.tokenizer.is_named_base and settings.chat is None:  # the digest of the model does not cover its name
        settings = replace(settings, chat=False)
    if not model.block:
        settings = replace(settings, threshold_given=False)  # it affects only block diffusion models
    options = {name: value for name, value in guidance_identity["options"].items() if value is not None}
    guidance_identity |= {"options": options}
    origin = {
        "model": model_identity,
        "guidance": digest({name: value for name, value in guidance_identity.items() if value is not None}),
        "settings": digest({name: value for name, value in asdict(settings).items() if value != defaults[name]}),
        "revision": revision_of(vars(settings), guidance is not None, model.family, model.block),
    }
    if any(other != origin for other in team.exchange(origin)):
        raise ValueError("the ranks have different models, dtypes or settings: use the same on every node")
    return origin


@contextmanager
def open_answer_file(path: Path) -> Iterator["AnswerFile"]:
    """Lock and read the file. It is an error if the file is in use, or holds lines that acfg did not write."""
    if path.suffix.lower() in (*SHEET_ENDINGS, ".parquet"):
        raise ValueError(f"--out writes JSON Lines, so {path} has the wrong extension: name a .jsonl file")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file: name one for --out")
    check_writable(path)
    resolved = path.resolve()
    in_use_message = f"another acfg generate is writing {path}: wait for it, or name another file"
    with write_lock(path, resolved.with_name(f".{resolved.name}.acfg-lock"), in_use_message):
        file = AnswerFile(path)
        yield file
        file.sync()


class AnswerFile:
    def __init__(self, path: Path) -> None:
        self.path, self.last_sync = path, time.monotonic()
        self.origin: dict[str, Any] = {}
        self.code: tuple[Any, Any] = None, None  # the guidance and the sampler, which may read files
        self.stamps: list[dict[str, Any]] = []  # one for each stored answer
        self.size = 0  # bytes up to the end of the last complete answer
        self.lacks_newline = False
        if path.exists():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self._read_line(number, line)

    def _read_line(self, number: int, line: bytes) -> None:
        try:
            stamp = json.loads(line)[STAMP]
            version = stamp["format_version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            is_incomplete = not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)])
            if is_incomplete:  # the process was killed, or the disk was full
                return
            raise ValueError(
                f"{self.path}, line {number} was not written by acfg generate --out, so the file is not changed: "
                "name a new file"
            ) from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version!r}, and this acfg reads version {FORMAT_VERSION}"
            )
        self.stamps.append(stamp)
        self.size += len(line)
        self.lacks_newline = not line.endswith(b"\n")

    def resume(self, origin: dict[str, Any], code: tuple[Any, Any], rows: list[Row], n: int) -> int:
        """Check that the stored answers are the first answers of this run, and return their number."""
        self.origin, self.code = origin, code
        for index, stamp in enumerate(self.stamps):
            if index >= len(rows) * n:
                raise ValueError(f"{self.path} holds more answers than the {len(rows) * n} asked for: name a new file")
            row = rows[index // n]
            expected = self._stamp(row)
            difference = next((text for name, text in DIFFERENCES.items() if stamp.get(name) != expected[name]), None)
            if difference or not are_unchanged(stamp.get("reads", {}), *code):
                raise ValueError(
                    f"{self.path}, line {index + 1} does not answer {row.where}: it comes from "
                    f"{difference or EDITED}. Name a new file, or delete that line and all later lines"
                )
        with writing_to(self.path), self.path.open("ab") as file:
            file.truncate(self.size)
            if self.lacks_newline:
                file.write(b"\n")
        return len(self.stamps)

    def append(self, row: Row, record: dict[str, Any]) -> None:
        stamp = self._stamp(row) | ({"reads": reads} if (reads := reads_of(*self.code)) else {})
        with writing_to(self.path), self.path.open("ab") as file:
            file.write(f"{json_line({STAMP: stamp} | record)}\n".encode())
        if time.monotonic() - self.last_sync > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with writing_to(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
        self.last_sync = time.monotonic()

    def _stamp(self, row: Row) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.origin | {"row": digest(row.fields)}
