"""ACE, Bi-Res-DDPG, MVPI and TD3 on random behaviour, against their base algorithms and numbers worked by hand."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from equations import EXACT, batch_for, copy_layers, linear_layers, make, shake, weights
from outcomes import assert_same_run
from subjects import Subject
from torch import nn
from torch.testing import assert_close

import canter
from canter.agents import ACE, DDPG, TD3, BiResDDPG
from canter.agents.continuous.ace import SearchNetwork
from canter.core.random import Random
from canter.envs.puzzles import Gamble, risky_fork
from canter.nets.ensembles import EnsembleLayerNorm
from canter.transforms.shaping import MeanVariance

exact = pytest.mark.usefixtures("float64")
FORMS = ["bidirectional", "online-online", "target-online", "online-target", "target-target"]


class UnencodedACE(ACE):
    def make_body(self, hidden):
        return super().make_body(())


def test_layer_norm_reaches_every_hidden_layer_of_ace():
    network = make(ACE, hidden=(4, 8, 8), layer_norm=True).network
    parts = network.body, network.actors, network.model.value_head, network.model.reward_head
    norms = [sum(isinstance(each, nn.LayerNorm | EnsembleLayerNorm) for each in part.modules()) for part in parts]
    assert norms == [1, 2, 2, 2]


@exact
def test_ace_with_one_actor_and_no_search_is_ddpg():
    ace, plain = make(UnencodedACE, hidden=(3, 8), actors=1, depth=0, value_weight=1), make(DDPG)
    shake(ace.network_target)
    copy_layers(
        (ace.network, ace.network_target), (plain.actor, plain.critics, plain.actor_target, plain.critics_target)
    )
    batch = batch_for(ace, extras={"actor": torch.zeros(6, dtype=torch.int64)})
    for agent in (ace, plain):
        agent.update_critics(batch, Random(0))
        agent.update_actor(batch, Random(0))
    found, expected = (
        (ace.network, ace.network_target),
        (plain.actor, plain.critics, plain.actor_target, plain.critics_target),
    )
    assert_close(linear_layers(*found), linear_layers(*expected), **EXACT)


@exact
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_batched_search_equals_a_recursion_in_value_and_gradient(depth):
    network = make(ACE, hidden=(4, 8), actors=3, gamma=0.9).network

    def slowly(latent, action, depth):
        if not depth:
            return network.model.value(latent, action)
        successor = network.model.successor(latent, action)
        branches = (slowly(successor, each.detach(), depth - 1) for each in network.propose(successor))
        return network.model.reward(latent, action) + 0.9 * max(branches)

    latent, action = torch.randn(5, 4), torch.randn(5, 2)
    fast = network.search(latent, action, depth)
    slow = torch.cat([slowly(latent[k : k + 1], action[k : k + 1], depth) for k in range(5)])
    assert_close(fast, slow, **EXACT)
    grads = (torch.autograd.grad(each.sum(), [*network.parameters()], materialize_grads=True) for each in (fast, slow))
    assert_close(*grads, **EXACT)


def test_each_step_of_search_adds_the_best_branch():
    model = SimpleNamespace(
        value=lambda z, a: (z + a)[..., 0], reward=lambda z, a: (z * a)[..., 0], successor=lambda z, a: z + a
    )
    network = SearchNetwork(None, lambda z: torch.stack([z * 0 - 50, z * 0 + 50]), model, gamma=0.5)
    assert [network.search(torch.ones(1, 1), torch.ones(1, 1), depth).item() for depth in (0, 1, 2)] == [2, 2.5, 3]


def climbed(starts, **settings):
    """The action that ACE takes, and all its proposals, once its actors have climbed two hills."""
    agent = make(ACE, hidden=(), actors=len(starts), depth=0, lr=0.01, **settings)
    agent.network.model.value = lambda z, a: sum(
        height * (-(a[..., 0] - peak).square() / 0.08).exp() for height, peak in ((1, -0.5), (2, 0.6))
    )
    agent.network.actors[0].bias.data[:, 0, 0] = torch.tensor(starts).atanh()
    batch = batch_for(agent, (1,), extras={"actor": torch.tensor([0])})
    batch.obs.leaves["obs"].zero_()
    for _ in range(60):
        agent.update_actor(batch, Random(0))
    return agent.act(batch.obs, Random(0), greedy=True).action[0, 0].item(), agent.inspect(batch.obs)["proposals"]


def test_one_actor_climbs_the_nearest_hill_and_five_find_the_highest():
    assert climbed([-0.4])[0] == pytest.approx(-0.5, abs=0.01)
    assert climbed([-0.8, -0.4, 0, 0.4, 0.8])[0] == pytest.approx(0.6, abs=0.01)


def test_only_the_chosen_actor_may_be_trained():
    assert climbed([-0.4, 0.4], train_actors="chosen")[1][0, :, 0].tolist() == pytest.approx([-0.5, 0.4], abs=0.01)


def test_the_use_and_the_spread_of_the_actors_are_logged():
    agent = make(ACE, hidden=(), actors=2, depth=0)
    agent.network.actors[0].bias.data[:, 0] = torch.tensor([[-0.2], [0.6]]).atanh()
    batch = batch_for(agent, (4,), extras={"actor": torch.tensor([0, 1, 1, 1])})
    batch.obs.leaves["obs"].zero_()
    metrics = agent.update_actor(batch, Random(0))
    logged = [metrics[name].item() for name in ("actor_use/0", "actor_use/1", "actor_spread")]
    assert logged == pytest.approx([0.25, 0.75, 0.4])


@exact
def test_a_model_that_predicts_the_latent_state_is_left_out_of_the_value():
    agent = make(ACE, hidden=(4, 8), train_model="latent")
    batch = batch_for(agent)
    target, loss = agent.target(batch, Random(0)), agent.model_loss(batch, agent.network(batch.obs))
    for network in (agent.network, agent.network_target.network):
        shake(network.model.effect)
    assert_close(agent.target(batch, Random(0)), target, **EXACT)
    assert agent.model_loss(batch, agent.network(batch.obs)) != loss


def critic_step(agent, batch):
    before = weights(agent.critics)
    agent.update_critics(batch, Random(0))
    return before - weights(agent.critics)


@exact
def test_bi_res_ddpg_without_its_backward_loss_is_ddpg():
    agents = make(BiResDDPG, residual_weight=0), make(DDPG)
    shake(agents[0].critics_target)
    copy_layers(agents[0].critics_target, agents[1].critics_target)
    batch = batch_for(agents[0])
    assert_close(*(critic_step(agent, batch) for agent in agents), **EXACT)


@exact
@pytest.mark.parametrize("form", FORMS)
def test_while_the_targets_are_fresh_every_form_has_the_residual_gradient(form):
    agent = make(BiResDDPG, residual_weight=1, residual_form=form)
    batch = batch_for(agent)
    next_value = agent.critics(batch.next_obs, agent.actor(batch.next_obs).detach())
    error = batch.reward + batch.discount * next_value - agent.critics(batch.obs, batch.action)
    grads = torch.autograd.grad(error.square().mean() / 2, list(agent.critics.parameters()))
    assert_close(critic_step(agent, batch), nn.utils.parameters_to_vector(grads), **EXACT)


class OneWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, obs, action):
        return self.w * obs.leaves["obs"][None, :, 0, 0]


class OneWeightAgent(BiResDDPG):
    def make_critics(self):
        return OneWeight()


def doubling(agent):
    """The successor's value is twice the state's, and there is no reward."""
    batch = batch_for(agent, (1,), reward=torch.zeros(1), discount=torch.full((1,), 0.99))
    batch.obs.leaves["obs"].fill_(1)
    batch.next_obs.leaves["obs"].fill_(2)
    return batch


@pytest.mark.parametrize(("weight", "growth"), [(0, 1.98), (0.05, 1.7383), (1, 0.8048)])
def test_enough_backward_loss_turns_divergence_into_convergence(weight, growth):
    agent = make(OneWeightAgent, residual_weight=weight, lr=0.3)
    batch = doubling(agent)
    for _ in range(40):
        agent.update_critics(batch, Random(0))
    assert agent.critics.w.item() == pytest.approx(growth, abs=1e-4)


@pytest.mark.parametrize(("form", "error"), [*zip(FORMS[1:], [5.94 - 3, 1.98 - 3, 5.94 - 1, 1.98 - 1], strict=True)])
def test_each_ablation_takes_its_error_from_the_networks_that_it_names(form, error):
    agent = make(OneWeightAgent, residual_weight=0.25, residual_form=form)
    agent.critics.w.data.fill_(3)
    assert critic_step(agent, doubling(agent)).item() == pytest.approx(error * (0.25 * 1.98 - 1), abs=1e-5)


def test_mvpi_without_aversion_is_td3_to_the_bit():
    runs = (Subject(name, True).train(Gamble, steps=120, risk_aversion=0) for name in ("mvpi", "td3"))
    assert_same_run(*(run.path for run in runs))


def charged(rewards, mean, aversion):
    risk = MeanVariance(None, None, aversion, window=1)
    risk.metrics["reward_mean"] = mean
    return risk.reward(SimpleNamespace(reward=rewards))


def test_the_charged_mean_is_the_mean_less_the_variance():
    rewards = np.array([1.0, 2.0, 6.0])
    assert charged(rewards, 3, 0.5).mean() - 0.5 * 3**2 == pytest.approx(3 - 0.5 * 14 / 3)


@pytest.mark.parametrize(("aversion", "takes_the_gamble"), [(2.4, 1), (2.45, 0)])
def test_exact_policy_iteration_shuns_the_gamble_past_the_predicted_aversion(aversion, takes_the_gamble):
    mdp, chance = risky_fork(), 0.5
    for _ in range(5):
        moves = np.einsum("a,san->sn", [chance, 1 - chance], mdp.transitions)
        occupancy = 0.3 * np.linalg.solve(np.eye(4) - 0.7 * moves.T, mdp.start)
        rewards = mdp.mean_rewards[:, 0]
        chance = int((mdp.transitions[0] @ charged(rewards, occupancy @ rewards, aversion)).argmax() == 0)
    assert chance == takes_the_gamble


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_any_agent_learns_from_rewards_charged_by_the_latest_mean_and_logs_raw_ones(monkeypatch, name):
    subject, seen, kind = Subject(name, True), [], TD3 if name == "td3" else canter.agents.PPO
    target = kind.target

    def spy(agent, batch, *others):
        seen.append(dataclasses.replace(batch, reward=batch.reward.clone(), action=batch.action.clone()))
        return target(agent, batch, *others)

    monkeypatch.setattr(kind, "target", spy)
    run = subject.train(Gamble, steps=96, risk_aversion=2, risk_window=10, normalize_reward=False, log_every_steps=4)
    mean, stake = run.episodes["return"][-10:].mean(), seen[-1].action[..., 0].clamp(-1, 1) + 1
    assert run.episodes["return"].between(0, 2).all()
    assert run.metrics["reward_mean"].iloc[-1] == pytest.approx(mean, abs=1e-6)
    assert run.metrics["return_variance"].iloc[-1] == pytest.approx(run.episodes["return"][-20:].var(ddof=0))
    won = seen[-1].reward != 0
    assert won.any()
    assert_close(seen[-1].reward[won], (stake - 2 * stake.square() + 4 * stake * mean)[won])


def test_random_behaviour_does_not_depend_on_the_weights_and_ends_when_it_is_told_to():
    def returns(**settings):
        run = Subject("td3", True).train(Gamble, steps=160, **settings)
        assert run.metrics["updates"].max() > 20
        return run.episodes["return"]

    always = returns(random_steps="all")
    assert always.equals(returns(random_steps="all", lr=0))
    for steps, settings in ((48, {}), (100, {"random_steps": 100}), (8, {"random_steps": 8})):
        differs = always != returns(**settings)
        assert steps <= differs.idxmax() < steps + 12
