"""The exact solvers and the six tasks, against closed forms, plain iteration and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from canter import CanterError
from canter.linear import FiniteMDP, Transition, exact, from_env, tasks, transitions


@pytest.mark.parametrize(
    ("gamma", "expected"),
    [
        (0.1, [0.2422, 2.1800, 1.6200]),
        (0.5, [0.5750, 5.1748, 0.9000]),
        (0.9, [1.8596, 16.7363, 0.1800]),
        (1, [0.5916, 5.3248, 0.4096]),
    ],
)
def test_density_ratios_of_boyans_chain(gamma, expected):
    task = tasks.boyan(gamma)
    ratio = exact.density_ratio(task.mdp, task.target, task.pair_distribution)
    assert_allclose([ratio[0, 0], ratio[0, 1], ratio[12, 1]], expected, atol=5e-5)


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_the_reward_rate_of_boyans_chain(share):
    task = tasks.boyan(target=share)
    assert exact.reward_rate(task.mdp, task.target) == pytest.approx(2 - share)


def test_features_of_the_tasks():
    assert tasks.boyan().features[1].tolist() == [0, 0, 0.25, 0.75]
    assert tasks.boyan().pair_features[1, 1].tolist() == [0, 0, 0, 0, 0, 0.25, 0, 0.75]
    assert np.linalg.matrix_rank(tasks.boyan(features="concatenated").pair_features.reshape(26, 6)) == 5
    baird = tasks.baird()
    assert (baird.features @ baird.weights).tolist() == [3] * 6 + [12]
    assert (baird.pair_features @ baird.pair_weights).tolist() == [[1, 3]] * 6 + [[1, 12]]
    assert_allclose(baird.distribution, 1 / 7)


@pytest.mark.parametrize(("solid", "last", "others"), [(0.1, 70.3, 104.95), (0.3, 208.9, 81.85)])
def test_emphasis_and_values_of_bairds_counterexample(solid, last, others):
    task = tasks.baird(target=1 - solid, dashed_reward=1)
    assert_allclose(exact.emphasis(task.mdp, task.target, task.distribution), [others] * 6 + [last])
    assert_allclose(exact.values(task.mdp, task.target), (1 - solid) / 0.01)


@pytest.mark.parametrize(
    ("clockwise", "expected"), [(0.5, [4.5, 6, 4.5, 5.94]), (0.1, [3.5146, 2.6829, 1.3683, 4.356])]
)
def test_reverse_values_of_the_microdrone(clockwise, expected):
    task = tasks.microdrone(target=clockwise)
    assert_allclose(exact.reverse_values(task.mdp, task.target), expected, atol=5e-5)


def test_returns_of_the_exit_chain():
    mdp = tasks.exit_chain().mdp
    assert exact.optimal_policy(mdp).tolist() == [[0, 1]] * 6
    assert exact.discounted_return(mdp, [0, 1]) == pytest.approx(0.9510, abs=5e-5)
    assert exact.discounted_return(mdp, [1, 0]) == pytest.approx(0.7608, abs=5e-5)


def test_values_of_kolters_example():
    task = tasks.kolter()
    assert_allclose(task.mdp.mean_rewards.ravel(), [-0.01475, 0.03525])
    assert_allclose(exact.values(task.mdp, task.target), [1, 1.05])


def test_the_policy_gradient_agrees_with_central_differences(uneven):
    logits, weights = np.random.default_rng(0).normal(size=(3, 2)), uneven.distribution * uneven.interest

    def policy(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    differences = [
        weights @ (exact.values(uneven.mdp, policy(logits + step)) - exact.values(uneven.mdp, policy(logits - step)))
        for step in 1e-5 * np.eye(6).reshape(6, 3, 2)
    ]
    gradient = exact.policy_gradient(uneven.mdp, policy(logits), weights)
    assert_allclose(gradient.ravel(), np.array(differences) / 2e-5, atol=1e-7, rtol=0)


def test_long_run_answers_agree_with_a_simulation_that_restarts(uneven):
    mdp = uneven.mdp
    mdp = FiniteMDP(mdp.transitions, mdp.rewards, [0.9, 0.2, 0.6], mdp.start, mdp.terminated)
    task = uneven.replace(mdp=mdp)
    t = Transition(*map(np.array, zip(*transitions(task, steps=1000, runs=400), strict=True)))
    collected, trace = np.zeros((2, *t.state.shape))
    for step in range(1, 1000):
        collected[step] = (t.reward[step - 1] + mdp.gamma[t.state[step - 1]] * collected[step - 1]) * ~t.terminated[
            step - 1
        ]
        trace[step] = task.interest[t.state[step]] + t.discount[step - 1] * t.rho[step - 1] * trace[step - 1]
    visits = [t.state == state for state in range(3)]
    assert_allclose([there.mean() for there in visits], exact.stationary(mdp, task.behaviour), rtol=0.01)
    assert t.reward.mean() == pytest.approx(exact.reward_rate(mdp, task.behaviour), rel=0.01)
    assert_allclose([collected[there].mean() for there in visits], exact.reverse_values(mdp, task.behaviour), rtol=0.02)
    emphasis = exact.emphasis(mdp, task.target, task.distribution, task.interest)
    assert_allclose([trace[there].mean() for there in visits], emphasis, rtol=0.02)


def test_the_occupancy_weighs_rewards_into_the_return(uneven):
    mdp, policy = uneven.mdp, uneven.target
    occupancy = exact.occupancy(mdp, policy)
    assert (occupancy * mdp.mean_rewards).sum() / 0.4 == pytest.approx(exact.discounted_return(mdp, policy))
    kept = exact.occupancy(mdp.absorbing(), [*policy, [1, 0]])
    assert_allclose(kept[:3], occupancy)
    assert kept.sum() == pytest.approx(1)


def test_a_periodic_chain_has_a_rate_and_differential_values():
    mdp = FiniteMDP([[[0, 1]], [[1, 0]]], [[4], [0]], gamma=1, start=[1, 0])
    assert exact.reward_rate(mdp, [1]) == pytest.approx(2)
    assert_allclose(exact.differential_values(mdp, [1]), [[1], [-1]])
    with pytest.raises(CanterError, match=r"From state 0 .* Choose gamma < 1"):
        exact.values(mdp, [1])


def test_the_optimal_policy_agrees_with_value_iteration():
    mdp, values = from_env("FrozenLake-v1", 0.95), np.zeros(16)
    for _ in range(500):
        values = (mdp.mean_rewards + (mdp.transitions * mdp.discounts) @ values).max(1)
    assert_allclose(exact.values(mdp, exact.optimal_policy(mdp)), values, atol=1e-9)


def test_the_optimal_policy_needs_no_discount():
    mdp = from_env("CliffWalking-v1", 1)
    assert exact.discounted_return(mdp, exact.optimal_policy(mdp)) == pytest.approx(-13)


def test_a_ratio_is_refused_where_there_are_no_data():
    task = tasks.two_state()
    with pytest.raises(CanterError, match="reaches state 1, action 0, and the data never do"):
        exact.density_ratio(task.mdp, task.target, [[1], [0]])
    with pytest.raises(CanterError, match="need one gamma"):
        exact.occupancy(tasks.microdrone().mdp, [0.5, 0.5])
