"""A policy that knows only the actions of its logs goes on in an environment that allows more."""

import functools

import numpy as np
import plant
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import canter
from canter.core.records import Obs
from canter.envs.probes import CueMatching

TABLE = plant.table().assign(power=lambda table: 3 + table["power"] / 2, gear=np.arange(30) % 2)
ROWS = TABLE[["temperature", "price"]].to_numpy(np.float32)
QUIET = {"progress": False, "compile": "off", "steps": 30, "eval_episodes": 2}


def wider(action=None):
    return functools.partial(CueMatching, Box(-9, 9, (2,)), action or Box(0, 10, (1,)))


def values(policy, kilowatts):
    (part,) = policy.codec.spaces.parts
    action = torch.full((len(ROWS), 1), 2 * (kilowatts - part.low[0]) / (part.high[0] - part.low[0]) - 1)
    obs = Obs(leaves={"obs": torch.from_numpy(ROWS)[:, None]})
    return [critics(obs, action).detach() for critics in (policy.agent.critics, policy.agent.critics_target)]


def test_iql_keeps_its_actions_and_its_values_in_real_units():
    offline = plant.train(TABLE, columns=plant.COLUMNS, updates=20, normalize_obs=False)
    tuned = canter.train("iql", wider(), init_from=offline.path, warmup_steps=20, lr=0, tau=1e-9, **QUIET)
    np.testing.assert_allclose(tuned.policy.batch(ROWS), offline.policy.batch(ROWS), atol=1e-4)
    before = values(offline.policy, 4.5)[0]  # Targets start from the critics themselves.
    np.testing.assert_allclose(values(tuned.policy, 4.5), [before, before], atol=1e-4)


def test_columns_in_another_order_keep_their_meaning():
    offline = plant.train(TABLE, columns=plant.COLUMNS, updates=20, normalize_obs=False)
    data = canter.Dataset(TABLE, plant.COLUMNS | {"obs": ["price", "temperature"]})
    tuned = canter.train("iql", wider(), init_from=offline.path, data=data, warmup_steps=20, lr=0, **QUIET)
    np.testing.assert_allclose(tuned.policy.batch(ROWS[:, ::-1]), offline.policy.batch(ROWS), atol=1e-4)


@pytest.mark.parametrize(
    ("first", "then", "action"), [("bc", "ppo", "power"), ("iql", "sac", "power"), ("bc", "dqn", "gear")]
)
def test_another_algorithm_has_it_as_a_teacher(first, then, action):
    offline = plant.train(TABLE, first, columns=plant.COLUMNS | {"action": action})
    env = wider(Discrete(3) if action == "gear" else None)
    small = {"rollout_steps": 8, "num_envs": 1} if then == "ppo" else {"warmup_steps": 25}
    tuned = canter.train(then, env, init_from=offline.path, cloning_updates=2, **small, **QUIET)
    assert tuned.metrics["teacher_return"].max() == canter.evaluate(offline.policy, env, episodes=2).mean


def test_what_cannot_be_carried_over_is_refused_before_any_step(train_briefly):
    offline = plant.train(TABLE, "td3-bc", columns=plant.COLUMNS)
    with pytest.raises(canter.CanterError, match=r"inferred from its data.*action_space=env.action_space"):
        canter.train("td3", wider(), init_from=offline.path, **QUIET)
    with pytest.raises(canter.CanterError, match="not those of this environment"):
        canter.evaluate(offline.policy, wider(Box(4, 10, (1,))))
    online = train_briefly("ppo", Box(-9, 9, (2,)), Box(3, 5, (1,)))
    with pytest.raises(canter.CanterError, match="The teacher's actions"):
        canter.train("sac", wider(), teacher=online.policy, **QUIET)


def test_a_clone_that_has_narrowed_explores_again_in_an_environment():
    offline = plant.train(
        TABLE.assign(power=np.where(TABLE.index % 9, 3.5, 4.5)), columns=plant.COLUMNS, updates=200, lr=0.05
    )
    tuned = canter.train("iql", wider(Box(3.5, 4.5, (1,))), init_from=offline.path, warmup_steps=20, **QUIET)
    assert [run.agent.actor.log_std.exp().item() for run in (offline, tuned)] == pytest.approx([0.05, 0.25], abs=0.02)
