"""Each algorithm, with its novelty switched off, is a simpler one: same weights, batch and draws, in float64."""

import dataclasses
import math
import runpy
from pathlib import Path

import pytest
import torch
from equations import EXACT, STATE, batch_for, make, shake, weights, with_extras
from torch import nn
from torch.testing import assert_close

from canter.agents import (
    A2C,
    C51,
    DDPG,
    DQN,
    IQN,
    PPO,
    PQN,
    QRDQN,
    SAC,
    TD3,
    NaiveQ,
    NStepDQN,
    OptionCritic,
    QLearning,
    Rainbow,
)
from canter.agents.registry import ALGORITHMS
from canter.core.random import Random
from canter.core.records import Obs
from canter.maths.losses import saturation, select
from canter.maths.returns import midpoints
from canter.nets.optimizers import Optimizer

pytestmark = pytest.mark.usefixtures("float64")


def test_the_dqn_target_uses_the_target_network_and_double_only_changes_the_choice():
    plain, double = make(DQN, double=False), make(DQN, double=True)
    batch = batch_for(plain, (50,))
    assert_close(plain.target(batch), double.target(batch), **EXACT)
    before = plain.target(batch)
    shake(plain.q)
    shake(double.q)
    assert_close(plain.target(batch), before, **EXACT)
    assert (double.target(batch) <= before).all()
    assert (double.target(batch) < before).any()


def test_importance_weights_scale_the_loss_once_and_not_the_priority():
    agent = make(DQN, loss="squared")
    batch = batch_for(agent, weight=torch.rand(6))
    error = (agent.target(batch) - select(agent.q(batch.obs), batch.action)).detach()
    metrics = agent.update(batch, Random(0))
    assert_close(metrics["critic_loss"], (batch.weight * error**2 / 2).mean())
    assert_close(metrics["priority"], error.abs())


@pytest.mark.parametrize("cls", [DQN, C51, QRDQN, IQN])
def test_noisy_layers_explore_and_learn_but_not_in_evaluation(cls):
    agent = make(cls, noisy=True, dueling=True, hidden=(8, 8))
    batch, random = batch_for(agent, (1,)), Random(0)
    assert len({agent.act(batch.obs, random, greedy=False).action.item() for _ in range(30)}) > 1
    assert len({agent.act(batch.obs, random, greedy=True).action.item() for _ in range(30)}) == 1
    before = agent.q.body.hidden[0].weight_sigma.clone()
    assert agent.update(batch, random)["priority"].shape == (1,)
    assert not torch.equal(agent.q.body.hidden[0].weight_sigma, before)


def test_noisy_layers_act_without_epsilon():
    agent = make(DQN, noisy=True, epsilon=1)
    for name, weight in agent.named_parameters():
        weight.data *= "sigma" not in name
    obs = batch_for(agent, (50,)).obs
    assert torch.equal(agent.act(obs, Random(0), greedy=False).action, agent.q(obs).argmax(-1))


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("cls", [DQN, C51, QRDQN, IQN])
def test_each_sample_has_its_own_action_and_priority(cls, size):
    agent = make(cls, dueling=True, hidden=(8, 8))
    batch = batch_for(agent, (size,))
    assert agent.act(batch.obs, Random(0), greedy=True).action.shape == (size,)
    assert agent.update(batch, Random(0))["priority"].unique().shape == (size,)


@pytest.mark.parametrize("cls", [NaiveQ, DQN, C51, QRDQN, IQN])
def test_only_the_prediction_builds_a_graph_and_not_the_choice_of_the_next_action(cls):
    agent, graphs = make(cls, hidden=(8, 8)), []
    agent.q.head.register_forward_hook(lambda module, inputs, output: graphs.append(output.requires_grad))
    agent.update(batch_for(agent), Random(0))
    assert sorted(graphs) == [False, True]


def test_munchausen_without_its_bonus_tends_to_dqn_as_it_cools():
    dqn = make(DQN, double=False)
    batch, without = batch_for(dqn, (50,)), {"munchausen": True, "munchausen_bonus": 0}
    gaps = [make(DQN, munchausen_temperature=t, **without).target(batch) - dqn.target(batch) for t in (1, 0.1, 1e-9)]
    assert gaps[0].max() > gaps[1].max() > 1e-3
    assert_close(gaps[2], torch.zeros(50), **EXACT)


