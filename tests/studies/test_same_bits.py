"""A study gives the same results wherever it runs, and whatever interrupts it."""

import os
import signal
import time
from pathlib import Path

import pytest
from cluster import dask_cluster
from outcomes import assert_same_run
from processes import in_process
from small_study import SETTINGS

import canter
from canter.runs.folder import RunFolder
from canter.studies.compare import Launch
from canter.studies.member import read_score


def study(out, at_step_100=lambda: None, **settings):
    """Its code is local, as a script's or a notebook's is: no worker can import it."""
    scale = 0.5

    class Halved(canter.agents.DQN):
        def target(self, batch):
            return scale * super().target(batch)

    class Interfere(canter.Callback):
        def on_step(self, training):
            if training.step == 100:
                at_step_100()

    on_policy = {name: SETTINGS[name] for name in ("rollout_steps", "epochs")}
    algorithms = {
        "ppo": on_policy,
        "halved": {"algorithm": Halved, "warmup_steps": 100, "replay_capacity": 500},
        "lean": lambda obs: int(obs[2] > 0),
    }
    shared = {name: value for name, value in SETTINGS.items() if name not in on_policy}
    return Launch(algorithms, "CartPole-v1", shared | {"steps": 160, "out": out} | settings, callbacks=[Interfere()])


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    launch = study(tmp_path_factory.mktemp("serial"))
    launch.run()
    return launch


def assert_same_study(out, serial):
    again = study(out)
    assert list(again.states.values()) == ["finished"] * 6  # So the workers saw the same code, too.
    for run, reference in zip(again.runs, serial.runs, strict=True):
        assert read_score(run.folder) == read_score(reference.folder)
        if not run.member.baseline:
            assert_same_run(run.folder, reference.folder)


def starts_from(out):
    """The steps from which runs were continued."""
    logs = (RunFolder(path.parent).log_path.read_text() for path in Path(out).rglob("config.toml"))
    return [int(log.partition("from step ")[2].split()[0]) for log in logs if "from step " in log]


def is_first(sign):
    try:
        sign.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_in_local_processes_with_a_ctrl_c_midway(serial, tmp_path):
    out = tmp_path / "local"

    def interrupted():
        head = os.getpid()

        def press():
            if is_first(tmp_path / "pressed"):
                os.killpg(head, signal.SIGINT)  # As a terminal does.
                time.sleep(3)

        study(out, press, jobs=2).run()

    ended = in_process(interrupted)
    assert ended.status == 128 + signal.SIGINT, ended.output
    assert "Traceback" not in ended.output
    study(out, jobs=2).run()
    assert 100 in starts_from(out)
    assert_same_study(out, serial)


def test_on_a_cluster_that_loses_a_worker_midway(serial, tmp_path):
    def kill_own_worker():
        if is_first(tmp_path / "killed"):
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    with dask_cluster(workers=2) as cluster:
        study(tmp_path / "cluster", kill_own_worker, jobs=None, scheduler=cluster.address).run()
        assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}
    assert starts_from(tmp_path / "cluster") == [70]  # Its last checkpoint.
    assert_same_study(tmp_path / "cluster", serial)
