"""What PPO adapts within a run, and the greedy action that allows for clipping."""

import math

import gymnasium
import numpy as np
import pytest
import quick
import torch
from equations import batch_for, make
from gymnasium.spaces import Box, Dict, Discrete
from torch import tensor

import canter
from canter.agents import PPO
from canter.agents.policy.adaptive_lambda import LONGEST, SHORTEST, AdaptiveLambda
from canter.core.random import Random
from canter.maths.distributions import Categorical, ClippedGaussian, Gaussian, Hybrid, MultiCategorical, overshoot
from canter.maths.losses import folded_gradient
from canter.maths.returns import generalized_advantage, lengthened_advantage
from canter.runs.log_tables import read_metrics

QUIET = {"progress": False, "eval_every_steps": 0}


def test_a_lengthened_advantage_is_that_of_the_longer_trace():
    torch.manual_seed(0)
    reward, value, next_value = torch.randn(3, 9, 4)
    steps = reward, 0.9 * (torch.rand(9, 4) > 0.2), torch.rand(9, 4) > 0.2
    short, long = (generalized_advantage(*steps, value, next_value, trace) for trace in (0.5, 0.95))
    torch.testing.assert_close(lengthened_advantage(short, *steps[1:], 0.5, 0.95), long)


def test_a_folded_gradient_adds_up_its_pieces_and_leaves_out_frozen_weights():
    used, unused, frozen = torch.ones(5, requires_grad=True), torch.ones(1, requires_grad=True), torch.ones(2)
    value = (used * torch.arange(1.0, 6)).sum() + frozen.sum()
    assert folded_gradient(value, [used, frozen, unused], 4).tolist() == [6, 2, 3, 4]
    assert folded_gradient(frozen.sum(), [frozen], 2).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("effect", "predicted", "horizon"),
    [(0, 0, SHORTEST), (1, 0, LONGEST), (0, 30, LONGEST)],
    ids=["noise", "a late effect", "noise that is small beside the values"],
)
def test_the_trace_shrinks_only_where_later_errors_are_noise(effect, predicted, horizon):
    torch.manual_seed(0)
    shape, weight, trace = (128, 8), torch.zeros(16, requires_grad=True), AdaptiveLambda()
    steps = {"discount": torch.ones(shape), "continues": torch.ones(shape, dtype=torch.bool)}
    batch, nothing = batch_for(make(PPO), shape, **steps), torch.zeros(shape)
    for _ in range(60):
        score = torch.randn(*shape, 16)  # The gradient of each action's log-probability.
        errors = torch.randn(shape) + effect * score[..., 0].roll(30, 0)
        advantage = generalized_advantage(errors, *steps.values(), nothing, nothing, trace.now)
        trace.adapt(batch, predicted * torch.randn(shape), advantage, score @ weight, [weight])
    assert 1 / (1 - trace.now.item()) == pytest.approx(horizon, rel=0.25)


class Aim(gymnasium.Env):
    """One step, which pays for being near `best`, with noise."""

    observation_space = Box(0, 1, (1,), np.float32)

    def __init__(self, best=2.0, mixed=False, noise=0.0):
        self.best, self.mixed, self.noise, number = best, mixed, noise, Box(0, 10, (1,), np.float32)
        self.action_space = Dict(choice=Discrete(2), number=number) if mixed else number

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        error = float((action["number"] if self.mixed else action)[0]) - self.best
        reward = self.np_random.normal(-(error**2), self.noise)
        return np.ones(1, np.float32), reward, not self.noise, False, {}


@pytest.mark.parametrize(
    ("best", "mixed"), [(2, True), *(pytest.param(best, False, marks=pytest.mark.long) for best in (2, 12))]
)
@pytest.mark.long
def test_the_greedy_action_is_the_best_one_near_a_bound_and_at_it(best, mixed, tmp_path):
    task = {"env_kwargs": {"best": best, "mixed": mixed}, "num_envs": 32, "rollout_steps": 32}
    canter.train("ppo", Aim, steps=20_000, out=tmp_path, **task, **QUIET)
    action = canter.load(tmp_path)(np.ones(1, np.float32))
    assert (action["number"] if mixed else action)[0] == pytest.approx(min(best, 10), abs=0.4)