def test_the_munchausen_setting_equals_the_example_and_reads_only_the_target_network():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "munchausen.py"))["MDQN"]
    subclass = make(example, bonus=0.7, temperature=0.2)
    setting = make(DQN, munchausen=True, munchausen_bonus=0.7, munchausen_temperature=0.2)
    shake(setting.q)
    batch = batch_for(setting, (50,))
    assert_close(setting.target(batch), subclass.target(batch), **EXACT)


def test_the_munchausen_target_by_hand_has_its_bonus_clipped_and_on_a_last_step_too():
    agent = make(DQN, munchausen=True, munchausen_bonus=0.5, munchausen_temperature=0.5)
    head = agent.q_target.network.head
    head.weight.zero_()
    head.bias.copy_(0.5 * torch.tensor([0.49, 0.5, 0.01]).log() + 2)  # These are the policy; the soft value is 2.
    steps = {"action": torch.tensor([1, 1, 2]), "reward": torch.ones(3), "discount": torch.tensor([0.5, 0, 0])}
    expected = [1 + math.log(0.5) / 4 + 1, 1 + math.log(0.5) / 4, 1 - 0.5]
    assert agent.target(batch_for(agent, (3,), **steps)).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("cls", [QRDQN, IQN])
def test_munchausen_quantiles_have_the_mean_of_the_munchausen_target(cls, masked, monkeypatch):
    counts = {"quantiles": 4} | ({"acting_quantiles": 4} if cls is IQN else {})
    agent = make(cls, hidden=(8, 8), munchausen=True, munchausen_temperature=0.2, **counts)
    monkeypatch.setattr(IQN, "fractions", lambda self, batch, count, random: midpoints(count))
    shake(agent.q)
    batch = batch_for(agent)
    if masked:
        mask = torch.tensor([True, False, True]).expand(6, 3)
        batch = dataclasses.replace(batch, next_obs=dataclasses.replace(batch.next_obs, mask=mask))
    target = agent.target(batch, Random(0)) if cls is IQN else agent.target(batch)
    assert (target.std(-1) > 0).tolist() == (batch.discount > 0).tolist()
    assert_close(target.mean(-1), DQN.target(agent, batch), **EXACT)


def test_noise_of_size_zero_is_no_noise():
    noisy, plain = make(DQN, noisy=True), make(DQN)
    for name, weight in noisy.named_parameters():
        weight.data *= "sigma" not in name
    batch = batch_for(plain)
    assert_close(noisy.update(batch, Random(0)), plain.update(batch, Random(0)), **EXACT)


def test_tabular_sweeps_at_rate_one_reach_value_iteration():
    agent, successor, reward = make(QLearning, STATE), torch.randint(5, (5, 3)), torch.randn(5, 3)
    discount, expected = 0.5 * (successor != 4), torch.zeros(5, 3)
    states, actions = torch.arange(15) // 3, torch.arange(15) % 3
    sweep = batch_for(
        agent,
        (15,),
        obs=Obs(leaves={"obs": states[:, None]}),
        next_obs=Obs(leaves={"obs": successor.view(15, 1)}),
        action=actions,
        reward=reward.flatten(),
        discount=discount.flatten(),
    )
    for _ in range(40):
        agent.update(sweep, Random(0))
        expected = reward + discount * expected.amax(1)[successor]
    assert_close(agent.q.values, expected, **EXACT)


def test_naive_q_on_one_hot_states_is_tabular_and_dqn_with_a_fresh_target_is_naive():
    class Linear(NaiveQ):
        def make_head(self, features, outputs):
            head = nn.Linear(features, outputs, bias=False)
            nn.init.zeros_(head.weight)
            return head

    table, linear = make(QLearning, STATE, lr=0.25), make(Linear, STATE, hidden=(), lr=0.25)
    naive, dqn = make(NaiveQ, STATE, lr=0.25), make(DQN, STATE, lr=0.25, loss="squared", double=False)
    for _ in range(30):
        batch = batch_for(table, (1,))
        dqn.q_target.follow()
        for agent in (table, linear, naive, dqn):
            agent.update(batch, Random(0))
    assert table.q.values.any()
    assert_close(linear.q.head.weight.T, table.q.values, **EXACT)
    assert_close(weights(dqn.q), weights(naive.q), **EXACT)


