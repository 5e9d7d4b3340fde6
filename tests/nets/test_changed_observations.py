"""What user code makes of an observation is what a network sees, with memory too."""

import copy
import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from feeder import Feeder, seeded
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.core.records import borrowed
from canter.nets.memory import history_of

AGENTS = canter.agents
SMALL = {"steps": 64, "hidden": (8,), "preset": "none", "compile": "off", "progress": False, "eval_every_steps": 0}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_steps": 4, "normalize_obs": False}
REPLAY = {"warmup_steps": 40, "batch_size": 16}
ROLLOUT = {"num_envs": 2, "rollout_steps": 8}


def train(algorithm, env="CartPole-v1", **settings):
    return canter.train(algorithm, env, **SMALL | settings)


def weights(run):
    return torch.cat([weight.detach().flatten() for weight in run.agent.parameters()])


def replaced(obs):
    return dataclasses.replace(obs, leaves={"obs": -obs.leaves["obs"]})


def assigned(obs):
    obs.leaves["obs"] = -obs.leaves["obs"]
    return obs


def in_place(obs):
    obs.leaves["obs"].neg_()
    return obs


def in_a_copy(obs):
    return in_place(copy.deepcopy(obs))


def mirrored(env):
    return gymnasium.wrappers.TransformObservation(env, np.negative, None)


def changing(parent, change):
    def both(batch):
        return dataclasses.replace(batch, obs=change(batch.obs), next_obs=change(batch.next_obs))

    class Changing(parent):
        def act(self, obs, random, greedy):
            return super().act(change(obs), random, greedy)

        def update(self, batch, random):
            return super().update(both(batch), random)

    class ChangingTargets(Changing):
        def target(self, batch):
            return super().target(both(batch))

    return ChangingTargets if parent is AGENTS.PPO else Changing


@pytest.mark.parametrize("change", [replaced, assigned, in_place, in_a_copy])
def test_changing_a_rollouts_observations_is_as_if_the_environment_had(change):
    settings = MEMORY | ROLLOUT | {"epochs": 1, "frame_stack": 2}
    mine, wrapped = train(changing(AGENTS.PPO, change), **settings), train("ppo", wrappers=[mirrored], **settings)
    assert torch.equal(weights(mine), weights(wrapped))


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.long
def test_every_way_of_changing_a_replays_observations_gives_one_result():
    settings = MEMORY | REPLAY | {"n_step": 2, "optimizer": "sgd", "lr": 0.1}
    expected = weights(train(changing(AGENTS.DQN, replaced), **settings))
    assert not torch.allclose(weights(train("dqn", **settings)), expected, atol=1e-3)
    for change, mode in [(assigned, "off"), (in_place, "off"), (replaced, "on"), (in_place, "on"), (in_a_copy, "on")]:
        assert torch.allclose(
            weights(train(changing(AGENTS.DQN, change), **settings, compile=mode)), expected, atol=1e-5
        )


def sequences(seed, n, burn_in):
    feeder = Feeder(2, 400, frames=2, seed=seed)
    feeder.wander(40)
    return feeder.replay(n=n, sequence_steps=5, burn_in=burn_in).sample(40)


@seeded
@given(seed=st.integers(0, 999), n=st.integers(1, 3), burn_in=st.integers(0, 2))
def test_an_unchanged_copy_keeps_its_whole_history(seed, n, burn_in):
    batch = sequences(seed, n, burn_in)
    assert history_of(borrowed(batch).next_obs) is borrowed(batch).next_obs.history
    for obs in (batch.obs, batch.next_obs):
        history = history_of(obs)
        assert torch.equal(history.linked, obs.history.linked)
        assert torch.equal(history.leaves["x"], obs.history.leaves["x"])


@seeded
@given(seed=st.integers(0, 999), n=st.integers(1, 3), burn_in=st.integers(0, 2))
def test_no_unchanged_step_leads_to_a_changed_one(seed, n, burn_in):
    batch = sequences(seed, n, burn_in)
    for obs in (batch.obs, batch.next_obs):
        obs.leaves["x"].neg_()
        history = history_of(obs)
        is_changed = history.leaves["x"][..., -1] < 0
        assert torch.equal(history.leaves["x"][..., -1].gather(0, obs.position), obs.leaves["x"][..., -1])
        assert torch.equal(history.linked[1:], obs.history.linked[1:] & is_changed[:-1])


def test_a_changed_carry_starts_the_sequence():
    obs = sequences(0, 1, 2).obs
    history = history_of(dataclasses.replace(obs, carry={"c": 0 * obs.carry["c"]}))
    assert not history.linked[2].any()
    assert not history.carry["c"][2].any()


class Masked(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.array([False, True, True])}

    def step(self, action):
        return 0, float(action), False, True, self.reset()[1]


def test_a_mask_that_act_narrows_holds_in_the_warm_up():
    class Careful(AGENTS.DQN):
        def act(self, obs, random, greedy):
            return super().act(dataclasses.replace(obs, mask=obs.mask & (torch.arange(3) < 2)), random, greedy)

    assert set(train(Careful, Masked, **REPLAY).episodes["return"]) == {1}


@pytest.mark.parametrize("parent", [AGENTS.DQN, AGENTS.C51, AGENTS.PPO, AGENTS.OptionCritic, AGENTS.QLearning])
def test_an_obs_without_the_mask_is_refused(parent):
    class Forgetful(parent):
        def act(self, obs, random, greedy):
            return super().act(canter.Obs(leaves=obs.leaves, carry=obs.carry), random, greedy)

    with pytest.raises(canter.CanterError, match="without a mask"):
        canter.train(Forgetful, Masked, steps=8, progress=False, eval_every_steps=0, compile="off")


def test_an_obs_without_the_state_is_refused():
    with pytest.raises(canter.CanterError, match="without its state"):
        train(changing(AGENTS.DQN, lambda obs: canter.Obs(leaves=obs.leaves)), **MEMORY)


def test_memory_may_keep_to_the_raw_observation_as_in_the_first_format():
    class Blinded(AGENTS.DQN):
        def act(self, obs, random, greedy):
            return super().act(dataclasses.replace(obs, leaves={"obs": 0 * obs.leaves["obs"]}), random, greedy)

    for raw in (False, True):
        policy, memories = train(Blinded, remember_raw_obs=raw, **MEMORY, **REPLAY).policy, []
        for obs in np.eye(4)[:2]:
            policy.reset()
            policy(obs)
            memories.append(policy.memory["state0"].tolist())
        assert (memories[0] != memories[1]) == raw
