"""Scaled dot-product attention, which PyTorch runs as one fused operation, as products and a softmax."""

import math
from typing import NamedTuple

from canter.accel.graph import FUSED_ATTENTION, Shape, View
from canter.accel.lower.loops import Builder, UnsupportedError, lowers, positions
from canter.accel.lower.operations.products import multiply

# All scores are stored at once. For more, PyTorch's kernel is quicker, which works through them in blocks.
MAX_KEYS, MAX_SCORES = 512, 2**22


class _Heads(NamedTuple):
    """Writes products of [B, H, L, E] tensors. Heads of queries that share their keys become one longer head."""

    b: Builder
    key_heads: int  # In the whole batch.

    def stacked(self, x: View) -> View:
        copy = self.b.contiguous(x)
        return _reshaped(copy, (self.key_heads, x.numel // (self.key_heads * x.shape[-1]), x.shape[-1]))

    def product(self, left: View, right: View, shape: Shape) -> View:
        return _reshaped(multiply(self.b, left, right), shape)


def _reshaped(temporary: View, shape: Shape) -> View:
    return View.contiguous(temporary.buffer, shape)


def _transposed(x: View) -> View:
    return x.axes([0, 2, 1])


def _scores(
    heads: _Heads, queries: View, keys: View, shape: Shape, scale: float, mask: View | None, causal: bool
) -> View:
    if shape[-1] > MAX_KEYS or math.prod(shape) > MAX_SCORES:
        raise UnsupportedError
    b = heads.b
    scores = b.map("{0} * {1} + {2}", heads.product(queries, _transposed(keys), shape), scale, mask or 0)
    if causal:
        row, column = (positions(shape[-2:], [axis]) for axis in (0, 1))
        is_ahead = b.map("{1} > {0}", row, column, dtype=scores.dtype)
        scores = b.map("{1} != 0 ? -INFINITY : {0}", scores, is_ahead)
    return scores


def _scale(query: View, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


@lowers(FUSED_ATTENTION)
def attention(
    b: Builder,
    out: tuple[View, View],
    query: View,
    key: View,
    value: View,
    is_causal: bool,
    attn_mask: View | None,
    scale: float | None,
) -> None:
    """Where every score is masked, it gives zeros."""
    heads, shape = _Heads(b, math.prod(key.shape[:2])), (*query.shape[:3], key.shape[2])
    queries, keys, values = map(heads.stacked, (query, key, value))
    scores = _scores(heads, queries, keys, shape, _scale(query, scale), attn_mask, is_causal)
    peak = b.map("{0} == -INFINITY ? 0 : {0}", b.reduce("max", scores, [3]))
    weights = b.map("exp_({0} - {1})", scores, peak)
    total = b.map("{0} == 0 ? 1 : {0}", b.reduce("sum", weights, [3]))
    mixed = heads.product(_reshaped(weights, (*queries.shape[:2], shape[3])), values, out[0].shape)
    b.map("{0} / {1}", mixed, total, out=out[0])
    b.map("{0} + log_({1})", peak, total, out=out[1].unsqueeze(-1))


@lowers(f"{FUSED_ATTENTION}_backward")
def attention_backward(
    b: Builder,
    out: tuple[View, View, View],
    grad_out: View,
    query: View,
    key: View,
    value: View,
    logsumexp: View,
    is_causal: bool,
    attn_mask: View | None,
    scale: float | None,
) -> None:
    heads, shape, scale = _Heads(b, math.prod(key.shape[:2])), (*query.shape[:3], key.shape[2]), _scale(query, scale)
    gradient, queries, keys, values = map(heads.stacked, (grad_out, query, key, value))
    scores = _scores(heads, queries, keys, shape, scale, attn_mask, is_causal)
    weights = _reshaped(b.map("exp_({0} - {1})", scores, logsumexp.unsqueeze(-1)), (*queries.shape[:2], shape[3]))
    of_weights = multiply(b, gradient, _transposed(values))
    expected = b.reduce("sum", b.map("{0} * {1}", weights, of_weights), [2])
    of_scores = b.map("{0} * ({1} - {2}) * {3}", weights, of_weights, expected, scale)
    factors = (of_scores, keys), (_transposed(of_scores), queries), (_transposed(weights), gradient)
    for result, (left, right) in zip(out, factors, strict=True):
        b.copy(result, heads.product(left, right, result.shape))
