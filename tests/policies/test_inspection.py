"""`inspect` on a batch, and what layers give."""

import numpy as np
import pytest
import torch

import canter
from canter.agents import DQN, PPO, SAC
from canter.core.errors import CanterError

OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
MASKS = np.array([[1, 1], [0, 1], [1, 0], [1, 1], [0, 1]], bool)


def untrained(algorithm, env="CartPole-v1", **settings):
    tiny = {"steps": 8, "hidden": (6,), "compile": "off", "progress": False, "eval_every_steps": 0}
    with pytest.warns(canter.CanterWarning, match="untrained"):
        return canter.train(algorithm, env, **tiny | settings).policy


@pytest.fixture
def policy():
    return untrained(DQN)


def test_each_row_is_what_inspect_gives_and_the_head_reads_the_features(policy):
    found = policy.inspect_batch(OBS, MASKS, features=True)
    for row, (obs, mask) in enumerate(zip(OBS, MASKS, strict=True)):
        one = policy.inspect(obs, mask, features=True)
        assert (list(one), type(one["value"])) == (["features", "q", "value"], float)
        for name, value in one.items():
            np.testing.assert_allclose(found[name][row], value, atol=1e-6)
    head = policy.agent.q.head(torch.tensor(found["features"])).detach().numpy()
    np.testing.assert_allclose(found["q"], np.where(MASKS, head, -np.inf), atol=1e-6)
    named = policy.inspect_batch(OBS, features=["q.body.hidden.0", "q.head"])
    np.testing.assert_array_equal(named["q.body.hidden.0"].clip(0), found["features"])
    assert not any(layer._forward_hooks for layer in policy.agent.modules())

    with pytest.raises(CanterError, match=r"no layer 'q.haed'.*q.head"):
        policy.inspect_batch(OBS, features="q.haed")
    with pytest.raises(CanterError, match="inspect_batch"):
        policy.inspect(OBS)


def test_an_ensembles_members_come_after_the_rows():
    policy = untrained(SAC, "Pendulum-v1")
    found = policy.inspect_batch(OBS[:, :3], features=["features", "critics.head.0", "critics.head"])
    assert [found[name].shape for name in ("features", "critics.head.0")] == [(5, 6), (5, 2, 6)]
    np.testing.assert_allclose(found["critics.head"].min((1, 2)), found["value"], atol=1e-6)
    with pytest.raises(CanterError, match="gives a SquashedGaussian"):
        policy.inspect_batch(OBS[:, :3], features="actor")


def test_each_row_has_its_streams_memory_which_stays_as_it_is():
    policy = untrained(PPO, memory="gru", memory_size=4)
    policy.batch(OBS[:2])
    found, again = (policy.inspect_batch(OBS[2:4], features=True)["features"] for _ in range(2))
    np.testing.assert_array_equal(found, again)
    policy.reset()
    assert not np.allclose(policy.inspect_batch(OBS[2:], features=True)["features"][:2], found)
    policy(OBS[1])
    np.testing.assert_allclose(policy.inspect(OBS[3], features=True)["features"], found[1], atol=1e-6)


class OnlyActs(DQN):
    inspect, value, calls = canter.Agent.inspect, canter.Agent.value, 0

    def act(self, obs, random, greedy):
        self.calls += 1
        return super().act(obs, random, greedy)


def test_an_agent_that_only_acts_has_features_and_is_not_changed():
    policy = untrained(OnlyActs)
    calls = policy.agent.calls
    assert {name: each.shape for name, each in policy.inspect_batch(OBS, features=True).items()} == {"features": (5, 6)}
    assert policy.agent.calls == calls
