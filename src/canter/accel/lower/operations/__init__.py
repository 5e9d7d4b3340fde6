"""The table of operations that become C. Any other is left to PyTorch, and named by `Accelerator.report`.

An element-wise operation is one line of C in `pointwise.ARITHMETIC`, under ATen's name. Any other is a `loops.Rule`,
marked with `@lowers`, which raises `UnsupportedError` to leave a case to PyTorch. If PyTorch's own decomposition is
quick enough, its name in `decompositions.DECOMPOSED` will do. Each needs a case in `GROUPS`, in
`tests/accel/lower/test_operations.py`, which tries it on random shapes, strides, dtypes, ties, NaN and infinity.

`reductions.softmax` is a short rule to copy: it writes one small loop after another, and leaves fusing to `fusion`.
"""

from canter.accel.lower.loops import RULES
from canter.accel.lower.operations import attention, images, indexing, norms, pointwise, pooling, products, reductions  # noqa: F401

__all__ = ["RULES"]
