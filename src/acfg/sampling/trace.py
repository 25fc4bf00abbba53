"""The record of one answer's denoising, and the page that shows it."""

import os
import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from acfg.pages import render
from acfg.util.writing import check_writable, write_text

PAGE_START = re.compile(rb"(?s)\Z|<!doctype html>.*<title>acfg trace</title>")
FRAME_STYLE = "width: 100%; height: 50rem; border: 0; background: white"


@dataclass(frozen=True)
class Choice:
    """A position that a step unmasked or edited, or would have without guidance."""

    position: int
    token: int
    confidence: float
    revealed: bool
    unguided_token: int  # without guidance, from the same state and random numbers
    unguided_confidence: float
    unguided_revealed: bool | None  # None if unknown, because the sampler chose its positions without `choose`


@dataclass(frozen=True)
class TraceStep:
    """What the model saw and chose at one step."""

    confidence: list[float]  # at every position, before the step: the largest unguided probability, or 0 if not read
    mean_confidence: float  # over the answer's positions
    min_confidence: float
    scale: float  # 0 if the step was unguided
    remasked: list[int]  # in the unconditional pass only
    choices: list[Choice]
    masked_again: list[int] = field(default_factory=list)  # by the sampler
    replaced: list[int] = field(default_factory=list)  # positions that held another token before
    inserted: list[int] = field(default_factory=list)  # new masks, at positions that earlier steps lacked
    fork: int = 0  # the canvas that took this step: 0 is the original, and forks count up from 1


@dataclass(frozen=True)
class Trace:
    """The record of one answer's denoising, from `trace=True`. Positions count from the start of the prompt."""

    ids: list[int]  # before the first step
    answer: tuple[int, int]  # its start and stop
    mask_id: int
    guidance: str
    steps: list[TraceStep] = field(default_factory=list)
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each id; part of a character is like \xe5
    model: str = ""
    sampler: str = "default"
    fork: int = 0  # the fork that became the answer. `steps` includes its ancestors' steps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page that steps through it."""
        save_page([self], Path(path))

    def _repr_html_(self) -> str:
        # Use an iframe, so that several traces in one notebook do not share styles and elements.
        page = escape(_render_page([self]))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="{FRAME_STYLE}"></iframe>'


# The page's data format is public: keys may be added, but never renamed or removed.
FORMAT_VERSION = 1
STORED_KEYS = {
    Trace: "ids answer mask_id guidance steps pieces model sampler fork",
    TraceStep: "confidence mean_confidence min_confidence scale remasked choices masked_again replaced inserted fork",
    Choice: "position token confidence revealed unguided_token unguided_confidence unguided_revealed",
}


def check_replaceable(path: Path) -> None:
    """Raise unless the path is new, an empty file or an earlier trace page."""
    check_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            if PAGE_START.match(file.read(2000)):
                return
    if path.exists():
        raise ValueError(f"{path} exists and is not a trace page, so it is not replaced: name another file")


def save_page(traces: list[Trace], path: Path) -> None:
    check_replaceable(path)
    write_text(path, _render_page(traces))


def _render_page(traces: list[Trace]) -> str:
    return render("trace.html", data={"format_version": FORMAT_VERSION, "traces": _to_json(traces)})


def _to_json(value: Any) -> Any:
    if keys := STORED_KEYS.get(type(value)):
        return {key: _to_json(getattr(value, key)) for key in keys.split()}
    return list(map(_to_json, value)) if isinstance(value, list) else value
