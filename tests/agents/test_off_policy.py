"""Off-PAC and its three relatives, against one another and against their equations written out step by step."""

import dataclasses
import itertools
import math

import gymnasium
import pytest
import torch
from equations import EXACT, batch_for, carrying, copy_layers, make, shake, weights
from gymnasium import spaces
from subjects import Subject
from torch import nn
from torch.testing import assert_close

import canter
from canter.agents import COFPAC, EmphaticAC, GeoffPAC, OffPAC
from canter.core.spaces import ActionPart, Spaces
from canter.maths.distributions import uniform_log_prob
from canter.maths.losses import per_sample_gradients

exact = pytest.mark.usefixtures("float64")
STREAMS = 4


def steps_for(agent, count=4):
    """Consecutive steps of each stream, among them both kinds of ending."""
    batches = [batch_for(agent, (STREAMS,)) for _ in range(count)]
    return [dataclasses.replace(each, truncated=~each.terminated & (torch.rand(STREAMS) < 0.3)) for each in batches]


def trained_actor(agent, steps):
    traces = agent.initial_traces(STREAMS)
    for batch in steps:
        _, traces = agent.update_actor(batch, traces)
    return weights(agent.actor)


def pin(critic, value=1.0):
    critic[0].head.weight.data.zero_()
    critic[0].head.bias.data.fill_(math.log(math.expm1(value)))


def alike(first, second):
    shake(first)
    for part in (lambda a: a.actor, lambda a: a.critics["value"], lambda a: a.critics_target.network["value"]):
        copy_layers(part(first), part(second))
    return first, second


@exact
@pytest.mark.parametrize(
    ("kind", "settings", "pinned", "base"),
    [
        (GeoffPAC, {"gamma_hat": 0, "emphasis_lambda": 1}, "ratio", EmphaticAC),
        (EmphaticAC, {"emphasis_lambda": 0}, None, OffPAC),
        (COFPAC, {"entropy_weight": 0}, "emphasis", OffPAC),
    ],
)
def test_with_its_weighting_switched_off_each_is_a_simpler_one(kind, settings, pinned, base):
    agent, simpler = alike(make(kind, lr=0.1, **settings), make(base, lr=0.1))
    if pinned:
        pin(agent.critics[pinned])
    steps = steps_for(agent)
    assert_close(trained_actor(agent, steps), trained_actor(simpler, steps), **EXACT)


def gradient(value, module):
    return nn.utils.parameters_to_vector(torch.autograd.grad(value, list(module.parameters()), retain_graph=True))


@exact
def test_where_the_policy_is_the_behaviour_off_pac_is_one_step_actor_critic():
    agent = make(OffPAC)
    shake(agent.critics_target)
    agent.actor.head.layer.weight.data.zero_()
    batch, actor, critic = batch_for(agent), weights(agent.actor), weights(agent.critics)
    error = (
        batch.reward + batch.discount * agent.critics_target.network["value"](batch.next_obs) - agent.value(batch.obs)
    )
    ascent = gradient((error.detach() * agent.actor(batch.obs).log_prob(batch.action)).mean(), agent.actor)
    descent = gradient(error.square().mean() / 2, agent.critics)
    log_prob = agent.actor(batch.obs).log_prob(batch.action)
    batch = batch.with_extras(rho=agent.rho(batch, log_prob), emphasis=torch.ones(6))
    agent.actor_optimizer.step(agent.actor_loss(batch, log_prob))
    assert_close(weights(agent.actor), actor + ascent, **EXACT)
    agent.critic_optimizer.step(agent.critic_loss(batch, agent.value(batch.obs)))
    assert_close(weights(agent.critics), critic - descent, **EXACT)


@exact
def test_gradients_of_each_sample_equal_a_loop_of_backward_passes():
    agent = make(OffPAC)
    batch = batch_for(agent)
    log_prob = agent.actor(batch.obs).log_prob(batch.action)
    slow = torch.stack([gradient(each, agent.actor) for each in log_prob])
    assert_close(per_sample_gradients(log_prob, list(agent.actor.parameters())), slow, **EXACT)


