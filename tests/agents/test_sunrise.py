import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from equations import EXACT, batch_for, make, shake
from subjects import Subject
from torch.testing import assert_close

import canter
from canter.accel.nesting import Nest
from canter.accel.trace.tracer import Tracer
from canter.agents import SAC, Sunrise
from canter.cli import main
from canter.core.random import Random
from canter.envs.probes import Recall
from canter.maths.losses import select_row

exact = pytest.mark.usefixtures("float64")
SUNRISE = Subject("sunrise", continuous=True)


def masked_batch(agent, shape=(6,), **fields):
    return batch_for(agent, shape, extras={"mask": torch.ones(*shape, agent.settings.members).bool()}, **fields)


def member_state(sunrise, member):
    """The member's weights, as those of a SAC."""
    count, state = sunrise.settings.members, {"log_alpha": sunrise.log_alpha[member]}
    first, _, last = sunrise.actor.head.ensemble
    for name, layer in {"actor.body.hidden.0": first, "actor.head": last}.items():
        state |= {f"{name}.weight": layer.weight[member].T, f"{name}.bias": layer.bias[member, 0]}
    critics = {name: each for name, each in sunrise.named_parameters() if name.startswith("critics")}
    state |= {name: each[[member, count + member]] for name, each in critics.items()}
    return {name: each.detach().clone() for name, each in state.items()}


class MembersNoise(Random):
    """One member's part of the noise that the ensemble draws from the same seed."""

    def __init__(self, seed, member, members):
        super().__init__(seed)
        self.member, self.members = member, members

    def normal(self, shape):
        return super().normal((*shape[:-1], self.members, shape[-1]))[..., self.member, :]


@exact
@pytest.mark.parametrize("disagreement", ["own-action", "each-action"])
@pytest.mark.parametrize(("members", "shape"), [(1, (6,)), (3, (6,)), (3, (4, 2))])
def test_without_masks_and_weights_the_members_are_independent_sacs(members, shape, disagreement):
    common = {"optimizer": "adam", "lr": 0.05, "tau": 0.3}
    sunrise = make(Sunrise, members=members, backup_temperature=0, disagreement=disagreement, **common)
    sacs = [make(SAC, **common) for _ in range(members)]
    for member, sac in enumerate(sacs):
        sac.load_state_dict(member_state(sunrise, member), strict=False)
    for seed in range(3):
        batch = masked_batch(sunrise, shape, weight=torch.rand(shape))
        together = sunrise.update(batch, Random(seed))
        apart = [sac.update(batch, MembersNoise(seed, member, members)) for member, sac in enumerate(sacs)]
        for name in ("critic_loss", "actor_loss"):
            assert_close(together[name], sum(each[name] for each in apart), **EXACT)
    for member, sac in enumerate(sacs):
        state = member_state(sunrise, member)
        assert_close(state, {name: sac.state_dict()[name] for name in state}, **EXACT)


@exact
def test_the_members_start_apart():
    agent = make(Sunrise)
    batch = batch_for(agent, (1,))
    assert len(agent.actor(batch.obs).mean.unique()) == len(agent.critics(batch.obs, batch.action).unique()) == 6


@exact
def test_a_member_learns_from_its_own_transitions_as_if_the_batch_had_no_others():
    agent, start = make(Sunrise, backup_temperature=0), member_state(make(Sunrise), 2)
    other = agent.clone()
    batch = batch_for(agent, extras={"mask": torch.tensor([[True, True, False]] * 2 + [[True, False, False]] * 4)})
    changed = dataclasses.replace(batch, reward=batch.reward + (torch.arange(6) >= 2))
    changed = dataclasses.replace(
        changed, obs=dataclasses.replace(batch.obs, leaves={"obs": batch.obs.leaves["obs"].clone()})
    )
    changed.obs.leaves["obs"][2:] += 1
    agent.update(batch, Random(0))
    other.update(changed, Random(0))
    assert not torch.equal(member_state(agent, 0)["log_alpha"], member_state(other, 0)["log_alpha"])
    assert_close(member_state(agent, 1), member_state(other, 1), **EXACT)
    assert_close(member_state(agent, 2), start, **EXACT)  # It has none.


def with_values(agent, values):
    """Gives each critic one value everywhere."""
    agent.critics.head[-1].weight.data.zero_()
    agent.critics.head[-1].bias.data = torch.tensor(values).view(-1, 1, 1)
    agent.critics_target.follow()
    return agent


