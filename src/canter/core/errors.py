"""Errors that the user can mend, and the helpers that word them."""

import difflib
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable
from itertools import islice

from canter.core.console import say

_MOST_LINES_SHOWN = 3  # Of the user's code, for each error.


class CanterError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's own lines and the message, without the way through the libraries."""
        cause = self.__cause__
        of_cause = _users_lines(cause) if cause else []
        lines = [*_users_lines(self), *of_cause, *traceback.format_exception_only(cause) * bool(of_cause)]
        notes = getattr(self, "__notes__", ())
        return [*(line.rstrip() for line in lines), f"{type(self).__name__}: {self}", *notes]


class SettingError(CanterError, ValueError):
    """A setting, a name or a settings file is wrong."""


class EnvError(CanterError):
    """An environment cannot be built, or gave data that cannot be learned from."""


class DataError(CanterError):
    """Logged data are malformed, or cannot answer what is asked of them."""


class RunError(CanterError):
    """A run cannot start or go on."""


class DivergedError(RunError):
    """A loss or a weight is no longer finite."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class FormatError(CanterError):
    """A stored file is damaged, is not Canter's, or comes from a newer release."""


class CanterWarning(UserWarning):
    """Canter goes on, but not quite as the user might expect."""


def _users_lines(error: BaseException) -> list[str]:
    from canter.core.inspection import is_users_file  # It imports NumPy, which the command line's help does without.

    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users_file(frame.filename) and frame.filename != "<string>"]
    # A cell's name is that of a file which does not exist.
    return [
        f"{frame.filename if os.path.exists(frame.filename) else 'Cell'}, line {frame.lineno}: {frame.line}"
        for frame in own[-_MOST_LINES_SHOWN:]
    ]


def warn(message: str) -> None:
    try:
        warnings.warn(message, CanterWarning, stacklevel=2)
    except ValueError:  # The error stream is closed, or lacks one of the characters.
        say(f"CanterWarning: {message}")


def join_names(names: Collection[str], most: int = 4) -> str:
    """As in "a, b and c". More than `most` end as in "and 2 others"."""
    shown = list(names) if len(names) <= most else [*islice(names, most - 1), f"{len(names) - most + 1:,} others"]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def why_left_out(extra: str, python: tuple[int, int], system: str, machine: str) -> str:
    """The reason for a marker in pyproject.toml, with a remedy. Empty where the extra can be had."""
    if extra in ("dm-control", "flatland") and python >= (3, 13):
        needed = "dm_control needs labmaze" if extra == "dm-control" else "Flatland needs NumPy 1"
        return f"{needed}, which has no wheel for Python 3.13 or later. Use Python 3.11 or 3.12."
    if extra == "box2d" and (python >= (3, 14) or (system == "linux" and machine != "x86_64")):
        place = "Python 3.14 or later" if python >= (3, 14) else f"Linux on {machine}"
        return (
            f"Box2D has no wheel for {place}. With a C++ compiler, build it: pip install swig && pip install box2d-py"
        )
    return ""


def missing_extra(extra: str, purpose: str) -> CanterError:
    if reason := why_left_out(extra, sys.version_info[:2], sys.platform, platform.machine()):
        return CanterError(f"{purpose} needs Canter's {extra!r} extra, which is left out here: {reason}")
    return CanterError(
        f"{purpose} needs Canter's {extra!r} extra (canter[{extra}]). "
        f'Install it from the folder of Canter\'s source: pip install ".[{extra}]"'
    )
