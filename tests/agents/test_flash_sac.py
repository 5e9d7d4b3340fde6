import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from equations import EXACT, batch_for, make, shake, weights
from torch.testing import assert_close

from canter.agents import SAC, FlashSAC
from canter.core.random import Random
from canter.nets.norms import project_weights, using_batch_statistics

pytestmark = pytest.mark.usefixtures("float64")


def test_the_target_by_hand_shifts_the_whole_distribution_of_the_lower_critic():
    agent = make(FlashSAC, atoms=3, support=(-1, 1), alpha=0.1)
    head = agent.critics_target.network.head[-1]
    head.weight.zero_()
    head.bias.copy_(torch.tensor([[[0.2, 0.5, 0.3]], [[0.1, 0.2, 0.7]]]).log())
    batch = batch_for(agent, (2,), reward=torch.full((2,), 0.5), discount=torch.full((2,), 0.5))
    target = agent.target(batch.with_extras(next_action=batch.action, next_log_prob=torch.full((2,), 4.0)), Random(0))
    assert_close(target, torch.tensor([[0.04, 0.57, 0.39]] * 2))
    assert_close(target @ agent.critics.atoms, torch.full((2,), 0.5 + 0.5 * (0.1 - 0.4)))  # As SAC's.


def test_the_target_critics_use_the_batchs_statistics_and_each_sample_has_its_own_lower_one():
    agent = make(FlashSAC, support=(-50, 50), alpha=1e-30)
    batch = batch_for(agent, (40,), reward=torch.zeros(40), discount=torch.ones(40))
    with using_batch_statistics(critics := copy.deepcopy(agent.critics)):
        next_q = critics.value_of(critics.jointly(batch, batch.action))[1]
    assert next_q.argmin(0).unique().tolist() == [0, 1]
    agent.critics_target.network.head[0].mean += 9
    batch = batch.with_extras(next_action=batch.action, next_log_prob=torch.zeros(40))
    assert_close(agent.target(batch, Random(0)) @ critics.atoms, next_q.amin(0), **EXACT)


@pytest.mark.parametrize(("peak", "divisor"), [(5, 2), (20, 4)])
def test_rewards_are_divided_by_their_deviation_or_a_fifth_of_the_peak(peak, divisor):
    scale = make(FlashSAC).reward_scale
    scale.absorb(np.array([peak, -peak] * 4 + [0] * (2 * peak**2 - 8), float))  # The variance is 4.
    assert scale.divisor.item() == pytest.approx(divisor)


def test_weights_are_projected_at_the_start_and_after_each_step_but_the_targets_are_not():
    def is_projected(network):
        project_weights(projected := copy.deepcopy(network))
        return torch.allclose(weights(projected), weights(network), **EXACT)

    agent = make(FlashSAC, tau=0.5)
    assert is_projected(agent)
    assert_close(weights(agent.critics_target), weights(agent.critics), **EXACT)
    agent.update(batch_for(agent), Random(0))
    assert [is_projected(each) for each in (agent.actor, agent.critics, agent.critics_target)] == [True, True, False]


def test_the_networks_have_the_published_layers():
    agent = make(FlashSAC, hidden=(128, 128), critic_hidden=(256, 256))

    def count(inputs, h, outputs):
        return 2 * inputs + inputs * h + 2 * (8 * h * h + 2 * 5 * h) + h + (h + 1) * outputs

    assert (len(weights(agent.actor)), len(weights(agent.critics))) == (count(3, 128, 4), 2 * count(5, 256, 101))


def test_the_actor_learns_with_the_statistics_of_both_ends_and_bounds_its_deviation():
    agent = make(FlashSAC)
    batch = batch_for(agent)
    agent.update_actor(batch, Random(0))
    both = torch.cat([batch.obs.leaves["obs"], batch.next_obs.leaves["obs"]])[:, 0]
    assert_close(agent.actor.head[0].mean, 0.01 * both.mean(0), **EXACT)
    agent.actor.head[-1].bias.data[2:] = torch.tensor([-99.0, 99.0])
    assert agent.actor(batch.obs).log_std.tolist() == [[-10, 2]] * 6


def test_the_temperature_aims_at_a_narrow_gaussian_with_a_step_that_shrinks_with_it():
    agent = make(FlashSAC)
    assert agent.target_entropy == pytest.approx(-0.478 * 2, abs=1e-3)
    entropy = agent.update_actor(batch_for(agent), Random(0))["entropy"]
    assert_close(agent.log_alpha.detach(), math.log(0.01) - 0.01 * (entropy - agent.target_entropy), **EXACT)


def explore(agent, streams, steps):
    """The decisions of streams that keep seeing one observation each."""
    obs, random, decisions = batch_for(agent, (streams,)).obs, Random(0), []
    carry = {name: torch.zeros(streams, *shape) for name, shape in agent.carry_shapes().items()}
    for _ in range(steps):
        decisions.append(agent.act(dataclasses.replace(obs, carry=carry), random, greedy=False))
        carry = decisions[-1].carry
    return obs, decisions


def test_each_stream_holds_its_noise_for_a_time_that_falls_as_its_square():
    _, decisions = explore(make(FlashSAC), streams=10_000, steps=17)
    noise = torch.stack([decision.carry["noise"] for decision in decisions])
    held = (noise == noise[0]).all(-1).sum(0)
    assert (held.min(), held.max()) == (1, 16)
    assert (held.bincount()[1:4] / 10_000).tolist() == pytest.approx([0.6312, 0.6312 / 4, 0.6312 / 9], abs=0.012)
    assert torch.equal(decisions[1].action[held > 1], decisions[0].action[held > 1])


def test_noise_that_is_held_for_one_step_acts_as_sac_does():
    agent, random = make(FlashSAC, longest_noise_steps=1), Random(0)
    shake(agent.actor)
    obs, decisions = explore(agent, streams=5, steps=3)
    for decision in decisions:
        assert_close(decision.action, SAC.act(agent, obs, random, greedy=False).action, **EXACT)
