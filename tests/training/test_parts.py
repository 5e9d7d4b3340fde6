"""Sources, transforms and reward channels that the loop has never heard of."""

import dataclasses
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, no_stray_warnings

import canter
from canter.accel.cpu.program import TraceCache
from canter.core.errors import CanterWarning, EnvError, RunError, SettingError
from canter.experience.transform import Transform
from canter.runs.config import resolve_config
from canter.training.execution.seed_batch import train_together
from canter.training.sources.simple import SimpleSource
from canter.training.train import train_with

pytestmark = no_stray_warnings

COMMON = {"compile": "off", "progress": False, "eval_every_steps": 0, "hidden": (8,), "log_every_steps": 20}
DQN = COMMON | {"warmup_steps": 20, "batch_size": 16, "update_every_steps": 2, "lr": 0.02}
PPO = COMMON | {"num_envs": 1, "rollout_steps": 16, "batch_size": 8, "epochs": 2, "lr": 0.02}


class Forgetful(SimpleSource):
    """Shows a bit, and pays for naming it. Each call takes two one-step episodes."""

    def __init__(self, config):
        super().__init__(config, spaces.Discrete(2), spaces.Discrete(2))
        self.shown = 0

    def begin(self, collector):
        self.start_episode(collector, 0, self.shown // 3 % 2)

    def collect(self, collector, step):
        episodes = []
        for now in (step, step + 1):
            (action,) = self.act(collector, now)
            result = 0, float(action == self.shown // 3 % 2), True, False, {"text": "is not logged"}
            episodes += self.record(collector, now, [result])[1]
            self.shown += 1
            self.begin(collector)
        return 2, episodes


class Bits(Forgetful):
    def get_state(self):
        return {"shown": self.shown}

    def set_state(self, state):
        self.shown = state["shown"]


class Opposite(Transform):
    def __init__(self, context):
        self.updates = 0

    def reward(self, steps):
        return -steps.reward

    def after_update(self):
        self.updates += 1
        return {"return": -self.updates}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class Flipped(Transform):
    def batch(self, batch):
        return dataclasses.replace(batch, action=1 - batch.action)


@pytest.mark.parametrize(("algorithm", "settings"), [("dqn", DQN), ("ppo", PPO), ("dqn", DQN | {"asynchronous": True})])
@pytest.mark.parametrize(("transforms", "best"), [((), [0, 1]), ([Opposite], [1, 0])])
@pytest.mark.long(but_first=True)
def test_an_agent_learns_from_a_new_source_through_a_new_transform(algorithm, settings, transforms, best):
    run = train_with(algorithm, source=Bits, transforms=transforms, steps=400, **settings)
    assert [run.policy(bit) for bit in (0, 1)] == best
    assert run.episodes["step"].tolist() == list(range(1, 401))
    assert set(run.episodes["return"]) == {0, 1}  # What is reported stays raw.
    assert run.metrics["return"].min() >= 0
    assert ("Opposite/return" in run.metrics) == bool(transforms)


@pytest.mark.parametrize(("algorithm", "settings"), [("dqn", DQN), ("pqn", PPO)])
def test_a_transform_revises_whole_batches(algorithm, settings):
    run = train_with(algorithm, source=Bits, transforms=[Flipped], steps=400, **settings)
    assert [run.policy(bit) for bit in (0, 1)] == [1, 0]


def test_both_resume_to_the_bit():
    parts = {"source": Bits, "transforms": [Opposite, Opposite], "steps": 100, **DQN}
    assert not train_with("dqn", out="broken", callbacks=[StopAt(50)], **parts).finished
    assert_same_run(*(train_with("dqn", out=out, **parts).path for out in ("broken", "whole")))


def test_a_source_that_saves_nothing_begins_again_and_says_so():
    train_with("dqn", source=Forgetful, out="run", steps=100, callbacks=[StopAt(50)], **DQN)
    with pytest.warns(CanterWarning, match="not exact.*Forgetful has no get_state"):
        assert train_with("dqn", source=Forgetful, out="run", steps=100, **DQN).finished


def test_a_collector_takes_time_steps_that_are_not_its_own():
    class Copying(Bits):
        def record(self, collector, step, results):
            self.writer.write_step(0, *results[0])
            copy = dataclasses.replace(self.time_step, reward=self.time_step.reward + 5)
            self._in_episode[0] = False
            return collector.record(copy, step, {0: {}})

    assert set(train_with("dqn", source=Copying, steps=30, **DQN).episodes["return"]) == {5, 6}


ENDING = 0, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (["act", [ENDING], "act"], "needs a start_episode"),
        (["act", "start"], "First record its ending"),
        (["act", [ENDING, ENDING]], "a result for each of 1 streams"),
        ([[ENDING]], "must call act"),
    ],
)
def test_a_source_that_does_things_out_of_order_is_stopped(calls, message):
    class Careless(Bits):
        def collect(self, collector, step):
            for call in calls:
                if isinstance(call, list):
                    self.record(collector, step, call)
                else:
                    self.act(collector, step) if call == "act" else self.begin(collector)

    with pytest.raises(EnvError, match=f"Careless.*{message}"):
        train_with("dqn", source=Careless, steps=30, **DQN)


