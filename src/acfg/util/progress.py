"""Shows progress on standard error: a bar in a terminal, or optionally one line a minute in a log."""

import sys
import time
from datetime import timedelta
from threading import Event, Thread
from typing import Self

from rich import progress
from rich.console import Console

from acfg.util.ranks import is_lead
from acfg.util.writing import visible

POLL_SECONDS = 0.5
LOG_SECONDS = 60


class Progress:
    def __init__(
        self, label: str, logged: bool = False, quiet_seconds: float = 0, span: tuple[float, float] = (0, 1)
    ) -> None:
        """With `logged`, print lines when there is no terminal, unless the work ends within `quiet_seconds`.

        `span` is the part of the bar that this stage fills, if the work has several stages.
        """
        console = Console(stderr=True)
        columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
        # Redirect standard output above the bar only if it is a terminal, so that results still reach a file or pipe.
        self.bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
        self.bar.add_task(label, total=1)
        self.span, self.has_begun = span, False
        (self.row,) = self.bar.tasks
        self.is_drawn = console.is_terminal and is_lead()
        self.is_logged = logged and not console.is_terminal and is_lead()
        self.started, self.quiet_seconds = time.monotonic(), quiet_seconds
        self.finished = Event()

    def __enter__(self) -> Self:
        if self.is_drawn:
            self.bar.start()
        if self.is_logged:
            Thread(target=self._log_on_a_timer, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.finished.set()
        if self.is_drawn:
            self.bar.stop()
        if self.is_logged and self.has_begun and time.monotonic() - self.started >= self.quiet_seconds:
            print(self.row.description, file=sys.stderr, flush=True)

    def show(self, text: str, share: float) -> None:
        """Show that the fraction `share` of this stage is done. The time left includes the later stages."""
        start, end = self.span
        if done := share * (end - start):
            left = (time.monotonic() - self.started) * ((1 - start) / done - 1)
            text += f", about {timedelta(seconds=round(left))} left"
        self.bar.update(self.row.id, completed=start + done, description=visible(text))
        self.has_begun = bool(share)

    def _log_on_a_timer(self) -> None:
        # A batch's answers arrive all at once, so a time estimate printed at the first answer would be far too high.
        pause = max(POLL_SECONDS, self.quiet_seconds)
        while not self.finished.wait(pause):
            if self.has_begun:
                print(self.row.description, file=sys.stderr, flush=True)
                pause = LOG_SECONDS
