import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from canter.core.errors import CanterWarning, EnvError, SettingError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import open_envs
from canter.envs.workers import group

pytestmark = pytest.mark.skipif(os.name != "posix", reason="These tests send signals.")
ZEROS = {"action": np.zeros(2, np.int64)}


def started(env, workers, count=2, options=None):
    envs = open_envs(EnvFactory(env), options or EnvOptions(), count=count, seed=0, workers=workers)
    envs.reset()
    return envs


def is_gone(pid, patience=20):
    deadline = time.monotonic() + patience
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


class TwoArguments(Exception):
    def __init__(self, shelf, row):
        super().__init__(f"no shelf {shelf} in row {row}")


class Scripted(CartPoleEnv):
    def __init__(self, index):
        super().__init__()
        self.index, self.pid, self.trouble, self.farewell = index, os.getpid(), None, None

    def plan(self, trouble, farewell=None):
        self.trouble, self.farewell = trouble, farewell

    def step(self, action):
        obs, *rest = super().step(action)
        match self.trouble, self.index:
            case "raise", 1:
                raise KeyError("no such shelf")
            case "raise oddly", 1:
                raise TwoArguments(3, 4)
            case "nan", 1:
                obs[2] = np.nan
            case "die", 0:
                time.sleep(1000)
            case "die", 1:
                os._exit(7)
            case "dawdle", 1:
                time.sleep(1.2)
        return obs, *rest

    def close(self):
        if self.farewell:
            Path(self.farewell, str(self.index)).touch()


def test_workers_give_the_same_bits_as_one_process(walk, advance, monkeypatch):
    options = EnvOptions(info_keys=("cost",), log_info=("cost",))
    with started(lambda: walk("method"), 2, 5, options) as apart, started(walk, 0, 5, options) as together:
        assert advance(apart, 40) == advance(together, 40)
        monkeypatch.setattr(group, "_HAS_STREAKS", False)  # As on other processors.
        assert advance(apart, 10) == advance(together, 10)
        assert apart.fingerprint == together.fingerprint is not None


def test_errors_cross_over_and_closing_leaves_nothing(tmp_path):
    with started(Scripted, workers=9) as envs:
        pids = envs.call("pid")
        assert len({*pids, os.getpid()}) == 3

        envs.call("plan", "raise")
        with pytest.raises(KeyError, match="no such shelf") as caught:
            envs.step(ZEROS)
        text = "".join(traceback.format_exception(caught.value))
        assert 'raise KeyError("no such shelf")' in text
        assert "Environment 1, at step 2" in text

        envs.call("plan", "raise oddly")
        with pytest.raises(RuntimeError, match="TwoArguments: no shelf 3 in row 4"):
            envs.step(ZEROS)

        envs.call("plan", "nan", str(tmp_path))
        with pytest.raises(EnvError, match=r"Environment 1, at step 6: the observation holds NaN at \[2\]"):
            envs.step(ZEROS)
    assert not any(map(psutil.pid_exists, pids))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_a_death_is_noticed_while_another_worker_is_still_busy(tmp_path):
    with started(Scripted, workers=2) as envs:
        pids = envs.call("pid")
        envs.call("plan", "die", str(tmp_path))
        with pytest.raises(EnvError, match=r"environments \[1\] died at step 2 with exit code 7"):
            envs.step(ZEROS)
    assert not any(map(psutil.pid_exists, pids))
    assert [path.name for path in tmp_path.iterdir()] == ["0"]  # The busy one was interrupted, and closed its own.


def test_a_worker_killed_between_steps_is_named_with_its_signal():
    with started(Scripted, workers=1) as envs:
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        with pytest.raises(EnvError, match=r"exit code -9 \(Killed"):
            envs.step(ZEROS)


def test_a_stuck_step_is_named_and_awaited_but_a_frozen_worker_is_an_error(monkeypatch):
    monkeypatch.setattr(group, "_STUCK_SECONDS", 1.0)
    monkeypatch.setattr(group, "_FROZEN_SECONDS", 1.0)
    with started(Scripted, workers=1) as envs:
        envs.step(ZEROS)
        envs.call("plan", "dawdle")
        with pytest.warns(CanterWarning, match=r"Environment 1, in step \(.*test_workers.py:\d+\), has not answered"):
            envs.step(ZEROS)
        os.kill(pid := envs.call("pid")[0], signal.SIGSTOP)
        with pytest.raises(EnvError, match=r"environments \[0, 1\] was stopped by a signal at step 6"):
            envs.step(ZEROS)
    assert not psutil.pid_exists(pid)


def test_what_workers_cannot_take_is_refused_and_leaves_no_process():
    lock, before = threading.Lock(), psutil.Process().children()
    with pytest.raises(SettingError, match="An instance cannot be copied"):
        started(CartPoleEnv(), workers=1)
    with pytest.raises(EnvError, match=r"cannot be sent to a worker.*lock"):
        started(lambda: lock and CartPoleEnv(), workers=1)
    with pytest.raises(SettingError, match="steps its own copies"):
        started(lambda: gymnasium.make_vec("CartPole-v1", 2), workers=1)
    assert psutil.Process().children() == before


UNGUARDED_SCRIPT = """
import os, signal, sys, time
import gymnasium, numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from canter.envs.options import EnvOptions
from canter.envs.factory import EnvFactory
from canter.envs.stepping.envs import open_envs

class Mine(CartPoleEnv):
    def pid(self):
        assert "torch" not in sys.modules
        return os.getpid()
    def hang(self):
        if self.stuck:
            print("stuck", flush=True)
            time.sleep(1000)

def make(index):
    env = gymnasium.make("Mine-v0")
    env.unwrapped.stuck = index == 0
    return env

gymnasium.register("Mine-v0", "__main__:Mine")
envs = open_envs(EnvFactory(make), EnvOptions(), count=2, seed=0, workers=2)
envs.reset()
try:
    print(*envs.call("pid"), flush=True)
    time.sleep(1000)
except KeyboardInterrupt:
    envs.step({"action": np.zeros(2, int)})
    print("stepped", envs.taken, flush=True)
envs.call("hang")
"""


def test_workers_of_an_unguarded_script_outlast_ctrl_c_but_not_the_script(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # A background job ignores it.
    )
    with script:
        try:
            pids = list(map(int, script.stdout.readline().split()))
            assert len(pids) == 2
            for pid in pids:
                os.kill(pid, signal.SIGTERM)
            os.killpg(script.pid, signal.SIGINT)
            assert [script.stdout.readline(), script.stdout.readline()] == ["stepped 2\n", "stuck\n"]
        finally:
            script.kill()
    assert all(map(is_gone, pids))
