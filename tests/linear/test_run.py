"""Running learners: batches, sources of data, results, and what is refused."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from canter import CanterError, linear
from canter.linear import FiniteMDP, Task, Transition, tasks

EXPORTS = [getattr(linear, name) for name in linear.__all__]
LEARNERS = [each for each in EXPORTS if getattr(each, "__abstractmethods__", None) == frozenset()]
LOG = {"state": [0, 0, 0, 1], "action": [0, 1, 1, 0], "reward": [0.0, 1, 2, 3], "next_state": [1, 0, 1, 1]}
MDP = FiniteMDP(np.full((3, 2, 3), 1 / 3), 0, gamma=0.5, terminated=[False, True, False])


def drawn(task, **options):
    return Transition(*map(np.array, zip(*linear.transitions(task, steps=200, runs=200, **options), strict=True)))


def suited(learner, task):
    mdp = task.mdp
    if learner is linear.DiffDICE:
        return task.replace(mdp=FiniteMDP(mdp.transitions, mdp.rewards, gamma=1))
    return task.replace(state_distribution=task.distribution) if learner.needs == "independent draws" else task


@pytest.mark.parametrize("learner", [each for each in LEARNERS if each is not linear.FollowOn])
def test_a_run_is_the_same_whatever_else_is_in_the_batch_even_one_that_overflows(learner, uneven):
    task, plan = suited(learner, uneven), {"steps": 60, "measure_every_steps": 30}
    alone = linear.run(learner, task, runs=2, lr=0.03, **plan)
    batch = linear.run(learner, task, runs=3, lr=[1e200, 0.03], **plan)
    assert_allclose(batch.estimates[:, 1, :2], alone.estimates[:, 0], rtol=1e-9, atol=1e-12)
    assert not np.allclose(*alone.estimates[-1, 0], rtol=1e-9, atol=0)
    assert not np.isnan(batch.errors).any()
    assert not batch.diverged[1].any()
    assert batch.diverged[0].all()


def test_all_learners_are_covered():
    assert len(LEARNERS) == 22


def test_a_variant_that_acts_leaves_the_others_data_alone(uneven):
    alone = linear.run(linear.TargetQ, uneven, steps=100)
    batch = linear.run(linear.TargetQ, uneven, steps=100, behaviour_mix=[0, 1], behaviour_temperature=0.01)
    assert_allclose(batch.estimates[:, :1], alone.estimates)
    assert not np.allclose(batch.estimates[:, 1:], alone.estimates)


def test_the_seed_decides_the_result():
    first, again, other = (linear.run(linear.GEM, tasks.baird(), steps=20, seed=seed).errors for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.isin(first, other).any()


def test_a_trajectory_is_unbroken_and_restarts_after_a_termination(uneven):
    t, mdp = drawn(uneven), uneven.mdp
    move = t.state, t.action, t.next_state
    assert_array_equal(t.state[1:], t.onward_state[:-1])
    assert_array_equal(t.onward_state[~t.terminated], t.next_state[~t.terminated])
    assert_allclose(np.bincount(t.onward_state[t.terminated]) / t.terminated.sum(), mdp.start, atol=0.02)
    assert_array_equal(
        [t.reward, t.terminated, t.discount], [mdp.rewards[move], mdp.terminated[move], mdp.discounts[move]]
    )
    assert_array_equal(t.rho, (uneven.target / uneven.behaviour)[t.state, t.action])


def test_independent_draws_follow_their_distribution_and_skip_what_is_impossible(uneven):
    task = uneven.replace(state_distribution=[0.3, 0, 0.7], target=[0, 1], behaviour=[[0, 1], [0, 1], [0.2, 0.8]])
    t, shares = drawn(task), np.zeros((3, 2, 3))
    np.add.at(shares, (t.state, t.action, t.next_state), 1 / t.state.size)
    expected = task.pair_distribution[..., None] * task.mdp.transitions
    assert_allclose(shares, expected, atol=0.01)
    assert not shares[expected == 0].any()


def test_a_behaviour_may_depend_on_anything():
    t = drawn(Task(MDP), behaviour=lambda state: np.stack([0.2 * (state == 0), 1 - 0.2 * (state == 0)], 1))
    assert t.action[t.state != 0].all()
    assert t.action[t.state == 0].mean() == pytest.approx(0.8, abs=0.01)
    assert_allclose(t.rho[t.action == 0], 0.5 / 0.2)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_dataset_gives_its_own_rows_and_its_behaviour(kind):
    task = Task(MDP, target=[1, 0], dataset=kind(LOG))
    assert_allclose(task.behaviour, [[1 / 3, 2 / 3], [1, 0], [1, 0]])
    t = drawn(task)
    row = t.reward.astype(int)
    assert_allclose(np.bincount(row.ravel()) / row.size, 0.25, atol=0.01)
    assert_array_equal(
        [t.state, t.action, t.next_state], [np.array(LOG[name])[row] for name in LOG if name != "reward"]
    )
    assert_array_equal(t.terminated, t.next_state == 1)
    assert not drawn(task.replace(dataset=LOG | {"terminated": [False] * 4})).terminated.any()


def test_a_result_is_a_table_and_a_figure():
    result = linear.run(linear.EmphaticTD, tasks.baird(), steps=250, runs=3, lr=np.array([0, 1e9]), window=(0, None))
    assert result.steps[[0, 1, -2, -1]].tolist() == [0, 3, 249, 250]
    assert result.estimates.shape == (85, 4, 3, 7)
    assert [line.split() for line in str(result).splitlines()[1:4]] == [
        ["lr", "window", "error", "min", "max", "diverged"],
        ["0", "0", "14.1", "14.1", "14.1", "0"],
        ["0", "None", "14.1", "14.1", "14.1", "0"],
    ]
    assert result.table.error[2] == np.inf
    figure = result.plot("baird.svg")
    assert [text.get_text() for text in figure.legends[0].get_texts()][1] == "lr=0, window=None"
    level, _, diverging, _ = (line.get_ydata() for line in figure.axes[0].lines)
    assert_allclose(level, 198**0.5)
    assert np.nanmax(diverging) == pytest.approx(198**0.5 * 1e6)
    assert np.isnan(diverging[-1])
    assert Path("baird.svg").exists()


def test_results_of_one_learner_are_told_apart():
    results = [briefly(linear.TD), briefly(linear.TD, tasks.kolter()), briefly(linear.TargetTD, tau=[1])]
    labels = [text.get_text() for text in linear.plot(results).legends[0].get_texts()]
    assert labels == ["TD 1", "TD 2", "TargetTD, tau=1"]


def test_errors_of_different_kinds_do_not_share_the_name_of_one():
    figure = linear.plot([briefly(linear.TD), briefly(linear.DiffSGQ)])
    assert "Error" in (figure.axes[0].get_ylabel(), figure.get_supylabel())


def test_a_policy_that_never_ends_has_an_infinite_error_and_stops_no_other_run():
    mdp = FiniteMDP(np.ones((1, 2, 1)), [[-1, 0]], gamma=1, terminated=[[False, True]])
    model = linear.COFPAC(Task(mdp), [linear.COFPAC.Settings()], runs=2)
    model.theta[0, 0] = 100  # The first run always takes the action that stays.
    assert_allclose(model.error(model.estimate()), [np.inf, 1])


@pytest.mark.parametrize(
    ("module", "wrong", "message"), [(linear.exact, Task(MDP), "task.mdp"), (linear.fixed_points, MDP, r"Task\(mdp\)")]
)
def test_every_solver_tells_a_task_from_an_mdp(module, wrong, message):
    for solver in (getattr(module, name) for name in module.__all__):
        first, *others = inspect.signature(solver).parameters
        with pytest.raises(CanterError, match=message):
            solver(**{first: wrong}, **dict.fromkeys(others, 0))


def test_the_examples_of_the_manual_run_without_pytorch():
    manual = (Path(__file__).parents[2] / "docs/guides/linear.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    code = re.sub(r"steps=[\d_]+", "steps=100", code) + "import sys; assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True, check=True)
    assert "TDC, 10 runs" in printed.stdout


class Flat(linear.TD):
    def estimate(self):
        return super().estimate()[0]


def briefly(learner, task=None, **settings):
    return linear.run(learner, task or tasks.baird(), **{"steps": 1} | settings)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: Task(MDP, behaviour=[[0.5, 0.5], [1, 0], [0.5, 0.5]]),
            "never takes action 1 in state 1, and the target",
        ),
        (lambda: Task(MDP, dataset=LOG), "never takes action 1 in state 1, and the target"),
        (lambda: briefly(linear.TargetQ, Task(MDP, target=[1, 0])), "never takes action 1 in state 0, and a learned"),
        (lambda: Task(MDP, target=[0.5, 0.6]), "target sums to 1.1"),
        (lambda: Task(MDP, behaviour=[1 / 3] * 3), r"behaviour has shape \(3,\): it must be \(3, 2\) or \(2,\)"),
        (lambda: Task(MDP, features=np.ones((2, 3))), r"features has shape \(2, 3\): it must be \(3, any\)"),
        (lambda: Task(MDP, weights=[1, 2]), r"weights has shape \(2,\)"),
        (lambda: Task(MDP, interest=[1, -1, 1]), "interest is negative in state 1"),
        (lambda: Task(MDP, state_distribution=[1, 0, 0], dataset=LOG), "two sources of data"),
        (lambda: Task(MDP, dataset="log.csv"), "no column 'state'"),
        (lambda: Task(MDP, dataset=LOG | {"action": [0, 1, 2, 0]}), "has action 2: .* from 0 to 1"),
        (lambda: Task(MDP, dataset=LOG | {"state": [0]}), r"state has shape \(1,\)"),
        (lambda: Task(MDP, target=[1, 0], behaviour=[1, 0], dataset=LOG), "Row 1 of the dataset"),
        (lambda: Task("FrozenLake-v1"), "from_env"),
        (lambda: Task(MDP).replace(behavior=None), "Did you mean 'behaviour'"),
        (lambda: tasks.baird(features="onehot"), "not one of original, one-hot"),
        (lambda: tasks.boyan(target=2), "target=2 is not valid"),
        (lambda: briefly("td"), "must be a class such as"),
        (lambda: briefly(linear.Control), "Control lacks update"),
        (lambda: briefly(linear.TD, MDP), r"such as tasks.baird\(\) or Task\(mdp\)"),
        (lambda: briefly(linear.TD, steps=0), "steps=0 is not valid"),
        (lambda: briefly(linear.TD, lr=[0.1, -1]), "lr=-1 is not valid"),
        (lambda: briefly(linear.TD, lr=[]), "lr is an empty list"),
        (lambda: briefly(linear.FollowOn, lr=0.1), "no setting 'lr'"),
        (lambda: briefly(linear.EmphaticTD, windows=1), "Did you mean 'window'"),
        (lambda: briefly(linear.EmphaticTD, tasks.boyan(0.9)), "needs a trajectory.*state_distribution=None"),
        (lambda: briefly(linear.DiffGQ2), "needs independent draws.*state_distribution=task.distribution"),
        (lambda: briefly(linear.DiffDICE), "needs gamma=1"),
        (lambda: briefly(linear.ReverseTD, td_lambda=0.5), "trajectory of the target policy"),
        (lambda: briefly(linear.QuantileReverseTD, quantiles=[2, 3]), "cannot be swept"),
        (lambda: briefly(linear.EmphaticSarsa, recompute=True, window=None), "set a window"),
        (lambda: briefly(linear.TargetTD, inner_radius=2, outer_radius=1), "must be above inner_radius"),
        (lambda: briefly(linear.OffPACKL, Task(MDP, behaviour=[0.5, 0.5], dataset=LOG)), "behaviour_mix=0"),
        (lambda: briefly(Flat), r"Flat.estimate gave shape \(10,\). It must be \(7, 10\)"),
        (lambda: drawn(Task(MDP), behaviour=lambda state: [1, 1]), "behaviour sums to 2"),
        (lambda: linear.fixed_points.td(Task(MDP), window=-1), "window=-1 is not valid"),
        (lambda: linear.fixed_points.gem(Task(MDP), ridge=-1), "ridge=-1 is not valid"),
        (lambda: linear.FiniteEnv(Task(MDP)), "such as a task's `mdp`"),
        (lambda: linear.plot({}), "nothing to plot"),
        (lambda: linear.plot(Task(MDP)), "Only results of linear.run .* <Task of 3 states"),
        (lambda: linear.plot({"Panel": [briefly(linear.TD).table]}), "Only results of linear.run"),
        (lambda: Task(Task(MDP)), "task.mdp"),
        (lambda: linear.transitions(MDP, steps=1), r"Task\(mdp\)"),
        (lambda: linear.TD(MDP, [linear.TD.Settings()]), r"Task\(mdp\)"),
        (lambda: briefly(linear.QuantileReverseTD).learner.anomaly_scores(Task(MDP)), "on linear.transitions"),
        (lambda: tasks.boyan(features=np.eye(13)), r"(?s)use task.replace\(features"),
        (lambda: tasks.boyan(np.ones(13)), "(?s)gamma=.* is not valid"),
    ],
)
def test_bad_input_is_refused_by_name(attempt, message):
    with pytest.raises(CanterError, match=message):
        attempt()
