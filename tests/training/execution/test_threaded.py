"""Runs whose learner has a thread of its own."""

import itertools
import random
import signal
import threading
import traceback
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete
from outcomes import StopAt, assert_same_run, checkpoint_steps, differing, final_state, no_stray_warnings
from quick import At
from threadpoolctl import threadpool_info

import canter
from canter.agents import DQN
from canter.core.records import Decision
from canter.envs.probes import CueMatching
from canter.training.execution.pacing import Pacer
from canter.training.execution.threaded import LEAST_SYNC_STEPS as LAP

pytestmark = no_stray_warnings

PATIENCE = 30  # Seconds, which only a broken run uses.
COMMON = {"steps": 330, "num_envs": 2, "preset": "none", "compile": "off", "progress": False, "eval_every_steps": 0}
COMMON |= {"hidden": (8,), "log_every_steps": 50, "asynchronous": True}
REPLAY = {"warmup_steps": 20, "batch_size": 16, "update_every_steps": 8}
OWN = {"ppo": {"rollout_steps": 16, "epochs": 2, "batch_size": 16}, "nstep-dqn": {"rollout_steps": 3}}


def train(algorithm="dqn", env="CartPole-v1", out="run", **settings):
    return canter.train(algorithm, env, out=out, **COMMON | OWN.get(algorithm, REPLAY) | settings)


@pytest.fixture(autouse=True)
def _leaves_no_thread():
    before = threading.enumerate()
    yield
    assert set(threading.enumerate()) <= set(before)  # One that another test's library left may have ended.


class Updates(canter.Callback):
    def __init__(self):
        self.state = []

    def on_update(self, training, metrics):
        assert threading.current_thread() is threading.main_thread()
        self.state.append(metrics)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"replay_capacity": 24, "frame_stack": 2}),  # A lap overwrites the whole ring, twice.
        ("dqn", {"replay_capacity": 50, "n_step": 5, "priority_exponent": 0.5, "warmup_steps": 0, "num_envs": 3}),
        ("nstep-dqn", {}),
    ],
)
def test_the_same_experience_gives_the_synchronous_updates_bit_for_bit(algorithm, settings):
    """Random actions do not depend on the weights. So no batch saw an overwritten row, or one from the future."""
    seen = {mode: Updates() for mode in (False, True)}
    for mode, updates in seen.items():
        train(algorithm, out=f"run-{mode}", asynchronous=mode, epsilon=1, callbacks=[updates], **settings)
    assert len(seen[True].state) > 30
    assert seen[True].state == seen[False].state
    assert differing(final_state("run-True"), final_state("run-False")) == []


def test_going_without_the_thread_changes_no_bit(monkeypatch):
    threads, ways = set(), itertools.cycle([False, True, False])

    class Placed(DQN):
        def learn(self, experience):
            threads.add(threading.current_thread().name)
            yield from super().learn(experience)

    monkeypatch.setattr(Pacer, "uses_thread", True)
    train(Placed, out="threaded")
    assert len(threads) == 1
    monkeypatch.setattr(Pacer, "uses_thread", property(lambda _: next(ways)))
    assert_same_run("threaded", train(Placed).path)
    assert len(threads) == 2


