"""Natural ways to write an agent of one's own work, and mistakes that would be silent are named."""

import copy
import dataclasses
import enum
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter.agents import DQN, PPO, SAC
from canter.agents.registry import ALGORITHMS
from canter.core.errors import CanterError, CanterWarning
from canter.envs.probes import ConstantReward, Recall
from canter.runs.config import resolve_config

QUIET = {"steps": 64, "hidden": (8,), "compile": "off", "progress": False, "eval_every_steps": 0}
REPLAY = QUIET | {"warmup_steps": 32, "batch_size": 8}
ROLLOUT = QUIET | {"num_envs": 2, "rollout_steps": 8, "epochs": 1}


class Rare(ConstantReward):
    """Pays nothing before its 40th episode."""

    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.count += 1
        return obs, self.size * (self.count >= 40), *rest


class Sized(gym.Env):
    """One step, whose reward is drawn from NumPy's global generator, as is its dropped key."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size, width=1):
        self.size = size
        self.observation_space = gym.spaces.Dict(x=gym.spaces.Box(0, 1, (width,)), junk=gym.spaces.Box(0, 1, ()))

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.size > 1:
            np.random.seed(seed)
        return {"x": np.random.random(self.observation_space["x"].shape), "junk": np.nan}, {}

    def step(self, action):
        return self.reset()[0], self.size + np.random.random() / 10, True, False, {}


def train_sized(**settings):
    np.random.seed(0)
    return canter.train("ppo", Sized, env_kwargs={"size": 1}, drop_keys="junk", **ROLLOUT | settings)


@pytest.mark.parametrize("name", [name for name, entry in ALGORITHMS.items() if entry.sees == "any"])
def test_every_network_takes_a_head_of_ones_own(name):
    class Own(ALGORITHMS[name].load()):
        def make_head(self, features, outputs):
            return nn.Sequential(nn.Linear(features, outputs), nn.PReLU())

    env = ConstantReward(continuous=Own.takes == "continuous")
    with canter.Learner(Own, env.observation_space, env.action_space, **QUIET) as learner:
        assert any(isinstance(layer, nn.PReLU) for layer in learner.agent.modules())


@pytest.mark.parametrize(("parent", "env"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
def test_a_sampler_is_one_method(parent, env):
    class Inflated(parent):
        def sample(self, experience):
            batch = super().sample(experience)
            return dataclasses.replace(batch, reward=batch.reward + 1e4)

    assert canter.train(Inflated, env, **REPLAY).metrics["critic_loss"].item() > 9000


def test_a_head_that_is_swapped_in_too_late_is_refused_and_an_idle_network_is_warned_of():
    class Swapped(PPO):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.critic.head = nn.Linear(8, 1)

    class Idle(PPO):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.extra = nn.Linear(8, 1)

    with pytest.raises(CanterError, match="no longer holds"):
        canter.train(Swapped, "CartPole-v1", **ROLLOUT)
    with pytest.warns(CanterWarning, match="extra.weight has no optimiser"):
        canter.train(Idle, "CartPole-v1", **ROLLOUT)


def test_an_optimizer_that_ignores_the_schedule_is_warned_of_and_backward_works():
    class Habitual(DQN):
        def make_optimizer(self, parameters, lr):
            return torch.optim.SGD(parameters, lr=0.2)

        def update(self, batch, random):
            loss = batch.mean(self.critic_loss(batch, random)[0])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            return {"loss": loss}

    with pytest.warns(CanterWarning, match="fixed rate"):
        run = canter.train(Habitual, ConstantReward, normalize_reward=False, updates_per_round=20, **REPLAY)
    assert run.policy.inspect(ConstantReward().reset()[0])["value"] == pytest.approx(1, abs=0.05)


def test_a_subclass_may_retype_its_parents_settings_and_still_loads_without_its_code():
    class Mode(enum.Enum):
        PLAIN, FANCY = range(2)

    class Retyped(DQN):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Settings(DQN.Settings):
            lr: float = 1e-4
            epsilon: float = 0.1
            loss: Literal["huber", "squared", "other"] = "other"
            mode: Mode = Mode.PLAIN

    run = canter.train(Retyped, "CartPole-v1", mode="fancy", **REPLAY)
    assert (run.agent.settings.lr, run.agent.settings.mode) == (1e-4, Mode.FANCY)
    obs = np.ones(4, np.float32)
    assert canter.load(run.path).inspect(obs)["value"] == run.policy.inspect(obs)["value"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"gamma": 0.5}, "move it into `class Settings`"),
        ({"update": lambda self, batch, random: None}, "dict of metrics"),
        ({"update": lambda self, batch, random: {"rewards": batch.reward.repeat(9)}}, r"'rewards'.*\(72,\)"),
        ({"act": lambda self, obs, random, greedy: (~obs.mask).long().argmax(-1)}, "illegal action"),
    ],
)
def test_a_mistake_in_a_subclass_is_named(members, message):
    with pytest.raises(CanterError, match=message):
        canter.train(type("Mistaken", (DQN,), members), Recall, **REPLAY)


def test_a_copied_network_does_not_overwrite_the_memory_of_the_original():
    class Copied(DQN):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.stale = copy.deepcopy(self.q).requires_grad_(False)

    plain, copied = (canter.train(each, Recall, memory="gru", sequence_steps=2, **REPLAY) for each in (DQN, Copied))
    torch.testing.assert_close(copied.agent.q.state_dict(), plain.agent.q.state_dict())


def test_a_frozen_encoder_keeps_its_batch_statistics():
    class Frozen(nn.BatchNorm1d):
        def __init__(self, shapes):
            super().__init__(4)
            self.requires_grad_(False)

        def forward(self, leaves):
            return super().forward(leaves["obs"])

    assert not canter.train("dqn", "CartPole-v1", encoder=Frozen, **REPLAY).agent.q.body.encoder.running_mean.any()


def test_the_size_of_a_rare_first_reward_does_not_matter():
    small, large = (canter.train("dqn", Rare(size), **REPLAY).metrics["critic_loss"] for size in (1.0, 1024.0))
    assert small.tolist() == large.tolist()


def test_evaluation_has_arguments_of_its_own_and_leaves_the_global_generators_alone():
    plain, evaluated = train_sized(), train_sized(eval_every_steps=16, eval_env_kwargs={"size": 5})
    assert evaluated.episodes.equals(plain.episodes)
    assert evaluated.metrics["eval_return"].min() > 5
    assert canter.evaluate(plain.policy, Sized, env_kwargs={"size": 3}, episodes=2).mean > 3  # Despite the NaN.


@pytest.mark.parametrize(
    ("kwargs", "message"), [({}, "give it in eval_env_kwargs"), ({"size": 1, "width": 2}, "eval_env observes")]
)
def test_an_eval_env_that_cannot_serve_is_refused_before_training(kwargs, message, tmp_path):
    with pytest.raises(CanterError, match=message):
        train_sized(eval_env=Sized, eval_env_kwargs=kwargs, eval_every_steps=16, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_librarys_name_for_a_setting_gets_ours():
    with pytest.raises(CanterError, match="Did you mean 'rollout_steps'"):
        resolve_config("ppo", "CartPole-v1", {"n_steps": 8})


def test_an_override_of_a_hook_that_the_parent_lacks_is_warned_of():
    class Astray(canter.agents.PQN):
        def critic_loss(self, batch):
            raise NotImplementedError

    with pytest.warns(CanterWarning, match="critic_loss is never called"):
        canter.train(Astray, "CartPole-v1", **ROLLOUT)


def test_two_runs_in_one_process_keep_their_logs_apart(tmp_path):
    env = ConstantReward()
    learners = [
        canter.Learner("dqn", env.observation_space, env.action_space, out=out, **REPLAY) for out in ("a1", "b2")
    ]
    for _ in range(64):
        for learner in learners:
            learner.act(obs := env.reset()[0])
            learner.observe(1.0, obs, True)
    logs = [(tmp_path / out / "canter.log").read_text() for out in ("a1", "b2")]
    assert [("a1/curve.png" in log, "b2/curve.png" in log) for log in logs] == [(True, False), (False, True)]
