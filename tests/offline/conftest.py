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
        with pytest.warns(canter.CanterWarning, match="without a single update"):
            return canter.train(algorithm, env, out=tmp_path_factory.mktemp("run"), **quick | settings).policy

    return make


@pytest.fixture(scope="session")
def draw():
    """Columns of independent transitions from a finite MDP, each of whose rows may begin an episode."""

    def draw(mdp, behaviour, rows=20_000):
        generator = np.random.default_rng(0)

        def choose(chances):
            return (chances.cumsum(-1) < generator.random((rows, 1))).sum(-1)

        obs = np.arange(rows) % mdp.states
        action = choose(mdp.policy(behaviour)[obs])
        next_obs = choose(mdp.transitions[obs, action])
        columns = {"obs": obs, "action": action, "next_obs": next_obs, "first": mdp.start[obs] > 0}
        return columns | {name: getattr(mdp, kept)[obs, action, next_obs] for name, kept in _OF_A_STEP.items()}

    return draw


_OF_A_STEP = {"reward": "rewards", "terminated": "terminated"}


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
