"""Arrays that processes share. The system frees them when the last of those goes, however it goes."""

import math
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from canter.core.arrays import Array

Built = TypeVar("Built")

_ALIGNMENT = 64  # As for any tensor, and arrays then share no cache line.


class SharedMemory:
    """Send it to a worker as a part of its `Service`, which must also list this memory's `descriptors`."""

    def __init__(self) -> None:
        self._name = f"canter-{secrets.token_hex(8)}"  # Windows finds it by this. Elsewhere it is a nameless file.
        self.descriptors: list[int] = []
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            self.descriptors.append(os.memfd_create(self._name))
        elif sys.platform != "win32":
            with tempfile.TemporaryFile() as file:
                self.descriptors.append(os.dup(file.fileno()))

    def arrays(self, build: Callable[[Callable[[tuple[int, ...], str], Array]], Built]) -> Built:
        """`build` gets a stand-in for `np.zeros`. Every process that builds alike gets the same arrays."""
        offsets = [0]

        def measure(shape: tuple[int, ...], dtype: str) -> Array:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            offsets.append(offsets[-1] + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)
            return np.empty(0)

        build(measure)
        if sys.platform == "win32":
            memory = mmap.mmap(-1, offsets[-1], self._name)
        else:
            os.ftruncate(self.descriptors[0], offsets[-1])
            memory = mmap.mmap(self.descriptors[0], offsets[-1])
        remaining = iter(offsets)
        return build(lambda shape, dtype: np.ndarray(shape, dtype, memory, next(remaining)))

    def close(self) -> None:
        """The arrays stay."""
        for descriptor in self.descriptors:
            os.close(descriptor)
