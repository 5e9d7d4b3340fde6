"""`env_workers="auto"`. Most tests have it lend at once, and compare with copies that never leave."""

import logging
import math
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import quick
from gymnasium.envs.classic_control import CartPoleEnv, utils
from outcomes import StopAt, assert_same_run, no_stray_warnings

import canter
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import SpareCores, open_envs
from canter.envs.workers import lending
from canter.runs.settings import RunSettings
from canter.training import choices

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere it never lends."), no_stray_warnings]
PATIENCE = 60  # Seconds, which only a broken run uses.


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    eager = {"REVIEW_SECONDS": 0, "LEAST_SHARE_SECONDS": 1e-9, "LEAST_SECONDS_LEFT": 0, "_LEAST_STEPPING": 0}
    for name, value in (eager | {"_MOST_LOSSES": math.inf}).items():
        monkeypatch.setattr(lending, name, value)
    monkeypatch.setattr(lending.LoadMeter, "free_cores", lambda self: 8)
    monkeypatch.setattr(sys, "gettrace", lambda: None)
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


class Pair:
    """Copies that may be lent, beside the same ones that may not."""

    def __init__(self, advance, makers, kwargs=None, count=4, cores=1, options=None):
        self._advance = advance
        self.lending, self.plain = (
            open_envs(EnvFactory(maker, kwargs), options or EnvOptions(), count=count, seed=0, workers=workers)
            for maker, workers in zip(makers, (SpareCores(cores, 10**9), 0), strict=True)
        )
        self.stepper = self.lending.stepper
        self.lending.reset(), self.plain.reset()

    def advance(self, rounds):
        assert self._advance(self.lending, rounds) == self._advance(self.plain, rounds)
        return self.stepper.lent

    def settle(self):
        """Goes on until all copies that will be lent are, and says which."""
        self.advance(3)
        deadline = time.monotonic() + PATIENCE
        while (loan := self.stepper._loan) and not loan.is_complete and time.monotonic() < deadline:
            time.sleep(0 if loan.has_begun else 0.05)
            self.advance(1)
        return self.stepper.lent

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.lending.close(), self.plain.close()


def own_env(trouble=""):
    """A new class, with surroundings of its own, and a function that changes them."""
    wind, gusts = 0.0, []

    class Drifting(CartPoleEnv):
        """It draws from a global generator, and carries a wear from episode to episode under two names."""

        scale = np.ones(4, np.float32)

        def __init__(self, index):
            super().__init__()
            self.index, self.wear = index, np.zeros(1)
            self.same_wear = self.wear

        def step(self, action):
            self.wear += np.random.rand() / 100
            obs, reward, *rest = super().step(action)
            if self.wear[0] > 1 and self.index == (0 if trouble == "at home" else 3):
                self.wear -= 1
                self.misbehave()
            return obs * self.scale, reward + wind + len(gusts) + self.same_wear[0], *rest

        def misbehave(self):
            match trouble:
                case "shares" | "at home":
                    gusts.append(1)
                case "prints":
                    print("worn out")
                case "writes":
                    with open("wear.txt", "a") as file:
                        file.write("worn out\n")
                case "raises":
                    raise KeyError("worn out")

        def render(self):
            logging.getLogger().info("This would keep it at home, if a step could call it.")

        def close(self):
            self.last_wear = self.wear[0]

    def change():
        nonlocal wind
        wind += 1
        Drifting.scale *= 2

    return Drifting, change


def test_a_familys_copies_leave_at_their_resets_and_come_back_when_it_is_patched(advance, monkeypatch):
    with Pair(advance, ["CartPole-v1"] * 2, count=5, cores=2) as pair:
        assert pair.settle() == [2, 3, 4]
        assert pair.advance(60) == [2, 3, 4]
        step = CartPoleEnv.step
        monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: step(self, 1 - action))
        assert pair.advance(30) == []


@pytest.mark.parametrize("depth", ["class", "library"])
def test_a_patch_from_before_the_start_keeps_the_copies_at_home(advance, depth, monkeypatch):
    if depth == "class":
        monkeypatch.setattr(CartPoleEnv, "render", lambda self: None)
    else:
        monkeypatch.setattr(utils, "maybe_parse_reset_bounds", lambda *arguments: (-0.01, 0.01))
    with Pair(advance, ["CartPole-v1"] * 2) as pair:
        assert pair.settle() == []


def test_masks_and_infos_come_from_a_worker_and_a_call_reaches_the_true_state(advance, walk):
    options = EnvOptions(info_keys=("cost",), log_info=("cost",))
    with Pair(advance, [partial(walk, "obs")] * 2, options=options) as pair:
        pair.lending.keep_whole_info(), pair.plain.keep_whole_info()
        assert pair.settle() == pair.advance(30) == [2, 3]
        assert pair.lending.call("time") == pair.plain.call("time")
        assert pair.advance(10) == []


def test_checkpoints_and_the_programs_changes_are_as_without_workers(advance):
    (first, change_first), (second, change_second) = own_env(), own_env()
    with Pair(advance, [first, second]) as pair:
        assert pair.settle() == pair.advance(30) == [2, 3]
        assert pair.lending.state_dict()["carried"] == pair.plain.state_dict()["carried"]
        assert pair.advance(5) == [2, 3]
        change_first(), change_second()
        assert pair.advance(30) == []


