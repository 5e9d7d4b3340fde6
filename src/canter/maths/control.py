"""The controller behind a Lagrange multiplier (Stooke, Achiam and Abbeel 2020)."""

import math
from dataclasses import dataclass


@dataclass(kw_only=True)
class PID:
    """With only an integral gain, it is plain dual ascent. Neither its integral nor its output leaves [0, `most`]."""

    proportional: float
    integral: float
    derivative: float = 0.0  # Acts only while the error rises.
    most: float = math.inf
    sum: float = 0.0
    last_error: float | None = None

    def step(self, error: float) -> float:
        """From a cost less its limit, the multiplier."""
        rise = 0.0 if self.last_error is None else max(0.0, error - self.last_error)
        self.sum, self.last_error = self._bounded(self.sum + self.integral * error), error
        return self._bounded(self.proportional * error + self.sum + self.derivative * rise)

    def _bounded(self, value: float) -> float:
        return min(max(0.0, value), self.most)
