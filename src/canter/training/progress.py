"""What a run says while it trains: a bar on a terminal or plain lines elsewhere, and lines in its text log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from canter.training.evaluating.evaluation import show_return

if TYPE_CHECKING:
    import rich.progress

_LINE_EVERY_SECONDS = 10.0
_ENTRY_EVERY_SECONDS = 60.0
_FIRST_LINE_SECONDS = 3.0
_LEAST_RATE_SECONDS = 0.5  # Over less than this, a rate means nothing.
_RATE_SECONDS = 20.0  # The rate is measured over about this long, so that a warm-up soon drops out of it.


class Progress:
    def __init__(
        self, budget: int, shown: bool, compiling_seconds: Callable[[], float], log: Callable[[str], None] | None = None
    ) -> None:
        self.budget, self.shown, self._compiling_seconds, self._log = budget, shown, compiling_seconds, log
        self._bar: rich.progress.Progress | None = None
        self._marks: list[tuple[float, int]] = []
        self._next_line_at = self._next_entry_at = 0.0

    def say(self, text: str) -> None:
        if self.shown:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not (self.shown and sys.stderr.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(bar_width=24), TextColumn("{task.description}", markup=False)
        # Drawn only from `update`: a thread of its own would contend with training for the interpreter.
        with Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        ) as self._bar:
            self._bar.add_task("starting", total=self.budget)
            yield

    def update(self, step: int, recent_return: float | None, last: bool = False) -> None:
        now = time.monotonic() - self._compiling_seconds()  # Compiling happens once, and says nothing of the rest.
        if not self._marks:
            self._next_line_at = self._next_entry_at = now + _FIRST_LINE_SECONDS
        self._marks = [mark for mark in self._marks[:-1] if now - mark[0] < _RATE_SECONDS] + self._marks[-1:]
        self._marks.append((now, step))
        since, from_step = self._marks[0]
        if step == from_step or (now - since < _LEAST_RATE_SECONDS and not last):
            return
        rate = (step - from_step) / max(now - since, 1e-9)
        left = timedelta(seconds=round(max(0, self.budget - step) / rate))
        score = "-" if recent_return is None else show_return(recent_return)
        text = f"{step:,}/{self.budget:,} steps  return {score}  {rate:,.0f} steps/s  {left} left"
        if self._log and (last or now >= self._next_entry_at):
            self._next_entry_at = now + _ENTRY_EVERY_SECONDS
            self._log(text)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=text, refresh=True)
        elif last or now >= self._next_line_at:
            self._next_line_at = now + _LINE_EVERY_SECONDS
            self.say(text)
