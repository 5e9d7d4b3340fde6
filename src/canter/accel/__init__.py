"""Makes any module's `@tensor_only` methods fast: trace, check, lower, build."""

from canter.accel.accelerator import Accelerator
from canter.accel.build import find_compiler

__all__ = ["Accelerator", "find_compiler"]
