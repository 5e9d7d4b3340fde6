"""Vectorised studies: members are ordinary, independent runs, and their cohort resumes exactly."""

import signal
from pathlib import Path

import numpy as np
import pytest
import quick
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from outcomes import assert_same_run, checkpoint_steps, no_stray_warnings
from small_study import SETTINGS, Paid, launch

import canter
from canter.accel.trace.tracer import Tracer
from canter.cli.commands.training import run_train
from canter.envs.tensors.classic import CartPole
from canter.runs.folder import RunFolder
from canter.runs.log_tables import read_episodes
from canter.studies.compare import Launch
from canter.studies.folder import read_failure, read_score
from canter.studies.seed_batches import into_seed_batches
from canter.training.checkpointer import Checkpointer
from canter.training.sources.shared_acting import CapturedAct, JointAct

pytestmark = no_stray_warnings

OF_REPLAY = {name: value for name, value in SETTINGS.items() if name not in ("rollout_steps", "epochs")}
SHORT = {"max_episode_steps": 20}


class Numbered(VectorEnv):
    """Episodes of three steps, each of which pays its slot's number. It refuses an action that its mask forbids."""

    sizes = []  # noqa: RUF012
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    observation_space, action_space = single_observation_space, single_action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.sizes.append(num_envs)

    def _draw(self):
        self.legal = self.np_random.integers(2, size=self.num_envs)
        return self.np_random.random((self.num_envs, 1), np.float32), {"action_mask": np.eye(2, dtype=bool)[self.legal]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw()

    def step(self, actions):
        self.time = (self.time + 1) % 4
        assert self.time == 0 or (actions == self.legal).all()
        obs, info = self._draw()
        ended = np.full(self.num_envs, self.time == 3)
        return obs, np.arange(self.num_envs) * float(self.time > 0), ended, np.zeros_like(ended), info


class Dropping(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())

    def forward(self, leaves):
        return self.layers(leaves["obs"])


class OfSeed(canter.Callback):
    """Calls `action` once, when that seed's run has come this far."""

    def __init__(self, seed, step, action):
        self.seed, self.step, self.action = seed, step, action

    def on_step(self, training):
        if training.parts.config.run.seed == self.seed and training.step >= self.step:
            self.seed = None
            self.action()


class StopsOnce(canter.Callback):
    def on_step(self, training):
        if training.parts.config.run.seed == 0 and training.step >= 30 and not self.state:
            self.state["done"] = True
            training.stop()


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_same_runs(first, second):
    for one, other in zip(first.runs, second.runs, strict=True):
        assert_same_run(one.folder, other.folder)
        assert read_score(one.folder) == read_score(other.folder)


def shared(**settings):
    return launch(envs=CartPoleVectorEnv, **{"vectorize": True, "checkpoint_every_steps": 40} | settings)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "CartPole-v1", SETTINGS | {"seeds": 1, "grid": {"lr": [1e-3, "1e-2:0"]}, "encoder": Dropping}),
        ("dqn", "CartPole-v1", OF_REPLAY | {"warmup_steps": 80, "eval_every_steps": 50, "eval_episodes": 1}),
        ("sac", "Pendulum-v1", OF_REPLAY | {"warmup_steps": 90, "score_episodes": 1, "env_kwargs": SHORT}),
    ],
)
@pytest.mark.long(but_first=True)
def test_a_member_is_the_run_that_it_would_have_been_alone(algorithm, env, settings):
    together, apart = (
        Launch(algorithm, env, settings | {"vectorize": vectorize, "out": str(vectorize)})
        for vectorize in (True, False)
    )
    together.run()
    apart.run()
    assert_same_runs(together, apart)


def test_members_are_traced_once_and_each_program_has_its_own_weights(monkeypatch):
    traced, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda self: traced.append(self) or trace(self))
    alone = launch(seeds=[1], compile="on", out="alone")
    for_one = len(traced)
    together = launch(compile="on", vectorize=True)
    assert len(traced) == 2 * for_one
    assert_same_run(together.runs[1].folder, alone.runs[0].folder)
    assert read_score(together.runs[1].folder) == read_score(alone.runs[0].folder)


@pytest.mark.long
def test_members_in_tensors_share_every_trace_and_resume_as_lone_runs_would(monkeypatch):
    settings = OF_REPLAY | {"warmup_steps": 40, "steps": 160, "compile": "on"}

    def study(**changes):
        started = Launch("dqn", "tensor/CartPole-v1", settings | changes)
        started.run()
        return started

    traced, trace, save, presses = [], Tracer.trace, Checkpointer.save, [press_ctrl_c]
    monkeypatch.setattr(Tracer, "trace", lambda self: traced.append(self) or trace(self))
    monkeypatch.setattr("canter.training.execution.seed_batch._TURN_STEPS", 10)
    alone = study(seeds=[1], out="alone")
    for_one = len(traced)
    with monkeypatch.context() as patch:  # A callback would keep them from taking bursts of steps.
        patch.setattr(Checkpointer, "save", lambda self: save(self) or (presses and presses.pop()()))
        with pytest.raises(KeyboardInterrupt):
            study(vectorize=True)
    traced.clear()
    together = study(vectorize=True)
    assert list(together.states.values()) == ["started"] * 2
    assert len(traced) <= for_one
    assert_same_run(together.runs[1].folder, alone.runs[0].folder)
    assert read_score(together.runs[1].folder) == read_score(alone.runs[0].folder)


