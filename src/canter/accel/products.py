"""The step that multiplies matrices, and how it calls the kernel in `products.h`."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from canter.accel.graph import Buffer, View

AXES = 3  # As in `products.h`.
THREADED_PRODUCT = 2**20  # The multiplications from which a second thread pays off.
THREADS = Buffer(0, 0, torch.int32)  # Stands for the run's count of threads among a kernel's operands.
MULTIPLY, MULTIPLY_PAIRS = "multiply", "multiply_pairs"  # In `products.h`.


def suits_large_products() -> bool:
    """Whether the kernel has AVX, which it was tuned for, and threads. Elsewhere PyTorch does better."""
    return os.name == "posix" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@dataclass(frozen=True, eq=False)
class Product:
    """`out[i, rows, column] = sum(left[i, rows, terms] * right[i, terms, column])` over the terms, in float32.

    Rows and terms each have up to three axes, so a convolution is a product whose `left` is a view of overlapping
    windows. The columns of `out` lie side by side; every other stride is free.
    """

    out: View
    left: View
    right: View
    adds: bool = False  # To what `out` holds. Its elements may then overlap, except along the first axis of the rows.
    paired: bool = False  # Each element of the factors is two terms in bfloat16.

    @property
    def reads(self) -> set[Buffer]:
        return {self.left.buffer, self.right.buffer, *([self.out.buffer] if self.adds else [])}

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def multiplications(self) -> int:
        return self.out.numel * math.prod(self.right.shape[1:-1])

    def kernel_fields(self, home: Callable[[Buffer], Buffer]) -> tuple[str, list[tuple[Buffer, int]], tuple[int, ...]]:
        """Its `Kernel`'s source, operands and numbers. All products share a kernel, told its sizes and strides."""
        out, left, right = views = self.out, self.left, self.right
        operands = [(THREADS, 0), *((home(view.buffer), view.offset) for view in views)]
        batch = out.shape[0], *(view.strides[0] for view in views)
        rows = _axes(out.shape[1:-1], out.strides[1:-1], left.strides[1 : out.ndim - 1])
        terms = _axes(right.shape[1:-1], left.strides[out.ndim - 1 :], right.strides[1:-1])
        columns = out.shape[-1], right.strides[-1]
        options = self.adds, self.multiplications >= THREADED_PRODUCT, self.paired
        return MULTIPLY, operands, (*batch, *rows, *terms, *columns, *options)


def _axes(sizes: Sequence[int], one: Sequence[int], other: Sequence[int]) -> list[int]:
    axes = [(1, 0, 0)] * (AXES - len(sizes)) + list(zip(sizes, one, other, strict=True))
    return [number for axis in axes for number in axis]
