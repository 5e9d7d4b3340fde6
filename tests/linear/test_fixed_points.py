"""Where the learners settle, against known figures, and the learners themselves against that."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from canter import linear
from canter.linear import FiniteMDP, exact, fixed_points, tasks


@pytest.mark.parametrize(("gamma", "error"), [(0.1, 0.0026), (0.5, 0.1952), (0.9, 4.9169), (1, 0.1786)])
def test_the_error_of_gradient_dice_on_boyans_chain(gamma, error):
    for features, expected in [("per-action", error), ("tabular", 0)]:
        task = tasks.boyan(gamma, features=features)
        truth = exact.density_ratio(task.mdp, task.target, task.pair_distribution)
        gap = task.pair_features @ fixed_points.gradient_dice(task) - truth
        assert (gap**2).mean() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("solver", [fixed_points.diff_gq1, fixed_points.diff_gq2])
def test_a_ridge_biases_the_rate_of_differential_gq(solver):
    task = tasks.boyan(behaviour=0.9, features="concatenated")
    assert_allclose([solver(task, ridge=ridge)[0] for ridge in (0, 0.01, 0.1)], [1.9, 1.8561, 1.6116], atol=5e-5)
    rate, weights = solver(tasks.two_state())
    assert_allclose([rate, *weights], [1, 1 / 7])


def test_the_semi_gradient_update_of_two_states():
    assert_allclose(fixed_points.differential_system(tasks.two_state())[0], [[-1, 6], [-2, 6]])


@pytest.mark.parametrize(
    ("dashed", "stable", "definite"),
    [(0, 6, 24), (0.02, 3, 17), (0.04, 2, 14), (0.06, 2, 12), (0.08, 1, 11), (0.1, 1, 10)],
)
def test_the_shortest_window_that_stabilises_bairds_counterexample(dashed, stable, definite):
    task, tabular = tasks.baird(target=dashed), tasks.baird(target=dashed, features="one-hot")
    assert [fixed_points.td_is_stable(task, window=window) for window in range(30)].index(True) == stable
    assert fixed_points.td_is_stable(task, window=None)
    updates = (fixed_points.td_system(tabular, window=window)[0] for window in range(30))
    assert [np.linalg.eigvalsh(a + a.T).max() < 0 for a in updates].index(True) == definite


def test_the_stability_of_a_slow_target_is_not_monotone_in_the_ridge():
    radii = [fixed_points.target_radius(tasks.baird(), lr=0.01, tau=0.01, ridge=ridge) for ridge in (0, 0.01, 0.1, 0.3)]
    assert_allclose(radii, [0.999677, 0.999898, 1.000147, 0.999891], atol=5e-7, rtol=0)


def test_a_ridge_moves_the_pole_of_kolters_example():
    def error(share, ridge=0):
        task = tasks.kolter(share)
        return np.linalg.norm(task.features @ fixed_points.td(task, ridge=ridge) - [1, 1.05])

    assert error(0.5) == pytest.approx(0.0195, abs=5e-5)
    assert error(0.684386 - 1e-5) > 1e3
    assert error(0.8446, ridge=0.01) > 1e3 > error(0.684386, ridge=0.01)
    assert max(error(share, ridge=0.02) for share in np.linspace(0, 1, 21)) < 1e3


def test_a_target_network_needs_the_ridge_on_kolters_example():
    task = tasks.kolter(0.9)
    assert fixed_points.td(task, ridge=0.03)[0] == pytest.approx(-0.576630, abs=1e-6)
    assert fixed_points.target_radius(task, lr=0.5, tau=0.1, ridge=0) > 1
    result = linear.run(linear.TargetTD, task, steps=10_000, lr=0.5, tau=0.1, ridge=[0, 0.03])
    assert result.diverged.sum(1).tolist() == [10, 0]
    assert result.estimates[50:, 1, :, 0].mean() == pytest.approx(-0.576630, abs=0.02)


def test_the_mean_step_with_a_target_network_on_kolters_example():
    """Each of the four possible transitions has a stream, and their weights are averaged after every step."""
    settings = [linear.TargetTD.Settings(lr=0.5, tau=0.1, ridge=ridge) for ridge in (0, 0.03)]
    task, (state, successor), one = tasks.kolter(0.9), np.tile([[0, 0, 1, 1], [0, 1, 0, 1]], 2), np.ones(8)
    model, chances = linear.TargetTD(task, settings, runs=4), [0.45, 0.45, 0.05, 0.05]
    reward = task.mdp.mean_rewards[state, 0]
    steps = linear.Transition(state, 0 * state, reward, successor, one < 0, 0.99 * one, successor, one, one)
    for _ in range(10_000):
        model.update(steps)
        for weights in model.w, model.w_target:
            weights[0] = (weights.reshape(2, 4) @ chances).repeat(4)
    assert abs(model.w[0, 0]) > 1e5
    assert model.w[0, 4] == pytest.approx(-0.576630, abs=1e-5)


def test_a_ridge_biases_gem_severely():
    def error(features, ridge):
        task = tasks.baird(target=0.9, features=features)
        truth = exact.emphasis(task.mdp, task.target, task.distribution)
        return abs(task.features @ fixed_points.gem(task, ridge=ridge) - truth).mean()

    assert_allclose(
        [error("original", ridge) for ridge in (0, 1e-6, 1e-4, 1e-2)], [0, 0.77, 44, 99], rtol=0.01, atol=1e-6
    )
    assert error("aliased", 0) == pytest.approx(4.95, abs=0.005)


def test_with_a_feature_for_each_state_the_fixed_points_are_exact(uneven):
    task = uneven.replace(features=None)
    mdp, policy = task.mdp, task.target
    assert_allclose(fixed_points.td(task, window=3), exact.values(mdp, policy))
    assert_allclose(fixed_points.reverse_td(task), exact.reverse_values(mdp, policy))
    assert_allclose(fixed_points.gem(task), exact.emphasis(mdp, policy, task.distribution, task.interest))
    ratio = exact.density_ratio(mdp, policy, task.pair_distribution)
    assert_allclose(task.pair_features @ fixed_points.gradient_dice(task), ratio)
    for rate, weights in fixed_points.diff_gq1(task), fixed_points.diff_gq2(task):
        assert rate == pytest.approx(exact.reward_rate(mdp, policy))
        assert np.ptp(task.pair_features @ weights - exact.differential_values(mdp, policy)) < 1e-9


def settled(learner, task, steps=5000, **settings):
    """The mean estimate over many runs and their second half."""
    rate = {} if learner is linear.FollowOn else {"lr": 0.02}
    result = linear.run(learner, task, steps=steps, runs=50, **rate | settings)
    return result.estimates[50:].mean((0, 1, 2))


def undiscounted(task):
    mdp = task.mdp
    return task.replace(mdp=FiniteMDP(mdp.transitions, mdp.rewards, 1, mdp.start, mdp.terminated))


@pytest.mark.parametrize(
    ("learner", "settings", "solution"),
    [
        (linear.TD, {}, fixed_points.td),
        (linear.TargetTD, {"ridge": 0.2, "tau": 0.1}, lambda task: fixed_points.td(task, ridge=0.2)),
        (linear.EmphaticTD, {"window": 1, "lr": 0.01}, lambda task: fixed_points.td(task, window=1)),
        (linear.EmphaticTD, {"window": None, "lr": 0.004}, lambda task: fixed_points.td(task, window=None)),
        (linear.ReverseTD, {}, fixed_points.reverse_td),
        (linear.GEM, {"ridge": 0.05}, lambda task: fixed_points.gem(task, ridge=0.05)),
    ],
)
def test_learners_of_states_settle_at_their_fixed_points(uneven, learner, settings, solution):
    assert_allclose(settled(learner, uneven, **settings), uneven.features @ solution(uneven), atol=0.02)


@pytest.mark.parametrize("discounted", [True, False])
def test_gradient_dice_settles_at_its_fixed_point_when_episodes_end(uneven, discounted):
    task = uneven if discounted else undiscounted(uneven)
    expected = task.pair_features @ fixed_points.gradient_dice(task, ridge=0.03, normalization_weight=2)
    assert_allclose(settled(linear.GradientDICE, task, ridge=0.03, normalization_weight=2), expected, atol=0.02)


@pytest.mark.parametrize(
    ("learner", "solver"), [(linear.DiffGQ1, fixed_points.diff_gq1), (linear.DiffGQ2, fixed_points.diff_gq2)]
)
def test_differential_gq_settles_at_its_fixed_point(uneven, learner, solver):
    task = uneven.replace(state_distribution=[0.2, 0.5, 0.3])
    assert settled(learner, task, ridge=0.05) == pytest.approx(solver(task, ridge=0.05)[0], abs=0.005)


@pytest.mark.parametrize(
    ("learner", "settings", "tolerance"),
    [
        (linear.TargetQ, {"ridge": 0, "tau": 0.1, "behaviour_mix": 0.5, "lr": 0.04}, 0.03),
        (linear.EmphaticSarsa, {"window": 1, "lr": 0.03}, 0.05),  # Noisy weights sway the trace: a bias of order lr.
        (linear.GEMETD, {}, 0.03),
        (linear.FollowOn, {}, 0.03),
        (linear.DualDICE, {"lr": 0.1}, 0.05),
        (linear.GenDICE, {}, 0.05),
        (linear.DiffSGQ, {}, 0.005),
        (linear.DiffTargetTD, {"ridge": 0, "tau": 0.1}, 0.005),
        (linear.DiffTargetQ, {"ridge": 0, "tau": 0.1}, 0.02),
    ],
)
def test_with_a_feature_for_each_state_learners_find_the_truth(uneven, learner, settings, tolerance):
    task = uneven.replace(features=None)
    truth = learner(task, [learner.Settings()]).truth()
    assert_allclose(settled(learner, task, **settings), truth, atol=tolerance)
