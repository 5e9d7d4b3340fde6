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
            gc.freeze()  # Thawing puts them in the oldest generation, which they would otherwise reach by two searches.
            gc.unfreeze()
        gc.enable()
