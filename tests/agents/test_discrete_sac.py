"""SAC where actions have choices, against numbers worked by hand and against a loop over the choices."""

import dataclasses
import itertools
import math

import pytest
import torch
from equations import CHOICE, EXACT, NUMBERS, batch_for, make, shake
from torch.testing import assert_close

import canter
from canter.agents import SAC
from canter.core.random import Random
from canter.core.spaces import ActionPart

pytestmark = pytest.mark.usefixtures("float64")

PAIR = dataclasses.replace(CHOICE, sizes=(2,))
TWO_CHOICES = ActionPart(name="choices", kind="choice", shape=(2,), sizes=(2, 3), starts=(0, 0))


def with_values(values, logits, **settings):
    agent = make(SAC, parts=(PAIR,), alpha=1, **settings)
    for layer, bias in ((agent.critics.head[-1], torch.tensor(values)[:, None]), (agent.actor.head, logits)):
        layer.weight.data.zero_()
        layer.bias.data = torch.as_tensor(bias)
    agent.critics_target.follow()
    steps = {"action": torch.zeros(1).long(), "reward": torch.zeros(1), "discount": torch.ones(1)}
    return agent, batch_for(agent, (1,), **steps)


def test_the_soft_value_by_hand_takes_the_lower_critic_of_each_choice():
    agent, batch = with_values([[0.0, 7.0], [5.0, math.log(3)]], logits=[0.0, math.log(3)])
    assert agent.target(batch, Random(0)).item() == pytest.approx(math.log(4))
    assert agent.actor_loss(batch, *agent.actor(batch.obs).sample(Random(0))).item() == pytest.approx(-math.log(4))


def test_the_actor_settles_on_the_softmax_of_the_values():
    agent, batch = with_values([[0.0, math.log(3)]] * 2, logits=[0.0, 0.0], learn_alpha=False, hidden=(), lr=0.5)
    batch = dataclasses.replace(batch, obs=canter.Obs(leaves={"obs": torch.zeros(1, 1, 3)}))
    for _ in range(60):
        agent.update_actor(batch, Random(0))
    assert agent.inspect(batch.obs)["probabilities"][0].tolist() == pytest.approx([0.25, 0.75], abs=1e-3)


@pytest.mark.parametrize("parts", [(TWO_CHOICES,), (TWO_CHOICES, NUMBERS)], ids=["choices", "mixed"])
def test_the_target_equals_a_loop_over_the_legal_combinations(parts):
    agent = make(SAC, parts=parts, masked=True, alpha=0.3)
    shake(agent)
    batch = batch_for(agent)
    obs = dataclasses.replace(batch.next_obs, mask=torch.tensor([1, 1, 1, 0, 1]).bool().expand(6, -1))
    policy, value = agent.actor(obs), 0
    numbers, of_numbers = policy.numbers.sample(Random(0)) if policy.numbers else (None, 0)
    for combination in itertools.product([0, 1], [0, 2]):
        choices = torch.tensor(combination).expand(6, -1)
        action, log_prob = (
            choices if numbers is None else torch.cat([choices, numbers], -1),
            policy.choices.log_prob(choices),
        )
        value += log_prob.exp() * (agent.critics_target(obs, action).amin(0) - agent.alpha * (log_prob + of_numbers))
    target = agent.target(dataclasses.replace(batch, next_obs=obs), Random(0))
    assert_close(target, batch.reward + batch.discount * value, **EXACT)


@pytest.mark.parametrize(("mask", "legal"), [([1, 1, 1], 3), ([1, 0, 1], 2), ([0, 1, 0], 1)])
def test_the_target_entropy_counts_only_legal_actions(mask, legal):
    agent = make(SAC, parts=(CHOICE,), masked=True, entropy_share=0.89)
    batch, before = batch_for(agent), agent.log_alpha.item()
    obs = dataclasses.replace(batch.obs, mask=torch.tensor(mask).bool().expand(6, -1))
    entropy = agent.update_actor(dataclasses.replace(batch, obs=obs), Random(0))["entropy"].item()
    assert agent.log_alpha.item() - before == pytest.approx(0.89 * math.log(legal) - entropy, abs=1e-9)


def test_a_subclass_that_was_written_for_numbers_gets_each_critics_expected_value():
    agent, batch = with_values([[0.0, 8.0], [4.0, 0.0]], logits=[0.0, math.log(3)])
    action, _ = agent.actor(batch.obs).sample(Random(0))
    assert agent.critics(batch.obs, action)[:, 0].tolist() == pytest.approx([6, 1])


def test_too_many_combinations_are_refused_with_an_algorithm_that_fits():
    switches = ActionPart(name="action", kind="choice", shape=(13,), sizes=(2,) * 13, starts=(0,) * 13)
    with pytest.raises(canter.CanterError, match=r"every combination of choices.*ppo"):
        make(SAC, parts=(switches,))
