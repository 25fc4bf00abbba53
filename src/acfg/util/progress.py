"""Progress on standard error: a bar in a terminal, and in a log, if asked for, a line a minute."""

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
        """Work that is over within `quiet_seconds` logs nothing. One stage of several fills only `span` of the bar."""
        console = Console(stderr=True)
        columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
        # Results are drawn above the bar only if they go to the terminal: they must still reach a file or pipe.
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
        """`share` of this stage is done. The time left includes the stages that follow."""
        start, end = self.span
        if done := share * (end - start):
            left = (time.monotonic() - self.started) * ((1 - start) / done - 1)
            text += f", about {timedelta(seconds=round(left))} left"
        self.bar.update(self.row.id, completed=start + done, description=visible(text))
        self.has_begun = bool(share)

    def _log_on_a_timer(self) -> None:
        # A batch's answers come in a burst, so an estimate printed at the first of them would be far too long.
        pause = max(POLL_SECONDS, self.quiet_seconds)
        while not self.finished.wait(pause):
            if self.has_begun:
                print(self.row.description, file=sys.stderr, flush=True)
                pause = LOG_SECONDS
