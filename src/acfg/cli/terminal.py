"""Writes notes, JSON, tables and live answers. Control characters in text from a model or a file are escaped."""

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from traceback import TracebackException
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

import acfg
from acfg.errors import GuidanceError, SamplerError
from acfg.report.tables import WIDTH, Table, plain
from acfg.util.ranks import is_lead
from acfg.util.rows import to_json_value
from acfg.util.writing import UNSAFE, visible

MASK = "░"


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    """Print a message, if there is one, on standard error. Under torchrun, only rank 0 prints."""
    if text and is_lead():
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


def show(*parts: Table | str) -> None:
    """Print tables and paragraphs, at the terminal's width."""
    screen = console()
    print(plain(parts, min(screen.width, WIDTH) if screen.is_terminal else WIDTH), flush=True)


class LiveAnswer:
    def __init__(self, model: "acfg.Model", prefix: str = "") -> None:
        self.model, self.prefix = model, Text.assemble((visible(prefix), "dim"))
        self.text = ""  # the part of the answer that will not change any more

    def watch(self, steps: Iterable["acfg.Step"]) -> "acfg.Generation | None":
        """Redraw the answer after the dimmed prefix at every step. The final text stays, even after Ctrl-C."""
        screen, result = console(), None
        display = Live(console=screen, transient=True, auto_refresh=False)
        try:
            with display if screen.is_terminal else contextlib.nullcontext():
                for step in steps:
                    self.text, result = step.text, step.result
                    if screen.is_terminal:
                        display.update(self._draw(step), refresh=True)
        finally:
            screen.print(self.prefix + visible(self.text), soft_wrap=True)
        return result

    def _draw(self, step: "acfg.Step") -> Text:
        styles = dict.fromkeys(step.revealed, "bold green")
        styles |= {i: "dim" for i, token in enumerate(step.ids) if token == self.model.mask_id}
        drawing = self.prefix.copy()
        for style, indices in groupby(range(len(step.ids)), styles.get):
            ids = [step.ids[i] for i in indices]
            text = f" {MASK}" * len(ids) if style == "dim" else self.model.tokenizer.decode(ids)
            drawing.append(visible(text), style)
        return drawing