@exact
@pytest.mark.parametrize("centered", [False, True])
def test_geoff_pac_follows_its_traces_written_out_for_one_stream_at_a_time(centered):
    agent = make(GeoffPAC, lr=0.1, gamma_hat=0.8, emphasis_lambda=0.7, shift_lambda=0.6, center_values=centered)
    shake(agent)
    slow, steps, baseline = agent.clone(), steps_for(agent, 5), 0
    last = [dict.fromkeys("FBkcDe", 0) for _ in range(STREAMS)]
    for batch in steps:
        log_prob, ascent = slow.actor(batch.obs).log_prob(batch.action), 0
        with torch.no_grad():
            value, ratio = slow.value(batch.obs), slow.critics["ratio"](batch.obs).clamp(max=2)
            error, rho = slow.target(batch) - value, (3 * log_prob.exp()).clamp(max=2)
        for n, was in enumerate(last):
            now = {"k": rho[n], "c": ratio[n], "D": gradient(log_prob[n], slow.actor)}
            now["e"] = not (batch.terminated[n] or batch.truncated[n])
            now["F"] = now["c"] + 0.9 * was["e"] * was["k"] * was["F"]
            shift = was["c"] * was["k"] * was["D"]
            now["B"] = shift + 0.8 * was["k"] * was["B"]
            ascent += (0.3 * now["c"] + 0.7 * now["F"]) * now["k"] * error[n] * now["D"]
            ascent += 0.8 * (value[n] - baseline) * (0.4 * shift + 0.6 * now["B"])
            last[n] = now
        baseline += centered * 0.05 * (value.mean() - baseline)
        nn.utils.vector_to_parameters(weights(slow.actor) + 0.1 * ascent / STREAMS, slow.actor.parameters())
    assert_close(trained_actor(agent, steps), weights(slow.actor), **EXACT)


@exact
@pytest.mark.parametrize("centered", [False, True])
def test_only_centred_values_keep_a_cost_that_every_state_shares_from_moving_the_actor(centered):
    agent = make(GeoffPAC, center_values=centered)
    for critic in (agent.critics["value"], agent.critics_target.network["value"]):
        critic.head.weight.data.zero_()
        critic.head.bias.data.fill_(-100)
    batch = batch_for(agent, (STREAMS,), reward=torch.full((STREAMS,), -10.0), discount=torch.full((STREAMS,), 0.9))
    for _ in range(300):
        agent.centered_value(batch)
    before = weights(agent.actor)
    assert torch.allclose(trained_actor(agent, [batch] * 2), before, atol=1e-4) == centered


@exact
def test_the_mean_emphasis_and_importance_ratio_are_logged():
    agent = make(EmphaticAC, emphasis_lambda=0.5)
    agent.actor.head.layer.weight.data.zero_()
    agent.actor.head.layer.bias.data = torch.tensor([0.5, 0.25, 0.25]).log()
    batch = dataclasses.replace(batch_for(agent, (2,)), action=torch.tensor([0, 1]))
    metrics, _ = agent.update_actor(batch, {"followon": torch.tensor([0.0, 6.0])})
    assert [metrics["emphasis"].item(), metrics["rho"].item()] == pytest.approx([(1 + 4) / 2, (1.5 + 0.75) / 2])


@exact
def test_a_stream_that_took_no_step_keeps_its_traces():
    agent = make(GeoffPAC)
    before = {name: torch.rand_like(each) for name, each in agent.initial_traces(2).items()}
    _, after = agent.update_actor(batch_for(agent, (2,), weight=torch.tensor([2.0, 0.0])), before)
    for name, trace in after.items():
        assert torch.equal(trace[..., 1], before[name][..., 1])
        assert not torch.equal(trace[..., 0], before[name][..., 0])


@exact
@pytest.mark.parametrize(("kind", "name", "onward"), [(COFPAC, "emphasis", 1 + 0.9 * 3 * 2), (GeoffPAC, "ratio", 1.6)])
def test_a_first_state_is_trained_and_a_last_one_hands_nothing_to_its_successor(kind, name, onward):
    agent = make(kind, **{"normalization_weight": 0} if kind is GeoffPAC else {})
    pin(agent.critics[name], 4)
    pin(agent.critics_target.network[name], 2)
    endings = {"terminated": torch.zeros(3).bool(), "truncated": torch.tensor([False, False, True])}
    batch = carrying(batch_for(agent, (3,), discount=torch.full((3,), 0.9), **endings), time=torch.tensor([0.0, 1, 2]))
    rho, at_start = torch.full((3,), 3.0), 1 if kind is COFPAC else 1 + 0.05 * 0.6
    batch, value = batch.with_extras(rho=rho), agent.value(batch.obs)
    own = agent.critic_loss(batch, value) - OffPAC.critic_loss(agent, batch, value)
    assert own.item() == pytest.approx((2 * (onward - 4) ** 2 + (at_start - 4) ** 2) / 6)