def test_a_run_does_not_go_on_without_its_transform():
    train_with("dqn", "CartPole-v1", transforms=[Opposite], out="run", steps=100, callbacks=[StopAt(50)], **DQN)
    with pytest.raises(RunError, match="Opposite is gone"):
        canter.train("dqn", "CartPole-v1", out="run", steps=100, **DQN)


def test_the_weights_of_a_transform_follow_from_the_seed():
    class Bonus(Transform):
        def __init__(self, context):
            self.layer = torch.nn.Linear(1, 1)

        def reward(self, steps):
            return self.layer(steps.reward[:, None])[:, 0]

    assert_same_run(*(train_with("dqn", source=Bits, transforms=[Bonus], steps=60, **DQN).path for _ in range(2)))


def test_what_cannot_apply_is_refused():
    class Relabels(Transform):
        def relabel(self, window, episodes, spec, generator):
            return window

    with pytest.raises(SettingError, match="Relabels relabels what a replay draws"):
        train_with("ppo", source=Bits, transforms=[Relabels], **PPO)
    with pytest.raises(SettingError, match="num_envs=8 cannot apply: what you handed over has 1"):
        train_with("dqn", source=Bits, num_envs=8, **DQN)


def test_a_member_of_a_seed_batch_that_cannot_start_leaves_no_folder():
    config = resolve_config("dqn", "CartPole-v1", DQN | {"out": "run"})
    assert isinstance(train_together([config], [["no callback"]], False, TraceCache())[0], SettingError)
    assert not Path("run").exists()


class Wear(gymnasium.Env):
    """Three steps, which earn 1 each and cost 8, 16 and 32."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"cost": 0.0}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, self.time == 3, False, {"cost": 4.0 * 2**self.time}


class Costed(canter.agents.DQN):
    class Settings(canter.agents.DQN.Settings):
        def needs(self):
            return dataclasses.replace(super().needs(), channels=("cost",))

    def learn(self, experience):
        batch = self.sample(experience)
        rows = torch.stack([batch.obs.leaves["obs"][:, -1], batch.reward, batch.channels["cost"], batch.info["cost"]])
        self.rows = np.unique(rows.T.numpy(), axis=0)
        yield {}


@pytest.mark.parametrize(
    ("n_step", "rows"),
    [(1, [[0, 1, 8, 8], [1, 1, 16, 16], [2, 1, 32, 32]]), (2, [[0, 1.5, 16, 8], [1, 1.5, 32, 16], [2, 1, 32, 32]])],
)
def test_a_channel_is_folded_as_the_reward_is_and_info_is_not(n_step, rows):
    settings = DQN | {"gamma": 0.5, "n_step": n_step, "normalize_reward": False, "batch_size": 64}
    assert canter.train(Costed, Wear, steps=30, info_keys=("cost",), **settings).agent.rows.tolist() == rows


def test_a_channel_that_is_not_among_the_info_keys_is_refused():
    with pytest.raises(SettingError, match=r"info\['cost'\].*Add it to info_keys"):
        canter.train(Costed, Wear, steps=30, **DQN)
