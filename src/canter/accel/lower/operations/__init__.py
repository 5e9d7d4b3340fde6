"""The table of operations that become C. Any other is left to PyTorch."""

from canter.accel.lower.loops import RULES
from canter.accel.lower.operations import attention, images, indexing, norms, pointwise, pooling, products, reductions  # noqa: F401

__all__ = ["RULES"]
