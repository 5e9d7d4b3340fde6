import gc

import pytest

from canter.core.code import importing


def test_the_collector_pauses_and_is_left_as_it_was_found():
    with pytest.raises(ImportError), importing():  # noqa: PT012
        made = [[] for _ in range(20_000)]
        assert not gc.isenabled()
        raise ImportError(len(made))
    assert gc.isenabled()
    assert gc.get_freeze_count() < 1_000  # Python 3.12 has a few hundred from the start.

    gc.disable()
    try:
        with importing():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
