"""Catches the side effects of environments that `env_workers="auto"` has moved to a worker.

The user did not ask for that worker, so a step that prints, warns or writes there is taken again in their own process.
"""

import io
import os
import sys
import warnings
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_HARMLESS = {"os.listdir", "os.scandir", "os.walk", "os.kill", "os.killpg"}  # The last two are how a worker leaves.
_OUTSIDE = ("os.", "socket.", "subprocess.", "shutil.", "tempfile.", "sqlite3.", "mmap.", "builtins.input")


class Confinement(io.TextIOBase):
    """Takes over this process's output and warnings for good. It guards against accidents, and not against malice."""

    def __init__(self) -> None:
        self.has_spoken = False  # Something was printed or warned of, and nobody saw it.
        self.was_stopped = False  # A side effect was refused, even if the code has caught the error.
        sys.stdout = sys.stderr = self
        warnings.simplefilter("always")

    def write(self, text: str) -> int:
        self.has_spoken = True
        return len(text)

    def forbid_side_effects(self) -> None:
        """From now on, writing a file, opening a socket or starting a process fails before it has any effect."""
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITING) or (event.startswith(_OUTSIDE) and event not in _HARMLESS):
            self.was_stopped = True
            raise PermissionError(f"{event} is left to the run's own process.")
