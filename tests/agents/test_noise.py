"""Pink exploration noise, and its way into any agent's `act`."""

import numpy as np
import pytest
import torch
from equations import CHOICE, NUMBERS, make

import canter
from canter.agents import DAC, IQL, MRQ, PPO, PPOTD, SAC, TD3, TRPO, Sunrise
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.random import Random
from canter.maths.distributions import PINK_WALKS, pink_noise


def test_it_is_standard_normal_from_the_first_step_and_its_power_falls_as_one_over_the_frequency():
    random, walks, steps = Random(0), torch.zeros(500, PINK_WALKS), []
    for _ in range(1000):
        noise, walks = pink_noise(walks, random.normal(walks.shape))
        steps.append(noise)
    noise = torch.stack(steps).numpy()
    assert noise.std(1)[[0, 1, 10, -1]] == pytest.approx([1] * 4, abs=0.1)
    cycles = np.unique(np.geomspace(1, 500, 40).astype(int))
    power = (np.abs(np.fft.rfft(noise, axis=0)) ** 2).mean(1)[cycles]
    assert np.polyfit(np.log(cycles), np.log(power), 1)[0] == pytest.approx(-1, abs=0.05)


def play(agent, greedy=False, streams=1000):
    """Two successive decisions on one observation."""
    policy, random, decisions = StatefulPolicy(agent, critics=True), Random(0), []
    memory = policy.initial_memory(streams)
    for _ in range(2):
        with torch.no_grad():
            decision, memory = policy({"obs": torch.zeros(streams, 3)}, None, memory, random, greedy)
        decisions.append(decision)
    return decisions


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


@pytest.mark.parametrize("cls", [PPO, TRPO, DAC, SAC, TD3, MRQ, IQL, Sunrise])
def test_successive_actions_are_correlated_and_keep_their_spread_and_their_greedy_choice(cls):
    own = {"exploration": "random", "members": 1} if cls is Sunrise else {}
    white, pink = (make(cls, parts=(NUMBERS,), noise=noise, **own) for noise in ("gaussian", "pink"))
    (first, second), (first_white, second_white) = ([each.action for each in play(agent)] for agent in (pink, white))
    assert correlation(first[:, 0], second[:, 0]) == pytest.approx(0.76, abs=0.06)  # The mean of what the walks keep.
    assert correlation(first[:, 0], first[:, 1]) == pytest.approx(0, abs=0.1)
    assert correlation(first_white[:, 0], second_white[:, 0]) == pytest.approx(0, abs=0.1)
    assert second.std().item() == pytest.approx(second_white.std().item(), rel=0.1)
    assert play(pink, greedy=True)[1].action.equal(play(white, greedy=True)[1].action)


@pytest.mark.parametrize("cls", [PPO, SAC, MRQ])
def test_the_numbers_of_a_mixed_action_are_correlated(cls):
    first, second = (each.action[:, -1] for each in play(make(cls, parts=(CHOICE, NUMBERS), noise="pink")))
    assert correlation(first, second) == pytest.approx(0.76, abs=0.06)


def test_further_draws_of_one_step_stay_independent():
    decision, _ = play(make(PPOTD, parts=(NUMBERS,), noise="pink", extra_transitions=1))
    assert correlation(decision.action[:, 0], decision.extras["trial_action"][:, 0, 0]) == pytest.approx(0, abs=0.1)


def test_an_act_that_draws_no_such_noise_is_refused():
    class Uniform(TD3):
        def act(self, obs, random, greedy):
            action = self.actor(obs)
            return canter.Decision(action + random.uniform(action.shape))

    with pytest.raises(canter.CanterError, match=r"cannot apply to Uniform.*draws no normal noise"):
        play(make(Uniform, noise="pink"))