def test_members_save_when_their_own_checkpoints_are_due_and_a_tensor_class_is_not_shared(monkeypatch):
    class Sized(CartPole):
        def __init__(self, num_envs=1):
            super().__init__()

    saved, save = [], Checkpointer.save
    monkeypatch.setattr(Checkpointer, "save", lambda self: saved.append(self._parts.clock.step) or save(self))
    together = launch(envs=Sized, vectorize=True)
    assert saved == [70, 70, 96, 96]
    assert_same_runs(together, launch(envs=Sized, out="alone"))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("ppo", Numbered, SETTINGS), ("dqn", CartPoleVectorEnv, OF_REPLAY | {"warmup_steps": 40})],
)
@pytest.mark.long(but_first=True)
def test_members_that_share_an_environment_act_in_one_call_to_the_same_bits(algorithm, env, settings, monkeypatch):
    joint, apart = (Launch(algorithm, env, settings | {"vectorize": True, "compile": "on", "out": out}) for out in "ab")
    calls, run = [], JointAct.run
    monkeypatch.setattr(JointAct, "run", lambda self: calls.append(self) or run(self))
    joint.run()
    assert len(calls) > 20
    calls.clear()
    monkeypatch.setattr(CapturedAct, "holds", lambda self: False)
    apart.run()
    assert not calls
    assert_same_runs(joint, apart)


def test_an_illegal_action_in_a_joint_call_fails_its_own_member(monkeypatch):
    run = JointAct.run

    def spoil_the_second(joint):
        run(joint)
        assert joint.reached == len(joint._acts) - 1  # It would name the member of a fault in compiled code.
        if len(joint._acts) == 3:
            joint._acts[1].collector.actor.outputs["legal"][...] = False

    monkeypatch.setattr(JointAct, "run", spoil_the_second)
    with pytest.warns(canter.CanterWarning, match="seed 1 failed: The agent chose an illegal action"):
        study = launch(envs=Numbered, seeds=3, vectorize=True, compile="on")
    assert [read_score(run.folder) is None for run in study.runs] == [False, True, False]


def test_one_environment_serves_all_and_each_member_has_its_own_slots():
    Numbered.sizes.clear()
    study = launch(envs=Numbered, seeds=3, vectorize=True)
    assert Numbered.sizes.count(6) == 1
    returns = [set(read_episodes(RunFolder(run.folder).episodes_path)["return"]) for run in study.runs]
    assert returns == [{0, 3}, {6, 9}, {12, 15}]
    assert [read_score(run.folder).step for run in study.runs] == [96] * 3


@pytest.mark.parametrize("env", ["CartPole-v1", CartPoleVectorEnv])
@pytest.mark.long(but_first=True)
def test_a_seed_batch_resumes_exactly_whatever_the_processes_and_a_stopped_member_stays_so(env, monkeypatch):
    monkeypatch.setattr("canter.training.execution.seed_batch._TURN_STEPS", 10)
    settings = {"envs": env, "seeds": 3, "steps": 64, "vectorize": True}
    with pytest.raises(KeyboardInterrupt):
        launch(callbacks=[StopsOnce(), OfSeed(1, 50, press_ctrl_c)], **settings)
    waiting = Launch("ppo", env, SETTINGS | {"seeds": 3, "steps": 64}).runs
    assert len(into_seed_batches(waiting, waiting, 3)) == (3 if env == "CartPole-v1" else 1)
    again = launch(callbacks=[StopsOnce()], **settings)
    assert list(again.states.values()) == ["started"] * 3
    assert [read_score(run.folder).step < 40 for run in again.runs] == [True, False, False]
    assert_same_runs(again, launch(callbacks=[StopsOnce()], out="unbroken", **settings))


def test_a_run_begun_on_its_own_vector_environment_goes_on_with_it():
    with pytest.raises(KeyboardInterrupt):
        shared(seeds=1, vectorize=False, callbacks=[OfSeed(0, 50, press_ctrl_c)])
    assert_same_runs(shared(seeds=1), shared(seeds=1, vectorize=False, out="unbroken"))