def test_the_categorical_target_has_dqns_mean_and_its_priority_is_the_kl():
    agent = make(C51, double=False, support=(-20, 20), atoms=9)
    shake(agent.q)
    batch = batch_for(agent, reward=torch.rand(6))
    target = agent.target(batch)
    assert_close(target.sum(-1), torch.ones(6), **EXACT)
    assert_close(target @ agent.q.atoms, DQN.target(agent, batch), **EXACT)
    log_prob = agent.q.logits(batch.obs)[range(6), batch.action].log_softmax(-1)
    kl = nn.functional.kl_div(log_prob, target, reduction="none").sum(-1)
    assert_close(agent.critic_loss(batch, Random(0))[1], kl, **EXACT)


def test_rainbow_with_its_five_parts_off_is_c51():
    off = {"double": False, "dueling": False, "noisy": False, "n_step": 1, "priority_exponent": 0}
    assert all(getattr(Rainbow.Settings(), name) != value for name, value in off.items())
    rainbow, c51 = make(Rainbow, **off), make(C51, double=False)
    batch = batch_for(c51)
    assert_close(rainbow.update(batch, Random(0)), c51.update(batch, Random(0)), **EXACT)
    assert_close(weights(rainbow), weights(c51), **EXACT)


@pytest.mark.parametrize("double", [False, True])
def test_one_quantile_has_dqns_target_and_half_its_loss(double):
    quantile, dqn = make(QRDQN, quantiles=1, double=double), make(DQN, double=double)
    shake(dqn.q)
    quantile.q.load_state_dict(dqn.q.state_dict())
    batch = batch_for(dqn, (30,))
    assert_close(quantile.target(batch)[:, 0], dqn.target(batch), **EXACT)
    assert_close(2 * quantile.critic_loss(batch, Random(0))[0], dqn.critic_loss(batch, Random(0))[0], **EXACT)


def test_iqn_at_fixed_fractions_has_the_loss_of_qr_dqn_with_equal_outputs(monkeypatch):
    implicit, fixed = make(IQN, hidden=(8, 8), quantiles=4, acting_quantiles=4), make(QRDQN, quantiles=4)
    shake(implicit.q)
    monkeypatch.setattr(implicit, "fractions", lambda batch, count, random: midpoints(count))
    for ours, theirs in ((fixed.q, implicit.q), (fixed.q_target.network, implicit.q_target.network)):
        ours.quantiles = lambda obs, network=theirs: network.quantiles(obs, midpoints(4))
    batch = batch_for(fixed)
    assert_close(implicit.critic_loss(batch, Random(0)), fixed.critic_loss(batch, Random(0)), **EXACT)


@pytest.mark.parametrize(("risk", "fractions"), [(1.0, [0.25, 0.75]), (0.2, [0.05, 0.15])])
def test_risk_shrinks_the_fractions_that_iqn_acts_on(risk, fractions):
    agent = make(IQN, hidden=(8, 8), acting_quantiles=2, risk=risk)
    obs = batch_for(agent).obs
    assert_close(agent.q(obs), agent.q.quantiles(obs, torch.tensor(fractions)).mean(-1))


def test_pqn_is_n_step_dqn_at_lambda_one_and_one_step_at_zero():
    pqn, n_step = make(PQN, q_lambda=1, layer_norm=False), make(NStepDQN)
    batch = batch_for(pqn, (4, 3))
    assert_close(make(PQN, q_lambda=0, layer_norm=False).target(batch), make(NaiveQ).target(batch), **EXACT)
    for agent in (pqn, n_step):
        agent.update(with_extras(batch, return_=agent.target(batch)), Random(0))
    assert_close(weights(pqn.q), weights(n_step.q), **EXACT)


def on_policy_batch(agent, shift=0.0):
    batch = batch_for(agent, (4, 3))
    batch.next_obs.leaves["obs"][:-1] = batch.obs.leaves["obs"][1:]
    log_prob = agent.actor(batch.obs).log_prob(batch.action).detach() + shift
    return with_extras(batch, log_prob=log_prob, **agent.target(batch))


