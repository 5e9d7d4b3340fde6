"""Makes any module's `@tensor_only` methods fast: trace, check, lower, build."""

from canter.accel.accelerator import Accelerator

__all__ = ["Accelerator"]
