"""Busy-waiting, for as long as that pays. Waking a process takes tens of microseconds."""

import functools
import os
import select
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

_SPIN_SECONDS = 5e-4  # Longer than acting takes, and shorter than a round of updates.
_DISPLACED_SECONDS = 2e-4  # A turn that took this long gave the core to another process.
_DISPLACED_MISSES, _MOST_MISSES = 3, 10


class Spinner:
    """Spins with exponential backoff: each spin in vain doubles the number of waits that go straight to sleep.

    Losing the core to another process counts as several such misses.
    """

    def __init__(self, has_come: Callable[[], object]) -> None:
        self._has_come = has_come
        self._misses = self._skips = 0

    def catches(self) -> bool:
        """Whether it came soon. If not, the caller sleeps until it does."""
        has_come = self._has_come
        if has_come():
            return True
        if sys.platform == "win32":  # It has no way to offer the core to others.
            return False
        if self._skips:
            self._skips -= 1
            return False
        began = now = perf_counter()
        while now - began < _SPIN_SECONDS:
            os.sched_yield()
            before, now = now, perf_counter()
            if now - before > _DISPLACED_SECONDS:
                return self._miss(_DISPLACED_MISSES)
            if has_come():
                self._misses -= self._misses > 0
                return True
        return self._miss(1)

    def _miss(self, count: int) -> bool:
        self._misses = min(self._misses + count, _MOST_MISSES)
        self._skips = 2 ** (self._misses - 1) - 1
        return False


def message_spinner(connection: Any) -> Spinner | None:
    """Catches a message, or the connection's end. The connection's own `poll` takes ten times as long."""
    if sys.platform == "win32":
        return None
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return Spinner(functools.partial(poller.poll, 0))
