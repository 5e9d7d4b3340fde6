"""Cloning, IQL, TD3+BC and CQL against numbers worked by hand, and what each reduces to."""

import dataclasses
import math

import numpy as np
import plant
import pytest
import torch
from equations import batch_for, make, weights
from gymnasium import spaces
from torch import tensor

import canter
from canter.agents import BC, CQL, DQN, IQL, TD3BC
from canter.core.random import Random
from canter.maths.cloning import cloning_loss, conservative_penalty, expectile_loss, margin_loss, robust_cloning_loss
from canter.maths.distributions import Categorical, Gaussian
from canter.maths.masks import mask_scores

PAPER = {"normalize_reward": False, "normalize_advantage": False, "compile": "on", "lr": "1e-2:0", "hidden": (32,)}
PAPER |= {"batch_size": 512}


def test_cloning_leaves_out_an_illegal_action():
    logits = tensor([0, math.log(3), 5], requires_grad=True)
    loss = cloning_loss(Categorical(mask_scores(logits, tensor([True, True, False]))), tensor(1))
    loss.backward()
    assert loss.item() == pytest.approx(0.2877, abs=1e-4)
    assert logits.grad.tolist() == pytest.approx([0.25, -0.25, 0])


def test_the_divergence_is_from_the_teacher_and_only_over_legal_actions():
    learner = Categorical(mask_scores(torch.zeros(3), tensor([True, True, False])))
    assert cloning_loss(learner, tensor(0), noise=0.5**0.5).item() == pytest.approx(0.1308, abs=1e-4)  # Not 0.1438.


def test_heavy_tails_by_hand():
    policy = Gaussian(tensor([1.0]), tensor([math.log(2)]))
    assert robust_cloning_loss(policy, tensor([7.0]), 3).item() == pytest.approx(2 * math.log(4) + math.log(2))


def test_the_margin_is_against_the_best_rival():
    assert margin_loss(tensor([[1.0, 3, 2], [1, 3, 2]]), tensor([0, 1]), 0.5).tolist() == [2.5, 0]


def one_state(action, reward=None):
    steps = {"obs": np.zeros((len(action), 1)), "action": np.array(action), "terminated": np.ones(len(action))}
    return steps | ({} if reward is None else {"reward": reward})


def test_two_modes_give_their_mean_and_deviation():
    data = canter.Dataset(one_state([-0.5, 0.5]), action_space=spaces.Box(-1, 1, (1,)))
    found = plant.train(data, "bc", 400, lr="1e-2:0", batch_size=512, compile="on").policy.inspect([0])
    assert [found["mean"].item(), found["std"].item()] == pytest.approx([0, 0.5], abs=0.02)


def test_heavy_tails_follow_the_usual_action():
    action = np.where(np.arange(100) < 75, 0.8, np.linspace(-1, 1, 25).repeat(4)[np.arange(100) % 25 * 4])
    data = canter.Dataset(one_state(action, np.zeros(100)), action_space=spaces.Box(-1, 1, (1,)))
    assert plant.train(data, "iql", 300, lr="1e-2:0", advantage_weight=0).policy([0]) == pytest.approx(0.8, abs=0.03)


def test_iql_in_one_state():
    run = plant.train(one_state([0, 1], [0.0, 1.0]), "iql", 1_500, expectile=0.7, advantage_weight=3, **PAPER)
    found = run.policy.inspect([0])
    assert [found["value"], found["probabilities"][1]] == pytest.approx([0.7, 0.9526], abs=0.01)
    weight = run.agent.cloning_weight(None, tensor([-0.7, 0.3, 1e9]))
    assert weight.tolist() == pytest.approx([0.1225, 2.4596, 100], abs=1e-3)
    assert expectile_loss(tensor([-2.0, 1.0]), 0.7).tolist() == pytest.approx([1.2, 0.7])


A, B, M = range(3)
# (A0), (A1, M0) and (B, M1): no logged episode from A earns more than a half.
STITCH = {"obs": [A, A, M, B, M], "action": [0, 1, 0, 0, 1], "reward": [0.5, 0, 0, 0, 1]}
STITCH |= {"terminated": [1, 0, 1, 0, 1], "next_obs": [A, M, M, M, M]}


def test_iql_stitches():
    run = plant.train(STITCH, "iql", 2_000, expectile=0.9, advantage_weight=3, **PAPER)
    at_a = canter.Obs(leaves={"obs": tensor([[A]])})
    q = run.agent.critics(at_a, run.agent.action_input(tensor([1]))).mean().item()
    assert [run.policy.inspect(M)["value"], q] == pytest.approx([0.9, 0.891], abs=0.01)
    assert [run.policy(A), run.policy(M)] == [1, 1]


