"""Actions drawn at random, within bounds and masks."""

from typing import Any

import numpy as np
from gymnasium import Space

from canter.core.arrays import Array
from canter.core.seeds import derive_generator
from canter.core.spaces import Spaces
from canter.envs.codec.codec import Codec


class RandomPolicy:
    """Unlike `action_space.sample()`, it has a generator of its own and takes masks in any of their forms."""

    def __init__(self, action_space: Space[Any], seed: int) -> None:
        self._codec = Codec.of_actions(action_space)
        self._generator = derive_generator(seed, "random policy")

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        codec = self._codec
        mask = codec.mask_in(obs) if mask is None else mask
        flags = codec.encode_mask(mask) if codec.masked and mask is not None else None
        return codec.decode(random_parts(codec.spaces, self._generator, flags), 0)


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
    if not (has_low.all() and has_high.all()):
        normal = generator.standard_normal(len(low))
        low = np.where(has_low, low, np.where(has_high, high - abs(normal), normal))
        high = np.where(has_high, high, np.where(has_low, low + abs(normal), normal))
    values: Array = low + (high - low) * generator.random(len(low))
    return values
