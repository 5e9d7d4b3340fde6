"""What happens inside a worker: it answers calls, one at a time, until it is told to stop or its parent has gone."""

import atexit
import gc
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from types import FrameType
from typing import Any, TypeAlias

import psutil

from canter.core.console import STOP_SIGNALS
from canter.core.marks import active_engine
from canter.workers.pickling import pack_error
from canter.workers.spinning import message_spinner

Message: TypeAlias = tuple[Any, ...]  # The name of one of a service's methods, and its arguments.

STOP = None  # The message that ends a worker, and the only one that may be sent while it is busy.
TERMINATED = 128 + signal.SIGTERM  # The exit code of a worker whose call was stopped.
SAVING_SECONDS = 60.0  # For a run to save itself.

_LEAVING_SECONDS = 2.0
_IDLE_SECONDS = 120.0  # On a cluster, nothing else tells an idle worker that the user's program was killed.
_WATCH_EVERY_SECONDS = 0.1
_INTERRUPT = signal.SIGINT if sys.platform == "win32" else signal.SIGTERM  # One that wakes a sleeping main thread.


class Service:
    """What a worker does. It is pickled to the worker, which then calls its methods on request.

    One that `trains` has runs of its own, which hear a scheduler's SIGTERM and need time to save themselves. Any other
    serves its parent's run, and ignores the signals that a whole job gets, since that run needs it until it has saved.
    """

    trains = False
    spins = False  # Its calls are short and follow each other closely, so neither side sleeps at once.
    tidies_up = False  # Its `close` ends the processes that it started. Otherwise they are killed as it leaves.
    descriptors: Sequence[int] = ()  # Of open files, which the worker gets under the same numbers.

    @property
    def grace_seconds(self) -> float:
        """How long a call has to end, once it is interrupted."""
        return SAVING_SECONDS if self.trains else _LEAVING_SECONDS

    def note_long_call(self, frame: FrameType) -> None:
        """Called repeatedly from another thread while a call goes on, with the frame that the call has reached."""

    def close(self) -> None:
        """The last thing that the worker does, unless it is killed."""


def serve() -> None:
    handle = int(sys.argv.pop())  # The user's code may parse the arguments.
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        connection = multiprocessing.connection.PipeConnection(handle)
    else:
        os.set_inheritable(handle, False)
        connection = multiprocessing.connection.Connection(handle)
    try:
        service: Service = connection.recv()
    except (EOFError, OSError):  # The parent has gone.
        return
    for descriptor in service.descriptors:
        os.set_inheritable(descriptor, False)
    if not service.tidies_up:
        atexit.register(gc.freeze)  # Collecting PyTorch's modules would keep the parent waiting for a second.
        atexit.register(kill_children, os.getpid())
    active_engine.set(None)  # It is part of a run, in which no policy may begin to compile itself midway.
    with closing(service), suppress(EOFError, ConnectionError):
        _Server(connection, service).run()


class _Server:
    """The main thread reads and answers the calls itself, since handing them over would slow every step."""

    def __init__(self, connection: Any, service: Service) -> None:
        self._connection, self._service, self._parent = connection, service, os.getppid()
        self._call: Message | None = None  # The one in progress.
        self._is_stopping = False

    def run(self) -> None:
        connection, trains = self._connection, self._service.trains
        for number in [_INTERRUPT] if trains else STOP_SIGNALS:
            signal.signal(number, self._on_signal)  # A run that is training puts its own handler in front.
        threading.Thread(target=self._watch, daemon=True).start()
        spinner = message_spinner(connection) if self._service.spins else None
        while (not trains or connection.poll(_IDLE_SECONDS)) and (call := connection.recv()) is not STOP:
            connection.send_bytes(pickle.dumps(self._answer(call)))
            if spinner:
                spinner.catches()

    def _answer(self, call: Message) -> tuple[bool, Any]:
        """Whether it succeeded, and its value or its error."""
        try:
            self._call = call
            if not self._is_stopping:
                return True, getattr(self._service, call[0])(*call[1:])
        except BaseException as error:
            if not self._is_stopping:
                if self._service.trains and not isinstance(error, Exception):
                    raise
                return False, pack_error(error)
        finally:
            self._call = None
        sys.exit(TERMINATED)

    def _on_signal(self, number: int, frame: object) -> None:
        leaves = self._call is not None if self._is_stopping else self._service.trains
        if leaves:
            sys.exit(TERMINATED)

    def _watch(self) -> None:
        """The watchdog. An idle worker finds the stop, or the end of its connection, without it."""
        while os.getppid() == self._parent and not self._is_told_to_stop():
            call = self._call
            time.sleep(_WATCH_EVERY_SECONDS)
            if call is not None and call is self._call:
                self._service.note_long_call(sys._current_frames()[threading.main_thread().ident or 0])
        self._is_stopping = True
        if self._call:
            _interrupt_main_thread()
        time.sleep(self._service.grace_seconds)
        kill_children(os.getpid())
        kill_group(os.getpid())
        os._exit(TERMINATED)

    def _is_told_to_stop(self) -> bool:
        """Whatever arrives during a call is the stop, or the end of the connection."""
        call = self._call
        try:
            return call is not None and self._connection.poll() and call is self._call
        except OSError:
            return True


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        signal.raise_signal(_INTERRUPT)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)


def kill_children(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def kill_group(pid: int) -> None:
    """A worker leads a group of its own, which holds what it started even after that has lost its parent."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
