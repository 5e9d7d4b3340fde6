import sys
from types import SimpleNamespace

import pytest

from canter.workers import load


@pytest.mark.skipif(sys.platform != "linux", reason="It is only used there.")
@pytest.mark.parametrize(("own_niceness", "free"), [(0, 3), (10, 2)])
def test_a_process_that_gives_way_to_this_one_takes_no_core_from_it(own_niceness, free, monkeypatch):
    """In one second, on four cores: this process, another, one that is nice, and nothing."""
    now = [0]

    def cpu_times(percpu):
        kinds = ["nice" if own_niceness else "user", "user", "nice", "idle"]
        return [SimpleNamespace(**{"user": 0, "system": 0, "nice": 0, kind: now[0]}) for kind in kinds]

    monkeypatch.setattr(load, "os", SimpleNamespace(nice=lambda _: own_niceness, sched_getaffinity=lambda _: range(4)))
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: now[0]))
    monkeypatch.setattr(load.psutil, "cpu_times", cpu_times)
    meter = load.LoadMeter()
    now[0] = 1
    assert meter.free_cores() == free
