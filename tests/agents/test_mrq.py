"""MR.Q's equations against numbers worked by hand, and the order of its steps."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from equations import CHOICE, NUMBERS, VECTOR, batch_for, shake, weights
from subjects import without_curve
from torch import nn

import canter
from canter.agents import MRQ
from canter.agents.building import build_agent
from canter.core.random import ProxyRandom, Random
from canter.core.records import Obs
from canter.core.spaces import Leaf, Spaces
from canter.envs.probes import ConstantReward, DelayedReward, Rescaled
from canter.maths.augmentation import random_shift
from canter.maths.two_hot import two_hot

PIXELS = Leaf(name="obs", kind="image", shape=(84, 84, 3), dtype="uint8", channels_last=True, bounds=(0, 255))
QUIET = {"progress": False, "eval_every_steps": 0, "threads": 1, "compile": "off", "hidden": (8,), "batch_size": 8}


def make(part=NUMBERS, leaf=VECTOR, masked=False, **settings):
    spaces = Spaces(leaves=(leaf,), parts=(part,), masked=masked)
    return build_agent(MRQ, spaces, MRQ.Settings(**{"hidden": (8,)} | settings), seed=0)


def giving(layer, bias):
    """Its output is then this, whatever its input."""
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.as_tensor(bias).view_as(layer.bias))


def test_a_reward_is_shared_between_its_two_bins_so_that_the_mean_is_exact():
    bins = make().model.bins
    shares = two_hot(torch.tensor(1.0), bins)
    assert shares.nonzero().flatten().tolist() == [34, 35]
    assert [*shares[34:36].tolist(), *bins[34:36].tolist()] == pytest.approx([0.8078, 0.1922, 0.8682, 1.5536], abs=1e-4)
    rewards = torch.tensor([-1e9, -300.0, 0.0, 1e-3, 1e9])
    assert (two_hot(rewards, bins) @ bins).tolist() == pytest.approx([-22_025.5, -300, 0, 1e-3, 22_025.5], rel=1e-5)


def test_the_target_takes_the_lower_critic_out_of_the_old_unit_and_into_the_new():
    agent = make()
    giving(agent.critics_target.network[-1], [7.0, 2.0])
    agent.reward_size_target.fill_(0.5)
    agent.reward_size.fill_(2)
    batch = batch_for(agent, (1,), reward=torch.tensor([1.0]), discount=torch.tensor([0.9]))
    assert agent.target(batch, Random(0)).item() == pytest.approx(0.95)  # (1 + 0.9 * 0.5 * 2) / 2


@pytest.mark.parametrize(("errors", "mass", "loss"), [((0.5, -32.0), 4, 15.8125), ((0.5, 0.2), 1, 0.0725)])
def test_a_priority_is_the_larger_error_and_at_least_one(errors, mass, loss):
    agent = make()
    giving(agent.critics[-1], errors)
    metrics = agent.update(batch_for(agent, (1,), reward=torch.zeros(1), discount=torch.zeros(1)), Random(0))
    needs = agent.given_settings.needs().replay
    assert (metrics["priority"].item() + needs.priority_offset) ** needs.priority_exponent == pytest.approx(mass)
    assert metrics["critic_loss"].item() == pytest.approx(loss)


@pytest.mark.parametrize("part", [NUMBERS, CHOICE], ids=["numbers", "choice"])
def test_each_kind_of_step_leaves_the_others_networks_as_they_were(part):
    agent = make(part)

    def moved(update, shape):
        before = [weights(each) for each in (agent.model, agent.actor, agent.critics)]
        update(batch_for(agent, shape), Random(0))
        return [
            not old.equal(weights(new))
            for old, new in zip(before, (agent.model, agent.actor, agent.critics), strict=True)
        ]

    assert moved(agent.update, (6,)) == [False, True, True]
    assert moved(agent.update_model, (3, 6)) == [True, False, False]


def slow_model_loss(agent, batch, lengths):
    total, model = 0, agent.model
    for column, length in enumerate(lengths):
        state, _ = model(Obs(leaves={"obs": batch.obs.leaves["obs"][0, column][None]}))
        for time in range(length):
            target, _ = agent.model_target(Obs(leaves={"obs": batch.next_obs.leaves["obs"][time, column][None]}))
            state, logits, ending = model.predict(model.features(state, None, batch.action[time, column][None]))
            total += nn.functional.mse_loss(state, target)
            total += 0.1 * nn.functional.cross_entropy(logits, two_hot(batch.reward[time, column][None], model.bins))
            total += 0.1 * agent.has_terminated * (ending[0] - float(batch.terminated[time, column])) ** 2
    return total / len(lengths)


@pytest.mark.parametrize("has_terminated", [False, True])
def test_the_models_loss_and_gradient_are_summed_along_each_sequence_up_to_its_end(has_terminated):
    agent, lengths = make(), [3, 1, 2, 3]
    shake(agent.model)
    agent.has_terminated.fill_(has_terminated)
    is_step = torch.arange(3)[:, None] < torch.tensor(lengths)
    batch = batch_for(agent, (3, 4), weight=is_step * 12 / 9)
    losses = agent.model_loss(batch, Random(0)), slow_model_loss(agent, batch, lengths)
    fast, slow = ([loss, *torch.autograd.grad(loss, list(agent.model.parameters()))] for loss in losses)
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=1e-4)


def test_the_ending_counts_from_the_first_termination_on():
    agent, seen = make(), []
    for ends in (False, True, False):
        agent.update_model(batch_for(agent, (2, 3), terminated=torch.full((2, 3), ends)), Random(0))
        seen.append(agent.has_terminated.item())
    assert seen == [False, True, True]


def test_the_actor_climbs_the_mean_of_the_critics_and_pays_for_its_raw_outputs():
    agent = make(saturation_weight=0.1, lr=0)
    giving(agent.critics[-1], [1.0, 4.0])
    giving(agent.actor.layers[-1], [3.0, -1.0])
    assert agent.update(batch_for(agent), Random(0))["actor_loss"].item() == pytest.approx(0.1 * 5 - 2.5)


def test_weights_decay_apart_from_their_gradient():
    agent = make(weight_decay=0.5, lr=0.1)
    before = weights(agent.actor)
    agent.descend(agent.actor_optimizer, 0 * agent.actor.layers[0].weight.sum(), agent.settings.lr)
    torch.testing.assert_close(weights(agent.actor), 0.95 * before)


def test_a_choice_is_softened_at_a_temperature_of_ten_and_gets_half_the_noise():
    actor, no_gumbel = make(CHOICE).actor, ProxyRandom(lambda kind, shape: torch.full(shape, math.exp(-1)))
    logits = torch.tensor([[10 * math.log(2), 0, 0]] * 2)
    torch.testing.assert_close(actor.relaxed(logits, None, no_gumbel)[0], torch.tensor([0.5, 0.25, 0.25]))
    assert actor.noisy(logits, torch.tensor([[0, 0.45, 0], [0, 0.55, 0]]), None, no_gumbel).tolist() == [0, 1]


def test_no_noise_lifts_an_illegal_action_and_a_greedy_one_has_none():
    agent = make(CHOICE, masked=True, noise_std=50)
    giving(agent.actor.layers[-1], [0.0, 9.0, 0.1])
    obs = dataclasses.replace(batch_for(agent, (200,)).obs, mask=torch.tensor([True, False, True]).expand(200, 3))
    assert set(agent.act(obs, Random(0), False).action.tolist()) == {0, 2}
    assert set(agent.act(obs, Random(0), True).action.tolist()) == {2}


@pytest.mark.long
def test_it_has_the_published_size():
    cheetah = dataclasses.replace(VECTOR, shape=(17,)), dataclasses.replace(NUMBERS, low=(-1,) * 6, high=(1,) * 6)
    agent = make(cheetah[1], cheetah[0], hidden=(512, 512))
    assert sum(len(weights(each)) for each in (agent.model, agent.actor, agent.critics)) == pytest.approx(3.8e6, 0.02)
    encoder = make(leaf=PIXELS, vision="strided", hidden=(512, 512)).model.encoder
    assert [layer.weight.shape for layer in encoder if isinstance(layer, nn.Linear)] == [(512, 32 * 7 * 7)]


@pytest.mark.parametrize(("shape", "channels_last"), [((40, 37, 2), True), ((2, 40, 37), False), ((40, 37), False)])
def test_a_shifted_stack_is_a_crop_of_the_one_with_its_edges_repeated(shape, channels_last):
    leaf = dataclasses.replace(PIXELS, shape=shape, channels_last=channels_last)
    board = dataclasses.replace(PIXELS, name="board", shape=(10, 10, 3))
    images, boards = (torch.randint(256, (2, 40, 3, *each.shape), dtype=torch.uint8) for each in (leaf, board))
    spaces = Spaces(leaves=(leaf, board), parts=(CHOICE,))
    moved = random_shift(Obs(leaves={"obs": images, "board": boards}), spaces, Random(0), 1, least_side=36).leaves
    assert moved["board"] is boards
    before, after = (
        (x.movedim(-1, -3) if channels_last else x).reshape(80, -1, 40, 37) for x in (images, moved["obs"])
    )
    padded = np.pad(before, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    crops = np.array([padded[..., y : y + 40, x : x + 37] for y in range(3) for x in range(3)])
    matches = (crops == after.numpy()).all((2, 3, 4))
    assert matches.any(0).all()
    assert matches.any(1).all()


class Watching(canter.Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, training, metrics):
        agent = training.agent
        networks = (agent.model, agent.model_target, agent.critics, agent.critics_target)
        units = agent.reward_size_target.item(), agent.reward_size.item()
        self.seen.append((*map(weights, networks), units, agent.model_optimizer.count.item()))


def test_each_period_begins_with_copies_the_new_unit_and_all_of_the_models_steps():
    env, settings = (
        lambda: Rescaled(ConstantReward(), reward_scale=-4),
        {"target_every_updates": 3, "model_updates": 2},
    )
    with without_curve():
        canter.train("mrq", env, steps=14, warmup_steps=8, callbacks=[watching := Watching()], **QUIET | settings)
    model, model_target, critics, critics_target, units, steps = zip(*watching.seen, strict=True)
    assert steps == (2, 2, 2, 4, 4, 4)
    assert units == ((1, 4),) * 3 + ((4, 4),) * 3
    assert all(model[0].equal(each) for each in (model[2], model_target[3], model_target[5]))
    assert all(critics[2].equal(each) for each in critics_target[3:])
    assert not critics_target[2].equal(critics_target[3])


@pytest.mark.long
def test_a_task_that_pays_only_on_its_terminating_step_is_learned_with_three_step_returns():
    settings = {"hidden": (32,), "batch_size": 32, "target_every_updates": 20, "model_updates": 20, "compile": "on"}
    with without_curve():
        env = functools.partial(DelayedReward, continuous=True)
        run = canter.train("mrq", env, steps=1_000, warmup_steps=100, gamma=0.5, lr="3e-3:0", **QUIET | settings)
    values = [run.policy.inspect(np.float32([obs]))["value"] for obs in (0, 1)]
    assert values == pytest.approx([0.5, 1], abs=0.05)


def test_it_needs_a_width():
    with pytest.raises(canter.CanterError, match="give hidden a width"):
        make(hidden=())
