"""One seed, many independent streams."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose, below 2**31 because some simulators take no more."""
    return _digest(seed, purpose) % 2**31


def derive_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(_digest(seed, purpose))


def _digest(seed: int, purpose: tuple[str | int, ...]) -> int:
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")
