"""One seed, many independent streams: derived seeds, and private states for the global generators.

PyTorch is never imported here, since code that uses its generator has done so.
"""

import ctypes
import hashlib
import random
import struct
import sys
from typing import Any, TypeAlias

import numpy as np

_State: TypeAlias = tuple[bytes, float | None, Any, bytes, Any]


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose, below 2**31 because some simulators take no more."""
    return _digest(seed, purpose) % 2**31


def derive_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(_digest(seed, purpose))


def _digest(seed: int, purpose: tuple[str | int, ...]) -> int:
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def _memory_of(holder: object, known: bytes) -> memoryview:
    """The part of an object that holds these bytes, which are plain numbers. Nothing else of it is ever written."""
    whole = (ctypes.c_char * type(holder).__basicsize__).from_address(id(holder))
    if whole.raw.count(known) != 1:
        raise ImportError(f"Canter cannot find the state of a {type(holder).__name__} in this Python or NumPy.")
    start = whole.raw.index(known)
    return memoryview(whole).cast("B")[start : start + len(known)]


def _pythons_words() -> memoryview:
    *words, position = random.getstate()[1]
    return _memory_of(_PYTHON, struct.pack(f"i{len(words)}I", position, *words))


def _numpys_spare_normal() -> memoryview:
    """Normal numbers are drawn in pairs. The second waits outside the bit generator, behind a flag."""
    state: Any = np.random.get_state(legacy=False)
    np.random.set_state(state | {"has_gauss": 1, "gauss": np.pi})
    try:
        return _memory_of(_NUMPY, struct.pack("id", 1, np.pi))
    finally:
        np.random.set_state(state)


_PYTHON, _NUMPY = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
_WORDS, _SPARE_NORMAL = _pythons_words(), _numpys_spare_normal()
_get_bits, _set_bits = np.random.get_bit_generator, np.random.set_bit_generator  # type: ignore[attr-defined]


class GlobalGenerators:
    """Inside `with`, the generators of `random`, NumPy and PyTorch have this object's state, and afterwards their own.

    They may be swapped at every step, and the official ways to get and set the states of the first two take 60
    microseconds. So Python's is copied where it lies, and NumPy is handed another bit generator.
    """

    def __init__(self, seed: int) -> None:
        self._state: _State = (_WORDS.tobytes(), None, np.random.MT19937(0), bytes(len(_SPARE_NORMAL)), None)
        with self:
            seed_global_generators(seed)

    def swap(self, *exception: object) -> None:
        words, spare, bits, numpys_spare, torchs = self._state
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        self._state = (
            _WORDS.tobytes(),
            _PYTHON.gauss_next,
            _get_bits(),
            _SPARE_NORMAL.tobytes(),
            generator and generator.get_state(),
        )
        _set_bits(bits)
        _WORDS[:], _PYTHON.gauss_next, _SPARE_NORMAL[:] = words, spare, numpys_spare
        if generator and torchs is not None:
            generator.set_state(torchs)

    __enter__ = __exit__ = swap

    @property
    def of_torch(self) -> Any:
        """None in a process that has not imported PyTorch."""
        return self._state[4]

    def position(self) -> Any:
        """Tells two states apart, outside `with`. PyTorch's is left out, since only some processes have imported it."""
        return self._state[0], self._state[2].state


def is_global_generator(value: object) -> bool:
    return value is _PYTHON or value is _NUMPY


def seed_global_generators(seed: int) -> None:
    """`seed` is below 2**31. NumPy gets another, since it would make the same bits of it as PyTorch."""
    random.seed(seed)
    np.random.seed(seed + 2**31)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
