"""The step that multiplies matrices, and how it calls the kernels in `products.h`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from canter.accel.graph import Buffer, View

SGEMM = Buffer(0, 0, torch.uint8)  # Stands for the address of BLAS's function among a kernel's operands.


@dataclass(frozen=True, eq=False)
class Product:
    """`out[i] = left[i] @ right[i]`, in float32."""

    out: View
    left: View
    right: View
    uses_blas: bool

    @property
    def reads(self) -> set[Buffer]:
        return {self.left.buffer, self.right.buffer}

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    def call(self, home: Callable[[Buffer], Buffer]) -> tuple[str, list[tuple[Buffer, int]], tuple[int, ...]]:
        """The fields of its `Kernel`. All products share two, and pass their sizes and strides as numbers."""
        views = self.out, self.left, self.right
        operands = [(home(view.buffer), view.offset) for view in views]
        numbers = (*self.out.shape, self.left.shape[2], *(stride for view in views for stride in view.strides))
        if self.uses_blas:
            source = "(void *f, void *c, void *a, void *b, const void *p){ multiply_by_blas(f, c, a, b, p); return 0; }"
            return source, [(SGEMM, 0), *operands], numbers
        return "(void *c, void *a, void *b, const void *p) { multiply(c, a, b, p); return 0; }", operands, numbers
