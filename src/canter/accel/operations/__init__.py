"""The table of operations that become C. Any other is left to PyTorch."""

from canter.accel.operations import convolutions, copies, indexing, pointwise, products, reductions  # noqa: F401
from canter.accel.operations.table import RULES

__all__ = ["RULES"]
