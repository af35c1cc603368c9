"""Shows the progress of a sweep on standard error."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 5.0


class SweepProgress:
    """A progress bar on a terminal, which disappears at the end of the `with` block.

    If standard error is not a terminal, a plain line is written at the start of each run, and every
    few seconds during a run.
    """

    def __init__(self, runs: int, requests_per_run: int) -> None:
        self._runs = runs
        self._requests_per_run = requests_per_run
        self._requests_done = 0
        self._next_update = 0.0
        console = Console(stderr=True, force_terminal=sys.stderr.isatty())
        self._shows_bar = console.is_interactive
        # On a narrow terminal the text is wrapped, and not cut off.
        text = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
        self._bar = Progress(
            text,
            BarColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=runs * requests_per_run)

    def __enter__(self) -> "SweepProgress":
        if self._shows_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shows_bar:
            self._bar.stop()

    def advance(self, policy: str) -> None:
        """Count one ended request of the run that uses `policy`."""
        run, request = divmod(self._requests_done, self._requests_per_run)
        self._requests_done += 1
        now = time.monotonic()
        if request > 0 and now < self._next_update:
            return
        line = f"Run {run + 1} of {self._runs}, {policy}: {request / self._requests_per_run:.0%}"
        if self._shows_bar:
            self._next_update = now + _TERMINAL_SECONDS
            self._bar.update(
                self._task, description=line, completed=self._requests_done, refresh=True
            )
        else:
            self._next_update = now + _LOG_SECONDS
            print(line, file=sys.stderr, flush=True)
