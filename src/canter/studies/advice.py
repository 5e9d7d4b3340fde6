"""Keeps `train`'s advice on a single run out of a study's output, since the study says how to go on with them all."""

import re
import sys
from contextlib import AbstractContextManager, redirect_stderr
from typing import Any

_ADVICE = re.compile(r"Saved at step [\d,]+\. To continue: |.* is already finished, at [\d,]+ steps\. ")


def without_advice() -> AbstractContextManager[Any]:
    stream: Any = _Filter(sys.stderr)
    return redirect_stderr(stream)


class _Filter:
    """What the user's code prints passes as it comes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._dropped = stream, False

    def write(self, text: str) -> int:
        is_its_end = self._dropped and text == "\n"  # `print` writes that by itself.
        self._dropped = bool(_ADVICE.match(text))
        if not (self._dropped or is_its_end):
            self._stream.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
