"""Writing to the terminal. Text from a model or a file is shown, never interpreted."""

import contextlib
import importlib
import json
import re
import sys
from pathlib import Path
from traceback import TracebackException
from typing import Any

from rich.console import Console

from acfg.errors import GuidanceError, SamplerError
from acfg.util.frames import plain
from acfg.util.ranks import is_lead
from acfg.util.writing import UNSAFE, visible


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    """Of several ranks, only the first speaks."""
    if is_lead():
        print(visible(text), file=sys.stderr, flush=True)


def note_users_traceback(error: BaseException) -> None:
    """Where in their own code a user's guidance or sampler failed, without acfg's frames."""
    if not isinstance(error, GuidanceError | SamplerError) or error.__cause__ is None:
        return
    ours = (str(Path(__file__).parents[1]), contextlib.__file__, importlib.__file__, "<frozen")
    report = TracebackException.from_exception(error.__cause__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    if not report.stack and isinstance(error, SamplerError):
        return  # its message has the line
    print(visible("".join(report.format(chain=False))), end="", file=sys.stderr, flush=True)


def print_json(record: dict[str, Any]) -> None:
    print(json_line(record), flush=True)


def json_line(record: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so those are null."""
    line = json.dumps(plain(record), ensure_ascii=False, allow_nan=False)
    return re.sub(f"{UNSAFE.pattern}|[\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)