@exact
@pytest.mark.parametrize("disagreement", ["own-action", "each-action"])
@pytest.mark.parametrize(
    ("values", "weight"), [([3.0] * 4, 1), ([3.0, 3.0, 1.0, 1.0], 0.61920292), ([0, 0, 0, 999.0], 0.5)]
)
def test_the_weight_of_a_backup_by_hand_falls_on_the_critics_loss_alone(values, weight, disagreement):
    def update(temperature):
        agent = make(Sunrise, members=2, lr=1e-15, backup_temperature=temperature, disagreement=disagreement)
        return with_values(agent, values).update(batch, Random(0))

    batch = masked_batch(make(Sunrise, members=2))
    weighted, plain = update(2), update(0)
    assert weighted["backup_weight"].item() == pytest.approx(weight)  # A population deviation of 1 in the second.
    assert weighted["critic_loss"].item() == pytest.approx(weight * plain["critic_loss"].item())
    assert weighted["actor_loss"].item() == pytest.approx(plain["actor_loss"].item())


@exact
def test_disagreement_is_measured_at_each_members_own_action_or_at_each_action_in_turn():
    own, each = make(Sunrise, backup_temperature=1), make(Sunrise, backup_temperature=1, disagreement="each-action")
    batch = masked_batch(own)
    actions, _ = own.actor(batch.next_obs).sample(Random(0))
    q = torch.stack([own.critics_target(batch.next_obs, action) for action in actions.unbind(1)])  # [N, 2N, B]
    at_own = torch.stack([q[critic % 3, critic] for critic in range(6)])
    of_own, of_each = (agent.with_next_values(batch, Random(0)).extras["backup_weight"] for agent in (own, each))
    assert_close(of_own[:, 0], 0.5 + (-at_own.std(0, correction=0)).sigmoid(), **EXACT)
    assert_close(of_each.T, 0.5 + (-q.std(1, correction=0)).sigmoid(), **EXACT)


@exact
@pytest.mark.parametrize("optimism", [0, 5])
def test_ucb_takes_the_proposal_with_the_highest_bound_over_all_online_critics(optimism):
    agent = make(Sunrise, optimism=optimism)
    shake(agent.critics)
    obs = batch_for(agent, (50,)).obs
    proposals, _ = agent.actor(obs).sample(Random(0))
    q = torch.stack([agent.critics(obs, action) for action in proposals.unbind(1)], -1)
    best = (q.mean(0) + optimism * q.std(0, correction=0)).argmax(-1)
    assert (best != q.mean(0).argmax(-1)).any() == bool(optimism)
    assert_close(agent.act(obs, Random(0), greedy=False).action, select_row(proposals, best), **EXACT)


def telling(**settings):
    """An agent whose member i always gives the action i / 4."""
    agent = make(Sunrise, **settings)
    head = agent.actor.head.ensemble[-1]
    head.weight.data.zero_()
    head.bias.data[..., :2], head.bias.data[..., 2:] = (torch.arange(3) / 4).atanh().view(3, 1, 1), -99
    obs = batch_for(agent, (3000,)).obs
    return agent, dataclasses.replace(obs, carry={name: torch.zeros(3000, 3) for name in agent.carry_shapes()})


def who_acted(decision):
    return (4 * decision.action[:, 0]).round().long()


@exact
def test_a_random_member_is_drawn_for_each_stream_and_plays_its_whole_episode():
    (agent, obs), random = telling(exploration="random"), Random(0)
    first = agent.act(obs, random, greedy=False)
    second = agent.act(dataclasses.replace(obs, carry=first.carry), random, greedy=False)
    assert who_acted(first).bincount().tolist() == pytest.approx([1000] * 3, abs=80)
    assert torch.equal(who_acted(first), who_acted(second))


@exact
@pytest.mark.parametrize("exploration", ["ucb", "random"])
def test_evaluation_takes_the_mean_or_a_fresh_member_at_each_step_or_one_member(exploration):
    def evaluate(**settings):
        (agent, obs), random = telling(exploration=exploration, **settings), Random(0)
        first = agent.act(obs, random, greedy=True)
        return first, agent.act(dataclasses.replace(obs, carry=obs.carry | first.carry), random, greedy=True)

    assert_close(evaluate()[0].action, torch.full((3000, 2), 0.25))
    assert_close(evaluate(member=2)[0].action, torch.full((3000, 2), 0.5))
    first, second = map(who_acted, evaluate(evaluation="random"))
    assert (3 * first + second).bincount().tolist() == pytest.approx([333] * 9, abs=60)