@pytest.mark.parametrize("algorithm", [pytest.param("iql", marks=pytest.mark.long), "cql"])
@pytest.mark.long
def test_the_defaults_stitch_too(algorithm):
    policy = canter.train(algorithm, data=STITCH, updates=1_500, progress=False, eval_every_steps=0).policy
    assert [policy(A), policy(M)] == [1, 1]


def test_the_middle_expectile_gives_the_logged_policys_values():
    policy = plant.train(STITCH, "iql", 2_000, expectile=0.5, advantage_weight=3, **PAPER).policy
    assert [policy.inspect(each)["value"] for each in (A, B, M)] == pytest.approx([0.4975, 0.495, 0.5], abs=0.02)


def test_iql_without_advantages_is_cloning():
    iql, bc = make(IQL, advantage_weight=0), make(BC, least_std=1e-9)
    bc.actor.load_state_dict(iql.actor.state_dict())
    before, batch = weights(bc.actor), batch_for(iql)
    iql.update(batch, Random(0)), bc.update(batch, Random(0))
    torch.testing.assert_close(weights(iql.actor), weights(bc.actor))
    assert not torch.equal(before, weights(bc.actor))


@pytest.mark.parametrize(("scale", "q_weight", "expected"), [(1, 2.5, 1.35), (10, 2.5, 1.35), (1, 0, 0.1)])
def test_the_loss_of_td3_bc(scale, q_weight, expected):
    agent = make(TD3BC, q_weight=q_weight)
    batch = batch_for(agent, (2,), weight=torch.ones(2))
    error = tensor([[0.2], [0.4]])  # In each dimension, over which the loss takes the mean.
    agent.critics.forward = lambda obs, action: scale * tensor([[2.0, -6.0], [9.0, 9.0]])
    assert agent.actor_loss(dataclasses.replace(batch, action=agent.actor(batch.obs) - error)).item() == pytest.approx(
        expected
    )


def test_the_conservative_penalty():
    q = tensor([1.0, 2.0], requires_grad=True)
    (penalty := conservative_penalty(q, tensor(0))).backward()
    assert [penalty.item(), *q.grad.tolist()] == pytest.approx([1.3133, -0.7311, 0.7311], abs=1e-4)
    assert conservative_penalty(mask_scores(q, tensor([True, False])), tensor(0)) == 0


@pytest.mark.parametrize("weight", [0, 1])
def test_cql_is_dqn_only_without_its_penalty(weight):
    cql, dqn = make(CQL, penalty_weight=weight, layer_norm=False), make(DQN)
    dqn.load_state_dict(cql.state_dict())
    batch = batch_for(dqn)
    cql.update(batch, Random(0)), dqn.update(batch, Random(0))
    assert torch.equal(weights(cql.q), weights(dqn.q)) == (weight == 0)


def cued(count):
    """The cue shows at step 0, and is the action at step 10."""
    cue, time = np.repeat(np.arange(count) % 2, 11), np.tile(np.arange(11), count)
    obs = np.stack([(2 * cue - 1) * (time == 0), time == 10], 1).astype(np.float32)
    return {"obs": obs, "action": cue * (time == 10), "terminated": time == 10}


@pytest.mark.parametrize(("memory", "right"), [({"memory": "gru", "memory_size": 16}, 2), ({}, 1)])
@pytest.mark.long(but_first=True)
def test_a_cue_is_cloned_only_with_memory(memory, right):
    policy = plant.train(cued(20), "bc", 500, lr="1e-2:0", batch_size=128, compile="on", **memory).policy
    answers = []
    for episode in cued(2)["obs"].reshape(2, 11, 2):
        policy.reset()
        answers.append([policy(obs) for obs in episode][-1])
    assert np.sum(np.equal(answers, [0, 1])) == right


def test_cloning_ends_with_the_weights_that_predicted_held_out_episodes_best():
    generator = np.random.default_rng(0)
    noise = {
        "obs": generator.normal(size=(200, 20)),
        "action": generator.integers(2, size=200),
        "terminated": np.ones(200),
    }
    run = plant.train(
        noise, "bc", 1_000, hidden=(64,), lr=1e-3, compile="on", eval_every_steps=None, log_every_steps=200
    )
    during, final = (run.metrics[name].dropna() for name in ("held_out_log_prob", "final_held_out_log_prob"))
    assert during.iloc[-1] < during.max() - 0.2
    assert final.item() == pytest.approx(during.max(), abs=0.1)


def test_filtered_cloning_copies_the_best_episodes():
    data = one_state([0] * 16 + [1] * 4, [0] * 16 + [1] * 4)
    assert [plant.train(data, "bc", 60, lr=0.02, best_share=share).policy([0]) for share in (1, 0.2)] == [0, 1]
