"""For tests of several processes. It imports nothing heavy, so their workers can use it too."""

import time

import psutil

_HUNG_SECONDS = 300


def wait_until(condition):
    deadline = time.monotonic() + _HUNG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