@exact
@pytest.mark.parametrize(
    ("settings", "share"), [({}, 0.5 + 0.5**3 / 3), ({"mask_probability": 0}, 1 / 3), ({"mask_probability": 1}, 1)]
)
def test_masks_are_fair_coins_by_default_and_never_leave_a_transition_to_nobody(settings, share):
    agent, obs = telling(**settings)
    mask = agent.act(obs, Random(0), greedy=False).extras["mask"]
    assert mask.any(-1).all()
    assert mask.double().mean(0).tolist() == pytest.approx([share] * 3, abs=0.03)
    assert share != 1 / 3 or (mask.sum(-1) == 1).all()


def test_a_transition_keeps_the_mask_that_it_was_stored_with_even_in_the_warm_up(monkeypatch):
    seen, update = set(), Sunrise.update_critics

    def spying(self, batch, random):
        seen.update(zip(batch.reward.tolist(), map(tuple, batch.extras["mask"].tolist()), strict=True))
        return update(self, batch, random)

    monkeypatch.setattr(Sunrise, "update_critics", spying)
    SUNRISE.train("Pendulum-v1", steps=64, normalize_reward=False)
    rewards, masks = zip(*seen, strict=True)
    assert len(set(rewards)) == len(seen) > 40
    assert len(set(masks)) == 7
    assert all(map(any, masks))


@exact
@pytest.mark.parametrize("disagreement", ["own-action", "each-action"])
def test_the_graphs_of_five_members_have_as_many_operations_as_those_of_two(disagreement):
    def operations(members):
        agent = make(Sunrise, members=members, disagreement=disagreement, optimizer="adam", layer_norm=True)
        batch = masked_batch(agent)
        calls = {Sunrise.update: (batch, Random(0)), Sunrise.act: (batch.obs, Random(0), False)}
        traces = (Tracer(method, agent, Nest((given, ()))).trace() for method, given in calls.items())
        return [len(trace.graph.nodes) for trace in traces]

    assert operations(5) == operations(2)


def test_ucb_refuses_keys_that_only_the_critics_see_and_a_random_member_takes_them():
    env = functools.partial(Recall, continuous=True)
    hidden = {"critic_only": (next(iter(env().observation_space)),), "steps": 56}
    with pytest.raises(canter.CanterError, match=r'ucb acts through the critics. Set exploration="random"'):
        SUNRISE.train(env, **hidden)
    policy = canter.load(SUNRISE.train(env, exploration="random", **hidden).path, sample=True)
    assert env().action_space.contains(policy(env().reset(seed=0)[0]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return SUNRISE.train("Pendulum-v1", steps=64, hidden=(64, 64), out=tmp_path_factory.mktemp("sunrise") / "run").path


OBS = np.array([1, 0, 0.5], np.float32)


def test_a_stored_policy_is_loaded_in_any_of_the_three_ways(trained):
    alone = [canter.load(trained, member=member)(OBS) for member in range(3)]
    assert [action.shape for action in alone] == [(1,)] * 3
    assert len(np.unique(alone)) == 3
    np.testing.assert_allclose(canter.load(trained)(OBS), np.mean(alone, 0), atol=1e-6)
    assert len(np.unique(canter.load(trained, evaluation="random").batch([OBS] * 9))) == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"member": 3}, "no member=3"),
        ({"member": 1, "evaluation": "random"}, "cannot apply: member 1 acts alone"),
        ({"members": 2}, "only evaluation, exploration, member, optimism may be changed"),
    ],
)
def test_loading_refuses_what_it_cannot_change(trained, settings, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.load(trained, **settings)


@pytest.mark.long
def test_a_member_is_exported_without_the_others_weights(trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    canter.export(trained, "all.onnx")
    assert main(["export", str(trained), "one.onnx", "--member", "1"]) == 0
    (action,) = onnxruntime.InferenceSession("one.onnx").run(None, {"obs": OBS[None]})
    np.testing.assert_allclose(action[0], canter.load(trained, member=1)(OBS), atol=1e-5)
    actor_bytes = 4 * (4 * 64 + 65 * 64 + 65 * 2)
    saved = Path("all.onnx").stat().st_size - Path("one.onnx").stat().st_size
    assert saved == pytest.approx(2 * actor_bytes, rel=0.1)


@pytest.mark.parametrize("settings", [{}, {"exploration": "random"}, {"member": 0}], ids=str)
def test_each_way_of_exploring_is_exported_with_memory(settings):
    run = SUNRISE.train(SUNRISE.recall(), steps=56, memory="gru")
    exported = canter.export(canter.load(run.path, sample=True, **settings), "policy.c")
    assert ("memory.member" in exported.inputs) == ("exploration" in settings)
    assert ("memory.state1" in exported.inputs) == (not settings)  # The critics'.
