"""Actions drawn at random, within bounds and masks."""

import numpy as np

from canter.core.arrival import Array
from canter.core.spaces import Spaces


def random_parts(spaces: Spaces, generator: np.random.Generator, mask: Array | None = None) -> dict[str, Array]:
    """One action as parts [1, ...]: uniform between bounds, and of about unit size where one is missing."""
    parts = {}
    offset = 0
    for part in spaces.parts:
        if part.kind == "number":
            values = _numbers(np.array(part.low), np.array(part.high), generator)
        elif mask is None:
            values = np.add(part.starts, generator.integers(part.sizes))
        else:
            values = np.array(part.starts)
            for position, size in enumerate(part.sizes):
                legal = np.flatnonzero(mask[offset : offset + size])
                values[position] += legal[generator.integers(len(legal))]
                offset += size
        parts[part.name] = values.astype(part.dtype).reshape(1, *part.shape)
    return parts


def _numbers(low: Array, high: Array, generator: np.random.Generator) -> Array:
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    if has_low.all() and has_high.all():
        return low + (high - low) * generator.random(len(low))
    normal = generator.standard_normal(len(low))
    bottom = np.where(has_low, low, np.where(has_high, high - abs(normal), normal))
    top = np.where(has_high, high, np.where(has_low, low + abs(normal), normal))
    values: Array = bottom + (top - bottom) * generator.random(len(low))
    return values
