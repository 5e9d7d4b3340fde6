"""The error for a wrong call that an agent's own code made to its replay."""

import traceback

from canter.core.errors import SettingError
from canter.core.inspection import is_users_file


def misuse(method: str, fault: str) -> SettingError:
    """It names the user's line, since the command line shows no traceback."""
    frames = (frame for frame in reversed(traceback.extract_stack()) if is_users_file(frame.filename))
    place = next((f", called at {frame.filename}:{frame.lineno}," for frame in frames), "")
    return SettingError(f"replay.{method}{place} {fault}")
