"""A compiled call that needs neither its module nor PyTorch. It travels to workers, and is never stored."""

import ctypes
import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from canter.core.arrays import Array

_ALIGNMENT = 64  # As PyTorch's memory has.


@dataclass(frozen=True)
class NativeCall:
    """The addresses in it are those of the process that compiled it, and serve only as names."""

    schedule: list[int]  # See `run_schedule` in `accel/cpu/prelude.h`.
    kernels: dict[int, tuple[bytes, str]]  # By address: a shared library, and the function's name in it.
    memory: list[tuple[int, bytes]]  # For each base pointer, its address and a copy of what lay there.

    def bind(self, arrays: Mapping[int, Array]) -> Callable[[], None]:
        """A function that makes the call: on these arrays in place of the memory at their keys, and else on copies."""
        found = {old: _address(_load(library)[name]) for old, (library, name) in self.kernels.items()}
        schedule = (ctypes.c_int64 * len(self.schedule))(*(found.get(word, word) for word in self.schedule))
        memory = [arrays[address] if address in arrays else _aligned(contents) for address, contents in self.memory]
        bases = (ctypes.c_void_p * len(memory))(*(each.ctypes.data for each in memory))
        run = _load(next(iter(self.kernels.values()))[0]).run  # Every library has it.

        def call(alive: object = memory) -> None:
            if run(schedule, bases):
                raise ArithmeticError('Compiled code met a bad index or divisor. Run with compile="off" to see where.')

        return call


@functools.cache
def _load(library: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "kernels.so")).write_bytes(library)
        return ctypes.CDLL(str(path))


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _aligned(contents: bytes) -> Array:
    padded = np.zeros(len(contents) + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    (copy := padded[start : start + len(contents)])[:] = np.frombuffer(contents, np.uint8)
    return copy
