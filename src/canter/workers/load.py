"""How much of the machine other processes are using. Linux only."""

import os
import sys
import time

import psutil


class LoadMeter:
    """Measures from when it is made, on the cores that this process may run on."""

    def __init__(self) -> None:
        assert sys.platform == "linux"
        self._cores = os.sched_getaffinity(0)
        # Processes of low priority, such as evaluation's worker, take cores only from another one of low priority.
        self._is_nice = os.nice(0) > 0
        self._began, self._others_at_first = time.monotonic(), self._others_seconds()

    def free_cores(self) -> int:
        """Those that others have left mostly idle, this process's own among them."""
        taken = (self._others_seconds() - self._others_at_first) / (time.monotonic() - self._began)
        return round(len(self._cores) - max(0.0, taken))

    def _others_seconds(self) -> float:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        used = sum(each.user + each.system + each.nice * self._is_nice for each in times)
        return float(used) - time.process_time()
