"""A real Dask scheduler and worker processes, none of which binds or connects to anything but 127.0.0.1."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from waiting import wait_until


class Cluster:
    def __init__(self, folder):
        self._folder, self._started, self.workers = folder, [], []
        self.address = None

    def start(self, workers):
        self.scheduler = self._launch("scheduler")
        self.address = self._wait_until_ready(self.scheduler)
        self.add_workers(workers)

    def add_workers(self, count=1, threads=1):
        new = [self._launch("worker", self.address, str(threads)) for _ in range(count)]
        self.workers += new
        for worker in new:
            self._wait_until_ready(worker)

    def kill_worker(self, pid=None):
        """Kills the first worker, or the one with that pid. Within a run, its worker's is `os.getppid()`."""
        worker = next(each for each in self.workers if pid in (None, each.pid))
        self.workers.remove(worker)
        worker.kill()
        worker.wait()

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()

    def _launch(self, *words):
        self._started.append(subprocess.Popen([sys.executable, __file__, str(self._folder), *words]))
        return self._started[-1]

    def _wait_until_ready(self, process):
        sign = self._folder / f"{process.pid}.json"
        wait_until(lambda: process.poll() is not None or (sign.exists() and sign.read_text()))
        return json.loads(sign.read_text())


@contextmanager
def dask_cluster(workers=2):
    """`.address` is for `scheduler=`. Each worker has one thread."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start(workers)
            yield cluster
        finally:
            cluster.close()


def _keep_to_loopback(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", f"{event} to {arguments[1]}"


async def _serve(folder, role, address=None, threads=None):
    import logging
    import os

    import dask
    import distributed

    logging.disable(logging.WARNING)
    dask.config.set(
        {
            "temporary-directory": folder,
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "distributed.admin.tick.interval": "500ms",
        }
    )
    local = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if role == "scheduler":
        server = distributed.Scheduler(**local, idle_timeout="10 minutes")  # In case the tests are killed.
    else:
        server = distributed.Worker(address, **local, nthreads=int(threads), memory_limit=0)
    async with server:
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(server.address))
        await server.finished()


if __name__ == "__main__":
    import asyncio

    sys.addaudithook(_keep_to_loopback)
    asyncio.run(_serve(*sys.argv[1:]))
