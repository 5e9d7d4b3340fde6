"""The console: its signals, and printing that cannot fail though it is absent, closed, narrow or short of letters."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn, TextIO, TypeAlias, cast

DrawBar: TypeAlias = Callable[[int, str], None]
"""Is given how much is done, and the text to put beside the bar."""

# Ctrl-C, a scheduler's request and a terminal that closes. Each reaches every process of a job.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Keywords of `Popen` for a process that leads a group of its own, which the terminal's Ctrl-C does not reach.
DEAF_TO_CTRL_C: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DEAF_TO_CTRL_C = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

_BAR_COLUMNS, _TEXT_COLUMNS = 24, 64


def say(text: object) -> None:
    """Prints progress or advice, on the error stream."""
    _Forgiving(sys.stderr).write(f"{text}\n")


def show(text: object) -> None:
    """Prints a result, on the output stream."""
    _Forgiving(sys.stdout).write(f"{text}\n")


def command_line(words: Sequence[str], system: str = sys.platform) -> str:
    """For the user to paste. cmd.exe keeps single quotes, and it and PowerShell both take double ones."""
    if system != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w./:\\=-]+", word) else f'"{word}"' for word in words)


@contextmanager
def progress_bar(total: int) -> Iterator[DrawBar | None]:
    """Gives None unless the error stream is a terminal with room for a bar. Plain lines serve better there."""
    stream = _Forgiving(sys.stderr)
    if not stream.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(file=cast(TextIO, stream))
    if console.width <= _TEXT_COLUMNS or console.is_dumb_terminal:
        yield None
        return
    columns = (
        BarColumn(min(_BAR_COLUMNS, console.width - _TEXT_COLUMNS)),
        TextColumn("{task.description}", markup=False),
    )
    # Drawn only when asked: a thread of its own would contend with training for the interpreter.
    with Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=_Forgiving(sys.stdout).isatty()
    ) as bar:
        task = bar.add_task("starting", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)


@contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """The program's own handler hears a first Ctrl-C at the end of the block, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[tuple[int, Any]] = []

    def release() -> None:
        signal.signal(signal.SIGINT, handler)
        while held:
            handler(*held.pop())

    def hold(number: int, frame: Any) -> None:
        held.append((number, frame))
        if len(held) > 1:
            release()

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        release()


def discard_output(stream: TextIO) -> None:
    """For a pipe that nobody reads. Python flushes it once more as it exits, and would turn that into a failure."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


class _Forgiving:
    """A stream that escapes the characters which it lacks, and drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except BrokenPipeError:
                discard_output(self._stream)

    def flush(self) -> None:
        """Each write has been flushed."""

    def isatty(self) -> bool:
        with suppress(AttributeError, OSError, ValueError):
            return bool(self._stream.isatty())
        return False

    def fileno(self) -> int:
        return int(self._stream.fileno())


def _fill_closed_descriptors() -> None:
    """Otherwise a run's files take the numbers of closed standard streams, and get whatever a library prints."""
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


_fill_closed_descriptors()


class AbandonedError(Exception):
    """A signal came during an evaluation or a wait for a late reward, which is then still due when the run goes on."""


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can hear signals. One that the user's program ignores stays ignored."""
        heard = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        numbers = [number for number in heard if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def give_way(self) -> None:
        """For long work that can be done again later."""
        if self.signal is not None:
            raise AbandonedError

    def leave(self) -> NoReturn:
        """Ends the program as the signal would have, so that a loop over runs does not go on to the next."""
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + (self.signal or signal.SIGTERM))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
