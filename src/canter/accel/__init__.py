"""Makes any module's `@tensor_only` methods fast: trace, check, lower, build."""

from canter.accel.accelerator import Accelerator, Compiled, Fallback
from canter.accel.build import find_compiler

__all__ = ["Accelerator", "Compiled", "Fallback", "find_compiler"]
