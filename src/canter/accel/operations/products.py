"""Matrix products."""

import torch

from canter.accel.graph import View
from canter.accel.loops import Builder
from canter.accel.operations.table import lowers
from canter.accel.products import Product

# Sizes in multiplications. Small and thin products are plain loops, which fuse with their neighbours.
SMALL_PRODUCT = 4096
THIN_SIDE = 2
LARGE_PRODUCT = 2**22  # From here on BLAS, which can use several threads, repays its set-up.


def _multiply(b: Builder, left: View, right: View, out: View | None = None) -> View:
    """[..., M, K] times [..., K, N], with at most one leading axis."""
    (m, k), n = left.shape[-2:], right.shape[-1]
    out = out or b.empty((*left.shape[:-1], n), left.dtype)
    if out.dtype != torch.float32 or m * n * k <= SMALL_PRODUCT or min(m, n, k) <= THIN_SIDE:
        terms = b.map("{0} * {1}", left.unsqueeze(-1), right.unsqueeze(-3))
        b.reduce("sum", terms, [terms.ndim - 2], out)
    elif out.strides[-2:] != (n, 1):
        b.copy(out, _multiply(b, left, right))
    else:
        is_large = m * n * k >= LARGE_PRODUCT
        if is_large:
            left, right = _for_blas(b, left), _for_blas(b, right)
        b.steps.append(Product(_batched(out), _batched(left), _batched(right), uses_blas=is_large))
    return out


def _batched(x: View) -> View:
    return x if x.ndim == 3 else x.unsqueeze(0)


def _for_blas(b: Builder, x: View) -> View:
    (rows, columns), (row_stride, column_stride) = x.shape[-2:], x.strides[-2:]
    fits = (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)
    return x if fits else b.copy(b.empty(x.shape, x.dtype), x)


@lowers("mm", "bmm")
def mm(b: Builder, out: View, x: View, mat2: View) -> None:
    _multiply(b, x, mat2, out)


@lowers("addmm")
def addmm(b: Builder, out: View, x: View, mat1: View, mat2: View, beta: float, alpha: float) -> None:
    # The bias is added afterwards, in the same loop as whatever activation follows.
    b.map("{1} * {0} + {3} * {2}" if beta else "{1} * {0}", _multiply(b, mat1, mat2), alpha, x, beta, out=out)


@lowers("baddbmm")
def baddbmm(b: Builder, out: View, x: View, batch1: View, batch2: View, beta: float, alpha: float) -> None:
    addmm(b, out, x, batch1, batch2, beta, alpha)


@lowers("mv")
def mv(b: Builder, out: View, x: View, vec: View) -> None:
    b.reduce("sum", b.map("{0} * {1}", x, vec), [1], out)


@lowers("dot")
def dot(b: Builder, out: View, x: View, tensor: View) -> None:
    b.reduce("sum", b.map("{0} * {1}", x, tensor), [0], out)