@exact
@pytest.mark.parametrize("ratio", [0.5, 1.5])
def test_the_normalising_loss_pushes_the_ratio_toward_one_from_both_sides(ratio):
    losses = []
    for weight in (0, 1):
        torch.manual_seed(0)
        agent = make(GeoffPAC, normalization_weight=weight)
        pin(agent.critics["ratio"], ratio)
        batch = carrying(batch_for(agent), time=torch.ones(6)).with_extras(rho=torch.ones(6))
        losses.append(agent.critic_loss(batch, agent.value(batch.obs)).item())
    assert losses[1] - losses[0] == pytest.approx((ratio - 1) * ratio)


def test_the_behaviours_density_counts_legal_choices_and_the_volume_of_numbers():
    choices = ActionPart(name="a", kind="choice", shape=(2,), sizes=(2, 3), starts=(0, 0))
    numbers = ActionPart(name="b", kind="number", shape=(2,), low=(0, -30), high=(1, 5))
    mixed, mask = Spaces(leaves=(), parts=(choices, numbers)), torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]]).bool()
    assert math.exp(uniform_log_prob(mixed, None)) == pytest.approx(1 / 24)
    assert uniform_log_prob(mixed, mask).exp().tolist() == pytest.approx([1 / 8, 1 / 24])


def test_each_stream_meets_its_own_steps_in_order_though_some_spend_a_step_on_a_reset(monkeypatch):
    seen, update = [], EmphaticAC.update_actor

    def spy(agent, batch, traces):
        pairs = zip(batch.obs.leaves["obs"].tolist(), batch.next_obs.leaves["obs"].tolist(), strict=True)
        ended = (batch.terminated | batch.truncated).tolist()
        seen.append(list(zip(batch.weight.tolist(), pairs, ended, strict=True)))
        return update(agent, batch, traces)

    monkeypatch.setattr(EmphaticAC, "update_actor", spy)
    poles = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    Subject("emphatic-ac", False).train(poles, steps=240, warmup_steps=0, rollout_steps=3)
    streams = [[step for step in stream if step[0]] for stream in zip(*seen, strict=True)]
    assert sum(map(len, streams)) == 240 < 4 * len(seen)
    for stream in streams:
        assert all(ended or arrived == later[1][0] for (_, (_, arrived), ended), later in itertools.pairwise(stream))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"random_steps": 100}, "need the behaviour's density"), ({"n_step": 3}, "only one step of the behaviour")],
)
def test_behaviour_that_cannot_be_corrected_for_is_refused(settings, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.train("cof-pac", "CartPole-v1", **settings)


def test_actions_without_bounds_are_refused():
    with pytest.raises(canter.CanterError, match="their bounds, and these have none") as caught:
        canter.Learner("off-pac", spaces.Discrete(2), spaces.Box(-math.inf, math.inf, (1,)))
    suggested = str(caught.value).partition("These do: ")[2]
    assert ("ppo" in suggested, "pac" in suggested, "emphatic" in suggested) == (True, False, False)


def test_the_actors_gradient_reaches_back_through_its_memory_which_is_as_it_was_in_acting(monkeypatch):
    subject, update, checked = Subject("off-pac", False), OffPAC.update_actor, []

    def spy(agent, batch, traces):
        as_stored = dataclasses.replace(batch.obs, history=None, position=None)
        recalled, stored = (agent.actor.body(obs).sum() for obs in (batch.obs, as_stored))
        assert_close(recalled, stored)
        checked.append(not torch.allclose(gradient(recalled, agent.actor.body), gradient(stored, agent.actor.body)))
        return update(agent, batch, traces)

    monkeypatch.setattr(OffPAC, "update_actor", spy)
    subject.train(
        subject.recall(), steps=64, rollout_steps=1, memory="gru", sequence_steps=2, lr=0, normalize_obs=False
    )
    assert checked[:3] == [False, True, True]  # An episode's first step has no past.
