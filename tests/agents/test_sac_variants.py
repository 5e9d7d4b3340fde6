"""TQC, CrossQ and DroQ against SAC, and what all of SAC's relatives must keep."""

import copy
import dataclasses

import pytest
import torch
from equations import EXACT, batch_for, make, shake, weights
from torch.testing import assert_close

from canter.agents import SAC, TQC, CrossQ, DroQ, FlashSAC, Sunrise
from canter.core.random import Random
from canter.nets.layers import Dropout

pytestmark = pytest.mark.usefixtures("float64")


def assert_learn_alike(agent, sac):
    for seed in range(3):
        batch = batch_for(sac, weight=torch.rand(6))
        assert_close(agent.update(batch, Random(seed)), sac.update(batch, Random(seed)), **EXACT)
    for network in ("actor", "critics"):
        assert_close(weights(getattr(agent, network)), weights(getattr(sac, network)), **EXACT)


def test_two_critics_of_one_quantile_with_one_dropped_have_sacs_target():
    tqc, sac = make(TQC, quantiles=1, dropped_quantiles=1), make(SAC)
    shake(tqc.critics)
    batch = batch_for(sac, (30,))
    assert_close(tqc.target(batch, Random(0))[:, 0], sac.target(batch, Random(0)), **EXACT)


def test_with_nothing_dropped_the_target_is_the_ensembles_mean_and_each_drop_lowers_it():
    agents = [make(TQC, critics=3, quantiles=4, dropped_quantiles=dropped) for dropped in range(12)]
    whole = agents[0]
    batch = batch_for(whole, discount=torch.full((6,), 0.5))
    means = torch.stack([agent.target(batch, Random(0)).mean(-1) for agent in agents])
    action, log_prob = whole.actor(batch.next_obs).sample(Random(0))
    soft_value = whole.critics_target(batch.next_obs, action).mean(0) - whole.settings.alpha * log_prob
    assert_close(means[0], batch.reward + 0.5 * soft_value, **EXACT)
    assert (means.diff(dim=0) < 0).all()


def with_quantiles(quantiles, **settings):
    agent = make(TQC, quantiles=2, alpha=1e-30, **settings)
    agent.critics.head[-1].weight.data.zero_()
    agent.critics.head[-1].bias.data = torch.tensor(quantiles)[:, None]
    agent.critics_target.follow()
    return agent, batch_for(agent, (1,), reward=torch.ones(1), discount=torch.full((1,), 0.5))


def test_tqc_drops_from_the_pool_and_not_from_each_critic_and_its_actor_drops_nothing():
    agent, batch = with_quantiles([[8.0, 6.0], [2.0, 0.0]], dropped_quantiles=2)
    assert agent.target(batch, Random(0)).tolist() == [[1, 2]]  # The lower of each critic would give 1 and 4.
    assert agent.actor_loss(batch, batch.action, torch.zeros(1)).item() == -4


def test_the_tqc_loss_by_hand_is_averaged_over_critics_and_quantiles():
    agent, batch = with_quantiles([[0.0, 1.0], [0.0, 1.0]], dropped_quantiles=2)
    agent.target = lambda batch, random: torch.tensor([[0.5, 3.0]])
    metrics = agent.update_critics(batch, Random(0))
    assert [metrics["critic_loss"].item()] == metrics["priority"].tolist() == [0.90625 / 2]


def test_crossq_without_renormalisation_is_sac_with_targets_that_keep_up():
    class Plain(CrossQ):
        make_head, make_actor, make_critics = SAC.make_head, SAC.make_actor, SAC.make_critics

    assert_learn_alike(make(Plain, lr=0.1), make(SAC, lr=0.1, tau=1))


def test_crossq_keeps_no_target_and_shortens_adams_memory():
    agent = make(CrossQ, optimizer="adam")
    assert not any("target" in name for name in agent.state_dict())
    assert agent.critic_optimizer.betas == agent.actor_optimizer.betas == (0.5, 0.999)


def statistics(network):
    return torch.cat([buffer.flatten().double() for buffer in network.buffers()])