@pytest.mark.parametrize("shared", [False, True])
def test_the_first_step_of_ppo_has_a2cs_gradient(shared):
    common = {"shared": shared, "gae_lambda": 0.7, "value_weight": 0.3, "entropy_weight": 0.1}
    ppo, a2c = make(PPO, normalize_advantage="off", **common), make(A2C, **common)
    batch = on_policy_batch(ppo)
    assert ppo.update(batch, Random(0))["kl"] == 0
    a2c.update(batch, Random(0))
    for network in ("actor", "critic"):
        assert_close(weights(getattr(ppo, network)), weights(getattr(a2c, network)), **EXACT)


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {"memory": "gru"}) for name, entry in ALGORITHMS.items() if entry.sees == "any"]
    + [("a2c", {"shared": True}), ("ppo", {"shared": True}), ("ppo", {"critic_lr": 0.5})],
    ids=str,
)
def test_each_weight_has_exactly_one_optimizer(name, settings):
    agent = make(ALGORITHMS[name].load(), **settings)
    owned = [id(each) for part in agent.modules() if isinstance(part, Optimizer) for each in part.weights]
    assert sorted(owned) == sorted(id(each) for each in agent.parameters() if each.requires_grad)


@pytest.mark.parametrize(
    ("settings", "moves"),
    [
        ({"target_kl": 9.0}, [True, True]),
        ({"target_kl": 0.01}, [False, False]),
        ({"target_kl": 0.01, "shared": True}, [False, False]),
        ({"target_kl": 0.01, "critic_lr": 1}, [False, False]),
        ({"target_kl": 0.01, "critic_lr": 1, "kl_mode": "skip-actor"}, [False, True]),
    ],
)
def test_a_step_past_the_target_kl_is_not_taken(settings, moves):
    agent = make(PPO, **settings)
    before = [weights(agent.actor), weights(agent.critic)]
    agent.update(on_policy_batch(agent, shift=0.5), Random(0))
    assert [
        not torch.equal(*pair) for pair in zip(before, map(weights, (agent.actor, agent.critic)), strict=True)
    ] == moves


def test_value_clipping_takes_the_worse_error():
    agent = make(PPO, clip_value=True, clip=0.2)
    batch = batch_for(agent, (2,), extras={"value": torch.zeros(2), "return_": torch.tensor([1.0, -1.0])})
    assert agent.critic_loss(batch, torch.ones(2)).item() == pytest.approx((0.8**2 + 2**2) / 4)


def test_one_option_is_a2c():
    a2c = make(A2C, shared=True, gae_lambda=1, value_weight=1, entropy_weight=0.01)
    options = make(OptionCritic, options=1, switching_cost=0)
    network = options.network
    for ours, theirs in (
        (network.body, a2c.actor.body),
        (network.q, a2c.critic.head),
        (network.policies, a2c.actor.head),
    ):
        ours.load_state_dict(theirs.state_dict())
    options.network_target.follow()
    batch = on_policy_batch(a2c)
    a2c.update(batch, Random(0))
    batch = with_extras(batch, option=torch.zeros(4, 3).long(), starts=torch.zeros(4, 3).bool())
    batch = dataclasses.replace(batch, obs=dataclasses.replace(batch.obs, carry={"option": torch.ones(4, 3, 1)}))
    options.update(with_extras(batch, return_=options.target(batch)), Random(0))
    assert_close(weights(network.body), weights(a2c.actor.body), **EXACT)
    assert_close(weights(network.policies), weights(a2c.actor.head), **EXACT)


@pytest.mark.parametrize(
    ("endings", "previous", "shares"),
    [
        ([-99, 99, 99], [1, 0, 0], [1, 0, 0]),  # Never ends.
        ([99, -99, -99], [1, 0, 0], [0.1, 0.1, 0.8]),  # Always ends: epsilon-greedy on the values.
        ([0, 99, -99], [1, 0, 0], [0.55, 0.05, 0.4]),  # Only the previous option's ending counts...
        ([0, -99, 99], [1, 0, 0], [0.55, 0.05, 0.4]),
        ([-99, -99, -99], [0, 0, 0], [0.1, 0.1, 0.8]),  # ...and an episode's start has none.
    ],
)
def test_which_option_follows(endings, previous, shares):
    agent = make(OptionCritic, options=3, epsilon=0.3)
    for layer, bias in ((agent.network.ending, endings), (agent.network.q, [0, 1, 2])):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(bias).double()
    carry = {"option": torch.tensor(previous).double().expand(5000, 3), "survival": torch.ones(5000)}
    decision = agent.act(Obs(leaves={"obs": torch.zeros(5000, 1, 3)}, carry=carry), Random(0), greedy=False)
    assert (decision.extras["option"].bincount(minlength=3) / 5000).tolist() == pytest.approx(shares, abs=0.02)


