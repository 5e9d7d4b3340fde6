import warnings

import gymnasium
import numpy as np
import pytest

import canter


@pytest.fixture(scope="session")
def make_policy(tmp_path_factory):
    """An untrained policy: the estimators must find its value, whatever that is."""

    def make(env, algorithm="ppo", **settings):
        quick = {"steps": 8, "hidden": (8,), "preset": "none", "compile": "off", "progress": False}
        quick |= {"num_envs": 1, "eval_every_steps": 0}
        with warnings.catch_warnings(action="ignore", category=canter.CanterWarning):
            return canter.train(algorithm, env, out=tmp_path_factory.mktemp("run"), **quick | settings).policy

    return make


@pytest.fixture(scope="session")
def draw():
    """Columns that hold each transition of a finite MDP exactly as often as expected, with all states alike."""

    def draw(mdp, behaviour):
        counts = np.rint(1300 * mdp.policy(behaviour)[..., None] * mdp.transitions).astype(int)
        obs, action, next_obs = step = tuple(np.indices(counts.shape).reshape(3, -1).repeat(counts.ravel(), 1))
        columns = {"obs": obs, "action": action, "next_obs": next_obs, "first": mdp.start[obs] > 0}
        return columns | {"reward": mdp.rewards[step], "terminated": mdp.terminated[step]}

    return draw


@pytest.fixture(scope="session")
def play():
    """Columns of whole episodes, as lists of rows, from an environment and a function that acts."""

    def play(env, act, episodes):
        env = gymnasium.make(env) if isinstance(env, str) else env
        env.action_space.seed(0)
        rows = []
        for number in range(episodes):
            obs, ended = env.reset(seed=number)[0], False
            while not ended:
                action = env.action_space.sample() if act is None else act(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                rows.append((obs, action, reward, next_obs, terminated, truncated))
                obs, ended = next_obs, terminated or truncated
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    return play