@pytest.mark.parametrize("cls", [CrossQ, FlashSAC])
def test_each_networks_batch_statistics_move_only_in_its_own_update(cls):
    agent = make(cls, normalize_obs=False)
    batch = batch_for(agent)
    obs = dataclasses.replace(batch.obs, carry={name: torch.zeros(6, *s) for name, s in agent.carry_shapes().items()})

    def moved(call, *arguments):
        before = statistics(agent.actor), statistics(agent.critics)
        call(*arguments)
        return [
            not torch.equal(old, statistics(net)) for old, net in zip(before, (agent.actor, agent.critics), strict=True)
        ]

    assert moved(agent.act, obs, Random(0), False) == moved(agent.value, obs) == [False, False]
    assert moved(agent.update_actor, batch, Random(0)) == [True, False]
    assert moved(agent.update_critics, batch, Random(0)) == [False, True]


@pytest.mark.parametrize("cls", [CrossQ, FlashSAC])
def test_the_critics_measure_both_ends_of_the_transitions_as_one_batch(cls):
    agent = make(cls, normalize_obs=False)
    batch, first_norm = batch_for(agent), next(each for each in agent.critics.modules() if hasattr(each, "variance"))
    next_action, _ = agent.actor(batch.next_obs).sample(Random(0))
    ends = [(batch.obs, batch.action), (batch.next_obs, next_action)]
    rows = torch.cat([torch.cat([obs.leaves["obs"][:, 0], action], -1) for obs, action in ends]).detach()
    agent.update_critics(batch, Random(0))
    assert_close(first_norm.mean, 0.01 * rows.mean(0).expand(2, 1, -1), **EXACT)
    assert_close(first_norm.variance, 0.99 + 0.01 * rows.var(0).expand(2, 1, -1), **EXACT)


def test_droq_without_its_three_changes_is_sac():
    class Pessimistic(DroQ):
        actor_loss = SAC.actor_loss

    assert_learn_alike(make(Pessimistic, lr=0.1, dropout=0, critic_layer_norm=False), make(SAC, lr=0.1))


def test_droqs_actor_climbs_the_mean_of_the_critics():
    agent = make(DroQ)
    batch = batch_for(agent)
    loss = agent.actor_loss(batch, batch.action, torch.zeros(6))
    assert_close(loss, -agent.critics(batch.obs, batch.action).mean(), **EXACT)


def test_droq_drops_units_in_every_pass_of_an_update_and_nowhere_else():
    agent, dropped = make(DroQ, dropout=0.5), []
    kinds = [type(layer).__name__ for layer in agent.critics.head]
    assert kinds == ["EnsembleLinear", "Dropout", "EnsembleLayerNorm", "Tanh", "EnsembleLinear"]
    for layer in agent.modules():
        if isinstance(layer, Dropout):
            layer.register_forward_hook(lambda layer, inputs, output: dropped.append(bool((output == 0).any())))
    batch = batch_for(agent)
    agent.update(batch, Random(0))
    agent.value(batch.obs)
    assert dropped == [True, True, True, False]  # The target, the critics' loss, the actor's, and the estimate.


def with_masks(agent, **fields):
    return batch_for(agent, extras={"mask": torch.ones(6, 3, dtype=torch.bool)}, **fields)


@pytest.mark.parametrize("cls", [TQC, CrossQ, DroQ, FlashSAC, Sunrise])
def test_importance_weights_scale_the_critics_loss_once_and_neither_priorities_nor_alpha(cls):
    plain, weighted = make(cls, lr=1e-12), make(cls, lr=1e-12)
    batch = with_masks(plain)
    expected = plain.update(batch, Random(0))
    found = weighted.update(dataclasses.replace(batch, weight=batch.weight / 4), Random(0))
    assert expected["priority"].unique().shape == (6,)
    for name, factor in {"critic_loss": 4, "priority": 1, "entropy": 1}.items():
        assert_close(factor * found[name], expected[name], **EXACT)


@pytest.mark.parametrize("cls", [SAC, TQC, CrossQ, DroQ, FlashSAC, Sunrise])
def test_a_clone_learns_alike_on_weights_of_its_own_and_its_actor_leaves_the_critics_alone(cls):
    agent = make(cls, optimizer="adam", lr=0.01)
    batch = with_masks(agent)
    agent.update(batch, Random(0))
    clone, before = agent.clone(), copy.deepcopy(agent.state_dict())
    clone.update(batch, Random(1))
    assert_close(agent.state_dict(), before, atol=0, rtol=0)
    agent.update(batch, Random(1))
    assert_close(agent.state_dict(), clone.state_dict(), atol=0, rtol=0)
    agent.update_actor(batch, Random(2))
    assert torch.equal(weights(agent.critics), weights(clone.critics))
    assert not torch.equal(weights(agent.actor), weights(clone.actor))
