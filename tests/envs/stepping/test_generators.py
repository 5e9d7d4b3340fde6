import contextlib
import random
from functools import partial

import gymnasium
import numpy as np
import pandas as pd
import pytest
import quick
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.random import normal
from pettingzoo import ParallelEnv

import canter
from canter.envs.diagnosis import diagnose
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import open_envs
from canter.envs.stepping.generators import building, may_draw

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


def draw():
    return random.gauss(0, 1) + np.random.randn() + torch.rand(()).item()


def callers_state():
    return (
        random.getstate(),
        repr(np.random.get_state()[1].tolist()),
        np.random.get_state()[2:],
        torch.get_rng_state().tolist(),
    )


class Quiet(gymnasium.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), self.pay(), False, self.time == 5, {}

    def pay(self):
        return np.random.default_rng(self.time).random()


class Noisy(Quiet):
    def __init__(self):
        self.bias = draw()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + draw(), {}

    def pay(self):
        return self.bias + draw()


class NoisyTeam(ParallelEnv):
    possible_agents, metadata = ("a", "b"), {}

    def observation_space(self, agent):
        return Quiet.observation_space

    def action_space(self, agent):
        return Quiet.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: [draw()] for agent in self.agents}, {}

    def step(self, actions):
        self.time += 1
        self.agents = self.agents * (self.time < 5)
        return (
            dict.fromkeys(actions, (0.0,)),
            {agent: draw() for agent in actions},
            dict.fromkeys(actions, not self.agents),
            {},
            {},
        )


KINDS = {
    "plain": Noisy,
    "sync": lambda: SyncVectorEnv([Noisy] * 2),
    "async": lambda: AsyncVectorEnv([Noisy] * 2),
    "team": NoisyTeam,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long(but_first=True)
def test_a_run_repeats_resumes_and_leaves_the_callers_generators_alone(kind, tmp_path):
    train = partial(quick.train, env=KINDS[kind], steps=64)
    draw()  # Each now has a second normal number waiting.
    before = callers_state()
    whole = train(tmp_path / "whole").episodes
    assert callers_state() == before
    assert whole["return"].is_unique

    evaluating = {"eval_every_steps": 20, "eval_episodes": 2}
    draw()
    train(tmp_path / "broken", callbacks=[quick.At(26, lambda training: training.stop())], **evaluating)
    assert train(tmp_path / "broken", **evaluating).episodes.equals(whole)


def test_workers_and_another_seed(advance):
    def arrivals(seed, workers=0):
        with open_envs(EnvFactory(Noisy), EnvOptions(), count=2, seed=seed, workers=workers) as envs:
            envs.reset()
            return advance(envs, 12)

    assert arrivals(0, workers=1) == arrivals(0) != arrivals(1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_evaluation_repeats_whatever_the_policy_draws(kind):
    before = callers_state()
    first = canter.evaluate(lambda obs: 0, KINDS[kind], episodes=3).returns
    assert callers_state() == before
    draw()
    assert canter.evaluate(lambda obs: int(draw() > 0), KINDS[kind], episodes=3).returns.tolist() == first.tolist()
    assert len(set(first)) == 3


def test_an_environment_that_seeds_numpy_itself_gets_the_numbers_that_it_would_alone(advance):
    class Fixed(Quiet):
        def reset(self, *, seed=None, options=None):
            np.random.seed(7)
            return super().reset(seed=seed)

        def pay(self):
            return np.random.randn()

    with open_envs(EnvFactory(Fixed), EnvOptions(), count=2, seed=0) as envs:
        envs.reset()
        rewards = [record["reward"] for record in advance(envs, 5)[::2]]
    assert rewards == [[each, each] for each in np.random.RandomState(7).randn(5)]


def test_an_environment_that_samples_its_spaces_repeats():
    class Sampling(Quiet):
        def __init__(self):
            self.observation_space = spaces.Box(0, 1, (1,))

        def pay(self):
            return self.observation_space.sample().item()

    first, second = (canter.evaluate(lambda obs: 0, Sampling, episodes=2).returns.tolist() for _ in range(2))
    assert first == second
    assert diagnose(EnvFactory(Sampling), EnvOptions(), episodes=3).resumes_exactly


def test_a_check_finds_that_it_repeats_and_resumes():
    found = diagnose(EnvFactory(Noisy), EnvOptions(), episodes=3)
    assert found.seeding_repeats
    assert found.resumes_exactly


def local_import(self):
    import random

    return random.random()


@pytest.mark.parametrize(
    "pay",
    [
        lambda self: normal(),
        lambda self: np.random.seed(0),
        lambda self, pick=random.random: pick(),
        lambda self: sum(np.random.rand() for _ in range(2)),
        lambda self: pd.Series([1, 2]).sample().item(),
        staticmethod(partial(np.random.uniform, 0, 1)),
        local_import,
    ],
)
def test_every_way_to_draw_is_noticed(pay):
    assert may_draw(gymnasium.wrappers.TimeLimit(type("Own", (Quiet,), {"pay": pay})(), 5))


@pytest.mark.parametrize(
    "env", [Quiet, "CartPole-v1", "Hopper-v5", "MinAtar/Breakout-v1", lambda: SyncVectorEnv([Quiet])]
)
def test_an_environment_that_cannot_draw_pays_nothing(env):
    with open_envs(EnvFactory(env), EnvOptions(), count=1, seed=0) as envs:
        assert not envs.swaps_generators


class Jittery(canter.agents.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("offset", torch.tensor(draw()))

    def learn(self, experience):
        for metrics in super().learn(experience):
            yield metrics | {"drawn": self.offset + draw()}


class Drawing(canter.Callback):
    def on_step(self, training):
        training.log("noise", draw())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_agent_and_a_callback_that_draw_repeat_and_resume(asynchronous, tmp_path):
    train = partial(quick.train, env=Noisy, algorithm=Jittery, steps=200, asynchronous=asynchronous)
    before = callers_state()
    whole = train(tmp_path / "whole", callbacks=[Drawing()]).metrics
    assert callers_state() == before
    draw()
    train(tmp_path / "broken", callbacks=[Drawing(), quick.At(106, lambda training: training.stop())])
    assert train(tmp_path / "broken", callbacks=[Drawing()]).metrics.equals(whole)


def test_a_recording_plays_the_episodes_of_an_evaluation_whatever_render_draws(tmp_path):
    class Flickering(Noisy):
        def render(self):
            return np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)

    filmed = canter.record(lambda obs: 0, Flickering, tmp_path / "frames")
    assert filmed.mean == canter.evaluate(lambda obs: 0, Flickering, episodes=1).mean


def test_slots_that_are_not_forked_draw_from_seeds_of_their_own_as_they_are_built():
    def make():
        import gymnasium
        import numpy as np

        env = gymnasium.make("CartPole-v1").unwrapped
        env.drawn = np.random.random()
        return env

    def drawn():
        with building(7):
            envs = AsyncVectorEnv([make] * 2, context="spawn")
        with contextlib.closing(envs):
            return envs.get_attr("drawn")

    first = drawn()
    assert first == drawn()
    assert first[0] != first[1]