@pytest.mark.parametrize("trouble", ["shares", "at home", "prints", "writes"])
@pytest.mark.long(but_first=True)
def test_an_effect_outside_a_copy_happens_once_and_in_this_process(advance, trouble, capsys):
    with Pair(advance, [own_env(trouble)[0], own_env(trouble)[0]]) as pair:
        assert pair.settle() == [2, 3]
        assert pair.advance(270 - pair.plain.steps // 4) == []
    said = Path("wear.txt").read_text() if trouble == "writes" else capsys.readouterr().out
    assert said == "worn out\n" * 2 * (trouble in ("prints", "writes"))


def test_an_error_is_raised_by_the_copy_itself(advance):
    with Pair(advance, [own_env("raises")[0]] * 2) as pair:
        assert pair.settle() == [2, 3]
        with pytest.raises(KeyError, match="worn out") as caught:
            pair.advance(300)
        assert caught.traceback[-1].name == "misbehave"


def test_a_workers_death_is_told_of_and_changes_no_result(advance):
    with Pair(advance, [own_env()[0], own_env()[0]]) as pair:
        assert pair.settle() == pair.advance(20) == [2, 3]
        os.kill(next(iter(pair.stepper._loan._group.rows))._process.pid, signal.SIGKILL)
        with pytest.warns(canter.CanterWarning, match=r"environments \[2, 3\] died .* goes on without workers"):
            assert pair.advance(20) == []


def test_a_loan_that_does_not_pay_is_ended(advance, monkeypatch):
    with Pair(advance, [own_env()[0], own_env()[0]]) as pair:
        assert pair.settle() == [2, 3]
        monkeypatch.setattr(lending, "_MOST_LOSSES", 3)
        monkeypatch.setattr(lending, "_PAYING", 0)
        assert pair.advance(10) == []


class Holding(CartPoleEnv):
    def __init__(self, held=None, view=False):
        super().__init__()
        self.held, self.whole = held, np.zeros(4)
        self.part = self.whole[:2] if view else None


class Logging(CartPoleEnv):
    def step(self, action):
        logging.getLogger().debug("a step")
        return super().step(action)


def known_to_the_program(made=[]):  # noqa: B006
    made.append(CartPoleEnv())
    return made[-1]


@pytest.mark.parametrize(
    ("env", "kwargs", "options"),
    [
        (known_to_the_program, {}, {}),
        (Logging, {}, {}),
        (Holding, {"held": sys.stderr}, {}),
        (Holding, {"held": np.random.default_rng(0)}, {}),
        (Holding, {"view": True}, {}),
        (own_env()[0], {}, {"seed_globals": False}),
        ("CartPole-v1", {"render_mode": "rgb_array"}, {}),
        (lambda: gymnasium.wrappers.TransformReward(CartPoleEnv(), lambda reward: reward), {}, {}),
    ],
)
def test_no_process_is_started_for_doubtful_copies(advance, env, kwargs, options, monkeypatch):
    started = []
    monkeypatch.setattr("canter.envs.workers.loan.Worker", lambda *arguments: started.append(arguments))
    with open_envs(EnvFactory(env, kwargs), EnvOptions(**options), count=2, seed=0, workers=SpareCores(1, 99)) as envs:
        envs.reset()
        advance(envs, 5)
        assert not started
        assert envs.stepper._review_at == math.inf  # It has tried.


@pytest.mark.parametrize(("name", "value"), [("LEAST_SHARE_SECONDS", 10), ("LEAST_SECONDS_LEFT", 1e12), ("busy", 1)])
def test_nor_for_quick_steps_a_short_run_or_a_busy_machine(advance, name, value, monkeypatch):
    if name == "busy":
        monkeypatch.setattr(lending.LoadMeter, "free_cores", lambda self: value)
    else:
        monkeypatch.setattr(lending, name, value)
    with Pair(advance, ["CartPole-v1"] * 2) as pair:
        pair.advance(5)
        assert pair.stepper._loan is None


@pytest.mark.parametrize(
    ("settings", "cores"), [({}, 5), ({"asynchronous": True}, 4), ({"threads": 3}, 2), ({"threads": 1}, 0)]
)
def test_auto_keeps_to_the_runs_cores(settings, cores, monkeypatch):
    monkeypatch.setattr(choices, "usable_cores", lambda: 6)
    assert choices.env_workers(RunSettings(steps=9, **settings)) == (SpareCores(cores, 9) if cores else 0)


def test_a_default_run_that_lends_is_resumed_without_workers_to_the_same_bits(monkeypatch):
    monkeypatch.setattr(choices, "usable_cores", lambda: 2)
    lent = set()

    class Patient(StopAt):
        def on_step(self, training):
            stepper, deadline = training.parts.source.envs.stepper, time.monotonic() + PATIENCE
            while stepper._loan and not stepper._loan.has_begun and time.monotonic() < deadline:
                time.sleep(0.05)
                stepper._loan.begin_if_ready()
            lent.update(stepper.lent)
            super().on_step(training)

    env = Holding
    quick.train(env=env, callbacks=[Patient(150)])
    assert lent == {1}
    assert_same_run(quick.train(env=env, env_workers=0).path, quick.train("unbroken", env, env_workers=0).path)
