"""A finished run's replay as a table, against what its environment saw."""

import functools

import gymnasium
import numpy as np
import pytest
import quick
from gymnasium.spaces import Box, Discrete
from subjects import without_curve

import canter
from canter.envs.probes import CueMatching, Recall
from canter.runs.folder import RunFolder

IDLE = {"progress": False, "eval_every_steps": 0, "compile": "off", "hidden": (4,), "batch_size": 4, "preset": "none"}


def train(algorithm, env, steps, **settings):
    with without_curve():
        return canter.train(algorithm, env, steps=steps, warmup_steps=steps - 1, **IDLE | settings)


class Witnessed(gymnasium.Wrapper):
    def __init__(self, seen):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=5))
        self.seen = seen

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        before, (self.obs, reward, *rest) = self.obs, super().step(action)
        self.seen.append([*before, *action, reward, *self.obs, *rest[:2]])
        return self.obs, reward, *rest


@pytest.mark.parametrize("capacity", [100, 8])
def test_it_has_the_newest_steps_as_the_environment_had_them(capacity):
    seen = []
    table = train("sac", lambda: Witnessed(seen), 44, num_envs=2, env_workers=0, replay_capacity=capacity).replay
    assert list(table) == [
        *("row", "stream", "episode", "obs.0", "obs.1", "obs.2", "action.0", "reward"),
        *("next_obs.0", "next_obs.1", "next_obs.2", "terminated", "truncated"),
    ]
    assert len(table) == 44 if capacity == 100 else 8 <= len(table) < 44
    np.testing.assert_allclose(table.iloc[:, 3:].to_numpy(float), seen[-len(table) :], rtol=1e-6, atol=1e-6)
    assert table["row"].is_monotonic_increasing
    if capacity == 100:
        assert table["episode"].tolist() == [2 * (step // 10) + step % 2 for step in range(44)]


@pytest.mark.long
@pytest.mark.parametrize(
    "env",
    [functools.partial(Recall, 2), functools.partial(CueMatching, Box(0, 255, (10, 12, 3), np.uint8), Discrete(2))],
    ids=["nested and masked", "image"],
)
def test_it_is_data_for_another_run(env):
    table = train("dqn", env, 24, out="first").replay
    with without_curve():
        again = canter.train("cql", data=table[table["episode"] > 0], eval_env=env, updates=2, **IDLE)
    assert f"data: {(table['episode'] > 0).sum()} transitions" in RunFolder(again.path).log_path.read_text()


def test_a_run_without_a_replay_says_what_else_there_is():
    with pytest.raises(canter.CanterError, match=r"has no replay.*table=True"):
        _ = quick.train(steps=32).replay
