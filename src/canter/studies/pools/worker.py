"""What a pool's process does: reads calls from its input, and writes a reply to each.

The end of that input, whether the pool closed it or died, makes a run save itself and the process leave.
"""

import atexit
import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
from typing import BinaryIO

import psutil

from canter.studies.pools.calls import TERMINATED, PackedCall

GRACE_SECONDS = 60.0  # For a run to save itself.
_IDLE_SECONDS = 120.0  # On a cluster, nothing else tells an idle process that the user's program was killed.


def serve() -> None:
    calls, replies = _detach_pipes()
    inbox: queue.SimpleQueue[PackedCall] = queue.SimpleQueue()
    atexit.register(gc.freeze)  # Collecting PyTorch's modules would keep the pool waiting for a second.
    atexit.register(_kill_children)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # A run that is training hears it first.
    threading.Thread(target=_listen, args=(calls, inbox), daemon=True).start()
    with contextlib.suppress(queue.Empty, BrokenPipeError):
        while True:
            replies.write(pickle.dumps(inbox.get(timeout=_IDLE_SECONDS).run()))
            replies.flush()


def _detach_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Puts the pipes out of the reach of the user's code, whose output goes to the error stream."""
    inward, outward, nothing = os.dup(0), os.dup(1), os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # A fork that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, outward))
    return os.fdopen(inward, "rb", closefd=False), os.fdopen(outward, "wb", closefd=False)


def _listen(calls: BinaryIO, inbox: queue.SimpleQueue[PackedCall]) -> None:
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put(pickle.load(calls))
    finally:
        this = psutil.Process()
        this.terminate()
        time.sleep(GRACE_SECONDS)
        _kill_children()
        this.kill()


def _kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
