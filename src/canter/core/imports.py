"""Importing large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which would spend a fifth of an import searching objects that all live on."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    young = gc.get_count()[0]
    try:
        yield
    finally:
        if gc.get_count()[0] > young + 10_000 and not gc.get_freeze_count():
            # This moves the new objects straight to the oldest generation, which saves two collections of them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