def test_the_actor_has_the_weights_of_the_lap_before_last():
    ages = []

    class Dated(DQN):
        def act(self, obs, random, greedy):
            ages.append(int(self.learned_to))
            return Decision(super().act(obs, random, greedy).action)

        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.register_buffer("learned_to", torch.tensor(0))

        def learn(self, experience):
            self.learned_to.fill_(experience.step)
            yield from super().learn(experience)

    train(Dated, num_envs=1, callbacks=[At(1, lambda _: ages.clear())])
    assert ages == [max(0, step // LAP - 1) * LAP for step in range(1, 330)]


def test_an_update_and_a_step_are_in_progress_at_once():
    meeting = threading.Barrier(2, timeout=PATIENCE)

    class Waiting(DQN):
        def learn(self, experience):
            if experience.step == 32:
                meeting.wait()
            yield from super().learn(experience)

    assert train(Waiting, callbacks=[At(LAP + 32, lambda _: meeting.wait())]).steps == 330
    assert not meeting.broken


@pytest.mark.parametrize(("algorithm", "settings"), [("dqn", {"update_every_steps": 2}), ("ppo", {})])
def test_it_learns_a_probe(algorithm, settings):
    def make():
        return CueMatching(Box(-1, 1, (2,)), Discrete(3))

    policy = train(algorithm, make, steps=600, lr=1e-2, **settings).policy
    assert canter.evaluate(policy, make, episodes=12).mean == 1


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.long(but_first=True)
def test_stops_signals_evaluations_and_checkpoints_leave_no_trace(algorithm):
    settings = {"eval_every_steps": 100, "eval_episodes": 1}
    train(algorithm, out="unbroken", **settings)
    for step in (10, 110, 2 * LAP):
        assert train(algorithm, callbacks=[StopAt(step)], **settings).steps == step
    for step in (150, 4 * LAP):  # In a lap, and just before an evaluation.
        with pytest.raises(KeyboardInterrupt):
            train(algorithm, callbacks=[At(step, lambda _: signal.raise_signal(signal.SIGINT))], **settings)
        assert checkpoint_steps("run")[0] == step
    train(algorithm, checkpoint_every_steps=1, **settings)
    assert_same_run("run", "unbroken")


def test_compiling_waits_for_an_environment_that_draws_from_a_global_generator():
    """Tracing beside it would blame the update for those draws, with a warning, and rewind the generator."""
    draws, pools, threads = [], threadpool_info(), torch.get_num_threads()

    class Drawing(CartPoleEnv):
        def step(self, action):
            draws.append(random.random())
            threading.Event().wait(0.001)
            return super().step(action)

    train(env=Drawing, compile="on")
    assert len(set(draws)) == len(draws) >= 330
    assert all(pool in threadpool_info() for pool in pools)
    assert torch.get_num_threads() == threads


def test_a_callback_sees_the_agent_between_laps_and_changes_nothing_by_looking():
    counts = set()

    class Looking(canter.Callback):
        def on_step(self, training):
            counts.add(int(training.agent.optimizer.count))
            training.policy(np.zeros(4, np.float32))

    train(callbacks=[Looking()])
    assert counts == {0, 6, 14, 22, 30, 38}  # Every 8 steps from step 24, by laps of 64.
    assert_same_run("run", train(out="unwatched").path)


def test_the_environments_error_cancels_the_learner_and_closes_everything():
    closed, rounds, began = [], [], threading.Event()

    class Endless(DQN):
        def learn(self, experience):
            while True:
                rounds.append(experience.step)
                began.set()
                yield from super().learn(experience)

    class Breaking(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > LAP + 5 and began.wait(PATIENCE):
                raise OSError("the cable came loose")
            return super().step(action)

        def close(self):
            closed.append(self.steps)

    with pytest.raises(OSError, match="cable") as caught:
        train(Endless, num_envs=1, wrappers=[Breaking])
    assert "raise OSError" in "".join(traceback.format_exception(caught.value))
    assert LAP + 6 in closed
    assert set(rounds) == {24}


@pytest.mark.parametrize("uses_thread", [True, False])
def test_the_updates_error_comes_with_its_traceback_and_spares_the_checkpoint(uses_thread, monkeypatch):
    monkeypatch.setattr(Pacer, "uses_thread", uses_thread)

    class Breaking(DQN):
        def learn(self, experience):
            if experience.step > 150:
                raise KeyError("no such head")
            yield from super().learn(experience)

    with pytest.raises(KeyError, match="no such head") as caught:
        train(Breaking, checkpoint_every_steps=LAP)
    assert "learn" in [entry.name for entry in caught.traceback]
    assert checkpoint_steps("run")[0] == 3 * LAP


def test_a_loss_that_is_not_finite_is_named_with_its_own_update():
    class Exploding(DQN):
        def learn(self, experience):
            for metrics in super().learn(experience):
                yield metrics | {"critic_loss": torch.tensor(np.inf if experience.step >= 80 else 0.0)}

    with pytest.raises(canter.CanterError, match="critic_loss became inf in update 8, at step 80"):
        train(Exploding)


def test_a_warning_of_the_learner_is_shown():
    class Worried(DQN):
        def learn(self, experience):
            warnings.warn("a doubt", stacklevel=1)
            yield from super().learn(experience)

    with pytest.warns(UserWarning, match="a doubt"):
        run = train(Worried, steps=40)
    assert "UserWarning: a doubt" in (run.path / "canter.log").read_text()


def test_a_learner_in_the_users_own_loop_refuses_it():
    with pytest.raises(canter.CanterError, match="asynchronous cannot apply to a Learner"):
        canter.Learner("dqn", Box(0, 1, (2,)), Discrete(2), asynchronous=True)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("rainbow", "CartPole-v1", {"atoms": 5}), ("td3", "Pendulum-v1", {"memory": "gru", "sequence_steps": 2})],
)
@pytest.mark.long(but_first=True)
def test_prefetching_resumes_exactly_and_one_normalizer_counts_fresh_rows(algorithm, env, settings, monkeypatch):
    monkeypatch.setattr("canter.experience.replay.PREFETCH_BYTES", 0)
    unbroken = train(algorithm, env, out="unbroken", threads=1, **settings)
    train(algorithm, env, threads=1, callbacks=[StopAt(150)], **settings)
    assert_same_run(unbroken.path, train(algorithm, env, threads=1, **settings).path)
    assert 165 < unbroken.agent.obs_statistics.moments[0].count <= 330 + len(unbroken.episodes) + 2
