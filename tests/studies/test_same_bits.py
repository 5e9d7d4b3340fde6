"""A study gives the same results wherever it runs, and whatever interrupts it."""

import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
from cluster import dask_cluster
from distributed import Client
from outcomes import assert_same_run
from processes import in_process
from small_study import mixed_study
from waiting import wait_until

from canter.runs.folder import RunFolder
from canter.studies.folder import read_score


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    launch = mixed_study(tmp_path_factory.mktemp("serial"))
    launch.run()
    return launch


def assert_same_study(out, serial):
    again = mixed_study(out)
    assert list(again.states.values()) == ["finished"] * 6  # So the workers saw the same code, too.
    for run, reference in zip(again.runs, serial.runs, strict=True):
        assert read_score(run.folder) == read_score(reference.folder)
        if not run.member.baseline:
            assert_same_run(run.folder, reference.folder)


def starts_from(out):
    """The steps from which runs were continued."""
    logs = (RunFolder(path.parent).log_path.read_text() for path in Path(out).rglob("config.toml"))
    return [int(log.partition("from step ")[2].split()[0]) for log in logs if "from step " in log]


def test_in_local_processes_with_a_ctrl_c_midway(serial, tmp_path):
    out = tmp_path / "local"

    def interrupted():
        head = os.getpid()

        def press():
            heard = signal.getsignal(signal.SIGTERM).__self__
            os.killpg(head, signal.SIGINT)  # As a terminal does.
            wait_until(lambda: heard.signal)

        mixed_study(out, press, jobs=2).run()

    ended = in_process(interrupted)
    assert ended.status == 128 + signal.SIGINT, ended.output
    assert "Traceback" not in ended.output
    assert ended.output.count("To continue") == 1
    mixed_study(out).run()
    assert 100 in starts_from(out)
    assert_same_study(out, serial)


@pytest.mark.long
def test_on_a_cluster_that_loses_a_worker_midway(serial, tmp_path):
    def kill_own_worker():
        if not (sign := tmp_path / "killed").exists():
            sign.touch()
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    with dask_cluster(workers=2) as cluster, closing(Client(cluster.address, set_as_default=False)) as client:
        mixed_study(tmp_path / "cluster", kill_own_worker, jobs=None, scheduler=client).run()
        assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}
    assert starts_from(tmp_path / "cluster") == [70]  # Its last checkpoint.
    assert_same_study(tmp_path / "cluster", serial)