def test_a_kill_in_the_middle_of_saving_is_undone(monkeypatch):
    saves, save = [], Checkpointer.save

    def save_or_die(*args):
        saves.append(None)
        if len(saves) == 4:
            raise SystemExit(128 + signal.SIGTERM)
        save(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", save_or_die)
        with pytest.raises(SystemExit):
            shared()
    assert sorted(len(checkpoint_steps(folder)) for folder in Path("study").rglob("seed-?")) == [1, 2]
    assert_same_runs(shared(), shared(out="unbroken"))


def test_a_history_too_long_to_replay_is_ended_by_a_reset(monkeypatch):
    monkeypatch.setattr("canter.envs.stepping.resuming.MAX_ROUNDS", 30)
    monkeypatch.setattr("canter.training.sources.shared._EPISODES_BEFORE_A_RESET", 0.5)
    with pytest.raises(KeyboardInterrupt):
        shared(callbacks=[OfSeed(0, 80, press_ctrl_c)])
    assert_same_runs(shared(), shared(out="unbroken"))


@pytest.mark.parametrize("env", [Paid, Numbered])
def test_a_member_fails_alone(env):
    with pytest.warns(canter.CanterWarning, match="seed 1 failed: ZeroDivisionError"):
        study = launch(envs=env, seeds=3, vectorize=True, callbacks=[OfSeed(1, 20, lambda: 1 / 0)])
    assert [read_score(run.folder) is None for run in study.runs] == [False, True, False]
    assert "Traceback" in read_failure(study.runs[1].folder)


def test_a_member_goes_on_alone_or_further_with_new_episodes():
    constant = {"lr": 0.01, "entropy_weight": 0.01}
    first, *_ = shared(steps=40, **constant).runs
    with pytest.warns(canter.CanterWarning, match="was shared with other runs"):
        assert quick.train(first.folder, CartPoleVectorEnv, steps=48, threads=1, **constant).steps >= 48
    with pytest.warns(canter.CanterWarning, match="did not all stop at the same step"):
        assert all(read_score(run.folder).step >= 64 for run in shared(steps=64, **constant).runs)


def test_seed_batches_fill_the_processes_and_hold_only_runs_that_are_alike():
    def cohorts(processes, **settings):
        runs = Launch("ppo", Paid, SETTINGS | settings).runs
        return into_seed_batches(runs, runs, processes)

    assert list(map(len, cohorts(2, seeds=5))) == [2, 3]
    assert list(map(len, cohorts(2, seeds=66))) == [16, 17, 16, 17]
    by_gamma = cohorts(2, grid={"gamma": [0.5, 0.9], "lr": [0.1, 0.2]})
    assert [[run.member.grid["gamma"] for run in cohort] for cohort in by_gamma] == [[0.5] * 4, [0.9] * 4]


def test_what_cannot_be_vectorised_is_refused_with_the_reason(monkeypatch):
    with pytest.raises(canter.CanterError, match="vectorize cannot combine with asynchronous"):
        launch(vectorize=True, asynchronous=True)
    with pytest.raises(canter.CanterError, match="--vectorize is for several runs"):
        run_train(["ppo", "CartPole-v1", "--vectorize"])
    with pytest.raises(canter.CanterError, match="vectorize cannot combine with asynchronous"):
        canter.tune("ppo", "CartPole-v1", vectorize=True, asynchronous=True)
    with pytest.warns(canter.CanterWarning, match="did not make a vector environment of that size"):
        launch(envs=lambda num_envs: CartPoleVectorEnv(2), vectorize=True, out="deaf")
    monkeypatch.setattr("canter.training.execution.seed_batch.available_memory", lambda: 1000)
    with pytest.warns(canter.CanterWarning, match="experience of 2 vectorised runs needs"):
        launch(vectorize=True)


def test_runs_share_environments_as_if_their_study_had_never_been_interrupted():
    runs = Launch("ppo", CartPoleVectorEnv, SETTINGS | {"grid": {"gamma": [0.5, 0.6, 0.7]}}).runs
    later = into_seed_batches(runs, runs, 2)[2:]
    assert into_seed_batches(runs, [run for cohort in later for run in cohort], 2) == later


def test_long_episodes_are_not_cut_short_to_keep_the_history_short(monkeypatch):
    monkeypatch.setattr("canter.envs.stepping.resuming.MAX_ROUNDS", 2)
    study = launch(envs=Numbered, seeds=1, steps=60, vectorize=True)
    assert list(read_episodes(RunFolder(study.runs[0].folder).episodes_path)["length"]) == [3] * 20


def test_members_that_draw_from_the_global_generators_equal_lone_runs():
    class Draws(canter.Callback):
        def on_step(self, training):
            training.log("drawn", torch.rand(()).item() + np.random.random())

    assert_same_runs(launch(vectorize=True, callbacks=[Draws()]), launch(out="alone", callbacks=[Draws()]))