def test_a_run_logs_a_trace_that_shrinks_under_noise_and_a_given_one_stays(tmp_path):
    small = {"steps": 8_192, "rollout_steps": 32, "epochs": 1, "hidden": (8,), "log_every_steps": 1_024}
    noisy = {"env_kwargs": {"noise": 1e3, "max_episode_steps": 500}, **small, **QUIET}
    spec = gymnasium.envs.registration.EnvSpec("NoisyAim-v0", Aim)

    def make_env(**arguments):
        return gymnasium.make(spec, **arguments)

    agent = canter.train("ppo", make_env, out=tmp_path / "auto", **noisy).agent
    logged = read_metrics(tmp_path / "auto" / "metrics.csv")["gae_lambda"].dropna().tolist()
    assert logged[0] > 0.9 > 0.85 > max(logged[-1], agent.settings.gae_lambda)
    canter.train("ppo", make_env, out=tmp_path / "given", gae_lambda=0.9, init_from=tmp_path / "auto", **noisy)
    assert "gae_lambda" not in read_metrics(tmp_path / "given" / "metrics.csv")


def test_the_greedy_number_is_the_mean_of_the_clipped_samples():
    low, high = tensor([-1, -1, 0, -math.inf, 0.5]), tensor([1, 1, math.inf, math.inf, 0.5])
    mean, log_std = tensor([-0.9, 1.7, 0, 3, 0]), tensor([0.0, -0.5, 0, 1, 0])
    samples = ClippedGaussian(mean.expand(200_000, 5), log_std, low, high).sample(Random(0))
    greedy = ClippedGaussian(mean, log_std, low, high).mode()
    torch.testing.assert_close(greedy, samples.clamp(low, high).mean(0), atol=0.02, rtol=0)
    assert greedy[2:].tolist() == pytest.approx([1 / math.sqrt(2 * math.pi), 3, 0.5], abs=1e-6)


def test_only_a_mean_more_than_a_deviation_beyond_its_bound_overshoots():
    numbers = Gaussian(tensor([[-3.5, 1.4, 2.0], [0.0, 0, 0]]), tensor(0.5).log())
    for policy in (numbers, Hybrid(MultiCategorical(torch.zeros(2, 1, 2)), numbers)):
        assert overshoot(policy).tolist() == pytest.approx([2**2 + 0.5**2, 0])
    assert overshoot(Categorical(torch.zeros(2))) is None


@pytest.mark.parametrize(("weight", "returns"), [(0.3, True), (0, False)])
def test_a_mean_far_beyond_its_bound_is_called_back(weight, returns):
    push = quick.At(2, lambda training: training.agent.actor.head.bias.data.sub_(9))
    run = quick.train(env=Aim, saturation_weight=weight, lr=0.05, epochs=8, callbacks=[push])
    assert (run.policy.inspect(np.ones(1, np.float32))["mean"][0] > -3) == returns


def test_without_noise_the_greedy_number_is_the_clipped_mean():
    policy = ClippedGaussian(tensor([-3, -1, 0.25]), torch.full((3,), -200.0), -torch.ones(3), torch.ones(3))
    assert policy.mode().tolist() == [-1, -1, 0.25]


class OwnTargets(PPO):
    def target(self, batch):
        values = (self.critic(obs).detach() for obs in (batch.obs, batch.next_obs))
        advantage = generalized_advantage(
            batch.reward, batch.discount, batch.continues, *values, self.settings.gae_lambda
        )
        return {"advantage": advantage, "return_": advantage}


class ScheduledTrace(PPO):
    class Settings(PPO.Settings):
        gae_lambda: canter.Schedule = canter.Schedule("1:0.5")


@pytest.mark.parametrize(("algorithm", "last"), [(OwnTargets, 0.95), (ScheduledTrace, 0.5)])
def test_a_subclass_with_its_own_targets_or_trace_trains(algorithm, last):
    run = quick.train(algorithm=algorithm)
    assert run.agent.settings.gae_lambda.item() == pytest.approx(last)


class WithoutGradients(PPO):
    @torch.no_grad()
    def target(self, batch):
        return super().target(batch)


def test_the_trace_adapts_alike_where_a_subclass_turns_gradients_off():
    usual, own = (quick.train(each.__name__, algorithm=each, steps=96).agent for each in (PPO, WithoutGradients))
    assert usual.scheduled.gae_lambda.direction.any()
    assert torch.equal(own.scheduled.gae_lambda.direction, usual.scheduled.gae_lambda.direction)


@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
def test_the_activation_is_relu_with_images_and_otherwise_tanh(algorithm):
    def activations(obs, **settings):
        with canter.Learner(algorithm, obs, Discrete(2), steps=100, progress=False, **settings) as learner:
            return {type(layer) for layer in learner.agent.actor.body.hidden} - {torch.nn.Linear}

    picture, numbers = Box(0, 255, (8, 8, 3), np.uint8), Box(-1, 1, (2,))
    assert activations(numbers) == activations(picture, activation="tanh") == {torch.nn.Tanh}
    assert activations(picture) == activations(Dict(picture=picture, numbers=numbers)) == {torch.nn.ReLU}
