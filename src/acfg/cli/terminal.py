"""Writing to the terminal. Control characters in text from a model or a file are escaped."""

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
from acfg.util.frames import to_json_value
from acfg.util.ranks import is_lead
from acfg.util.writing import UNSAFE, visible


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    """Print a message on standard error. Under torchrun, only rank 0 prints."""
    if is_lead():
        print(visible(text), file=sys.stderr, flush=True)


def print_user_traceback(error: BaseException) -> None:
    """Print the traceback of an error in a user's guidance or sampler, without acfg's own frames."""
    if not isinstance(error, GuidanceError | SamplerError) or error.__cause__ is None:
        return
    internal_paths = (str(Path(__file__).parents[1]), contextlib.__file__, importlib.__file__, "<frozen")
    report = TracebackException.from_exception(error.__cause__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(internal_paths)]
    if not report.stack and isinstance(error, SamplerError):
        return  # the error's message already names the line
    print(visible("".join(report.format(chain=False))), end="", file=sys.stderr, flush=True)


def print_json(record: dict[str, Any]) -> None:
    print(json_line(record), flush=True)


def json_line(record: dict[str, Any]) -> str:
    """Format a record as one line of JSON. NaN and infinity become null."""
    line = json.dumps(to_json_value(record), ensure_ascii=False, allow_nan=False)
    return re.sub(f"{UNSAFE.pattern}|[\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)
