"""TRPO's step against numbers worked by hand, and against the whole Hessian."""

import pytest
import torch
from equations import CHOICE, EXACT, NUMBERS, batch_for, make, shake, weights
from torch import distributions as reference
from torch.testing import assert_close

from canter.agents import TRPO
from canter.core.random import Random
from canter.maths.distributions import Categorical, Gaussian, Hybrid, MultiCategorical, kl_divergence
from canter.maths.natural_gradient import conjugate_gradient, natural_step

pytestmark = pytest.mark.usefixtures("float64")


def test_the_natural_step_by_hand():
    step = natural_step(lambda x: torch.tensor([1.0, 4.0]) * x, torch.tensor([1.0, 2.0]), divergence=0.01, steps=15)
    assert step.tolist() == pytest.approx([0.1, 0.05])


def test_no_gradient_gives_no_step():
    assert natural_step(lambda x: x, torch.zeros(3), divergence=0.01, steps=3).tolist() == [0, 0, 0]


def test_conjugate_gradients_solve_in_as_many_steps_as_there_are_unknowns():
    root, target = torch.randn(5, 5), torch.randn(5)
    matrix = root @ root.T + torch.eye(5)
    assert_close(conjugate_gradient(matrix.mv, target, 5), torch.linalg.solve(matrix, target), **EXACT)
    assert not torch.allclose(conjugate_gradient(matrix.mv, target, 3), torch.linalg.solve(matrix, target))


def test_divergences_equal_pytorchs():
    logits, means, log_stds = torch.randn(2, 4, 2, 3), torch.randn(2, 4, 2), torch.randn(2, 4, 2)
    of_choices = reference.kl_divergence(*(reference.Categorical(logits=each) for each in logits))
    of_numbers = reference.kl_divergence(*map(reference.Normal, means, log_stds.exp())).sum(-1)
    hybrids = list(map(Hybrid, map(MultiCategorical, logits), map(Gaussian, means, log_stds)))
    assert_close(kl_divergence(*hybrids, torch.zeros(4, 4)), of_choices.sum(-1) + of_numbers, **EXACT)
    assert_close(kl_divergence(*map(Categorical, logits), torch.zeros(4, 2)), of_choices, **EXACT)


def test_the_divergence_of_a_users_distribution_is_estimated_from_its_samples():
    old, new = reference.Beta(2.0, 3.0), reference.Beta(2.5, 3.0)
    estimate = kl_divergence(old, new, old.sample((20_000,))).mean()
    assert estimate.item() == pytest.approx(reference.kl_divergence(old, new).item(), rel=0.05)


def rollout_for(agent, **fields):
    batch = batch_for(agent, (40,), **fields)
    return batch.with_extras(log_prob=agent.actor(batch.obs).log_prob(batch.action).detach(), advantage=batch.reward)


@pytest.mark.parametrize("part", [CHOICE, NUMBERS], ids=["choice", "numbers"])
def test_the_step_is_that_of_the_whole_damped_hessian(part):
    agent = make(TRPO, parts=(part,), hidden=(), max_kl=1e-4)
    shake(agent.actor)
    batch, start = rollout_for(agent), weights(agent.actor)
    old, named = agent.actor(batch.obs), dict(agent.actor.named_parameters())

    def at(flat):
        parts = flat.split([each.numel() for each in named.values()])
        values = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        return torch.func.functional_call(agent.actor, values, batch.obs)

    def surrogate(flat):
        advantage = (batch.reward - batch.reward.mean()) / batch.reward.std()
        return ((at(flat).log_prob(batch.action) - batch.extras["log_prob"]).exp() * advantage).mean()

    hessian = torch.autograd.functional.hessian(lambda flat: kl_divergence(old, at(flat), batch.action).mean(), start)
    fisher = hessian + 0.1 * torch.eye(len(start))
    direction = torch.linalg.solve(fisher, torch.autograd.functional.jacobian(surrogate, start))
    metrics = agent.update_actor(batch, Random(0))
    assert metrics["step_share"] == 1
    assert_close(
        weights(agent.actor) - start, direction * (2e-4 / (direction @ fisher @ direction)).sqrt(), atol=1e-6, rtol=0
    )


def test_the_search_takes_the_longest_step_within_the_region_or_none():
    def update(search_steps):
        torch.manual_seed(0)
        agent = make(TRPO, parts=(NUMBERS,), hidden=(), max_kl=3, damping=1e-3, search_steps=search_steps)
        before, batch = weights(agent.actor), rollout_for(agent)
        metrics = agent.update_actor(batch, Random(0))
        kl = kl_divergence(agent.old_actor(batch.obs), agent.actor(batch.obs), batch.action).mean()
        assert_close(metrics["kl"], kl.detach(), **EXACT)
        return metrics, weights(agent.actor) - before

    metrics, _ = update(10)
    shrunk = round((metrics["step_share"].log() / torch.tensor(0.8).log()).item())
    assert shrunk > 0
    assert 0 < metrics["kl"] <= 3
    assert metrics["actor_loss"] < 0
    metrics, change = update(shrunk)  # It stops one short of that length.
    assert metrics["step_share"] == 0
    assert not change.any()


def test_a_frozen_layer_stays_and_the_rest_moves():
    agent = make(TRPO)
    agent.actor.body.requires_grad_(False)
    body, head = weights(agent.actor.body), weights(agent.actor.head)
    agent.update_actor(rollout_for(agent), Random(0))
    assert weights(agent.actor.body).equal(body)
    assert not weights(agent.actor.head).equal(head)
