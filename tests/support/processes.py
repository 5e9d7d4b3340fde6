"""Real processes that start at once, because they are forked from a server that has already imported PyTorch."""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import cloudpickle
from curves import blank_curves

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["canter.training.train", "pandas", "matplotlib.figure", "scipy.stats", "pytest"])
_HUNG_SECONDS = 300


class Ended(NamedTuple):
    status: int  # Minus the signal's number, if one killed it.
    output: str


def in_process(function):
    """Calls a local function or a lambda in a new process that leads its own group."""
    with tempfile.NamedTemporaryFile() as log:
        process = _CONTEXT.Process(target=_call, args=(cloudpickle.dumps(function), log.name))
        process.start()
        process.join(_HUNG_SECONDS)
        process.kill()
        return Ended(process.exitcode, Path(log.name).read_text())


def _call(pickled, log):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    try:
        with blank_curves():
            cloudpickle.loads(pickled)()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