def test_the_ending_loss_by_hand():
    agent = make(OptionCritic, epsilon=0.5, switching_cost=0.25)
    obs = Obs(leaves={}, carry={"option": torch.tensor([[1.0, 0.0], [0.0, 0.0]])})
    q, ending = torch.tensor([[0.0, 4.0]] * 2), torch.tensor([[0.5, 0.9]] * 2)
    assert agent.ending_loss(batch_for(agent, (2,), obs=obs), q, ending).item() == 0.5 * (0 - 3 + 0.25) / 2


def test_td3_with_one_critic_and_no_smoothing_is_ddpg():
    class Single(TD3):
        critic_count = 1

    agents = make(Single, smoothing_std=0), make(DDPG)
    for _ in range(2):
        batch = batch_for(agents[0])
        for agent in agents:
            agent.update_critics(batch, Random(0))
            agent.update_actor(batch, Random(0))
    assert_close(*map(weights, agents), **EXACT)


def test_saturation_costs_nothing_inside_the_bounds_and_has_a_slope_where_a_tanh_has_none():
    given = torch.tensor([[0.0, -2.1], [5.0, 0.0]], requires_grad=True)
    cost = saturation(given.tanh())
    cost.sum().backward()
    assert cost.tolist() == pytest.approx([0, 5.614**2], rel=0.01)  # 2 log cosh 5 = 8.614.
    assert given.grad[1, 0] == pytest.approx(2 * 5.614 * 2, rel=0.01)


@pytest.mark.parametrize("name", ["ddpg", "td3", "quota-continuous", "ace"])
def test_an_actor_that_is_stuck_at_a_bound_is_drawn_back(name):
    def move(weight):
        agent = make(ALGORITHMS[name].load(), saturation_weight=weight)
        actor = agent.network.actors if name == "ace" else agent.actor
        bias = [each for key, each in actor.named_parameters() if key.endswith("bias")][-1]
        bias.data.fill_(6)
        agent.update_actor(batch_for(agent, extras={"actor": torch.zeros(6).long()}), Random(0))
        return bias.data - 6

    assert move(0).abs().max() < 1e-3
    assert move(0.01).max() < -0.1


def test_cold_and_certain_sac_has_td3s_unsmoothed_target():
    sac, td3 = make(SAC, alpha=1e-30), make(TD3, smoothing_std=0)
    head, layers = sac.actor.head, td3.actor_target.network
    head.bias.data[2:] = -99
    layers[0].load_state_dict(sac.actor.body.state_dict())
    layers[1].load_state_dict({"weight": head.weight[:2], "bias": head.bias[:2]})
    td3.critics_target.load_state_dict(sac.critics_target.state_dict())
    batch = batch_for(sac)
    assert_close(sac.target(batch, Random(0)), td3.target(batch, Random(0)), **EXACT)


def test_the_soft_target_subtracts_the_weighted_log_probability():
    warm, cold = make(SAC, alpha=0.5), make(SAC, alpha=1e-30)
    batch = batch_for(warm)
    log_prob = warm.actor(batch.next_obs).sample(Random(0))[1]
    assert_close(warm.target(batch, Random(0)) - cold.target(batch, Random(0)), -0.5 * batch.discount * log_prob)


@pytest.mark.parametrize(("target_entropy", "rises"), [(5.0, True), (-5.0, False)])
def test_alpha_rises_when_entropy_is_below_its_target(target_entropy, rises):
    agent = make(SAC, target_entropy=target_entropy, alpha=0.5)
    agent.update(batch_for(agent), Random(0))
    assert (agent.alpha > 0.5) == rises


def test_small_importance_weights_do_not_shift_the_entropy_that_alpha_aims_at():
    plain, weighted = make(SAC), make(SAC)
    batch = batch_for(plain)
    plain.update(batch, Random(0))
    weighted.update(dataclasses.replace(batch, weight=batch.weight / 4), Random(0))
    assert_close(weighted.alpha, plain.alpha, **EXACT)


def test_an_actors_step_leaves_the_critics_alone():
    agent = make(TD3)
    actor, critics = weights(agent.actor), weights(agent.critics)
    agent.update_actor(batch_for(agent), Random(0))
    assert torch.equal(weights(agent.critics), critics)
    assert not torch.equal(weights(agent.actor), actor)
    assert_close(weights(agent.actor_target), actor.lerp(weights(agent.actor), 0.005), **EXACT)
