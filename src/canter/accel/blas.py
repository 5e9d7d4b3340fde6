"""SciPy's BLAS, which it publishes as function pointers on every platform."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from threadpoolctl import ThreadpoolController


@functools.cache
def sgemm_address() -> int:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm"]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, get_name(capsule)))


@functools.cache
def _pools() -> list[Any]:
    """The BLAS libraries that SciPy may be using: its own, if it brought one."""
    sgemm_address()
    pools = ThreadpoolController().select(user_api="blas").lib_controllers
    return [pool for pool in pools if "scipy.libs" in pool.filepath] or list(pools)


def with_threads(count: int, work: Callable[[], None]) -> None:
    """Does the work with this many BLAS threads. Several times quicker than threadpoolctl's context manager."""
    changed = [(pool, before) for pool in _pools() if (before := pool.get_num_threads()) != count]
    for pool, _ in changed:
        pool.set_num_threads(count)
    try:
        work()
    finally:
        for pool, before in changed:
            pool.set_num_threads(before)
