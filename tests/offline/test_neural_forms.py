"""Each estimator's equations by hand, and its result against the exact answers of finite tasks."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

from canter import CanterError, offline
from canter.accel.cpu.program import TraceCache
from canter.core.spaces import Leaf
from canter.linear import FiniteEnv, exact, tasks
from canter.offline.estimation import METHODS, fit_estimator
from canter.offline.fitting import fit
from canter.offline.transitions import EstimatorData, Sample, as_obs


def transitions(task, columns, gamma):
    """With ten draws of the target's action, which are exactly its probabilities."""
    mdp, starts = task.mdp, np.arange(task.mdp.states)
    reached = np.append(columns["next_obs"], starts)
    sizes = {"state": mdp.states, "action": mdp.actions}
    return EstimatorData(
        leaves=tuple(
            Leaf(name=name, kind="category", shape=(), dtype="int64", sizes=(size,), starts=(0,))
            for name, size in sizes.items()
        ),
        gamma=gamma,
        state={"state": columns["obs"]},
        action={"action": columns["action"]},
        reward=columns["reward"].astype(float),
        terminated=columns["terminated"],
        query_state={"state": reached},
        policy_action={"action": ((np.arange(10) + 0.5) / 10 > task.target[reached, :1]).astype(np.int64)},
    )


def fitted(kind, data, **settings):
    """By plain gradient steps, and in the task's own units."""
    settings = kind.Settings(**{"optimizer": "sgd", "lr": 0.05, "layer_norm": False, "compile": "on"} | settings)
    with warnings.catch_warnings(action="error"):  # Falling back to eager code would warn.
        return fit(lambda: kind(data, settings), settings, data.state | data.action, data.samples, seed=0)[0]


class Given(torch.nn.Module):
    """In place of a network: a sample's pairs are numbers, which this multiplies."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, pair=None):
        return torch.tensor(self.factor) if pair is None else self.factor * pair


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # tau = -2, -4; f = 3, 6; f' = 9, 3; f0 = 15; eta = 0.5. The second row terminates, and so leads to f0.
        ("gradient-dice", [7.5 - 9 + 6 - 4.5 + (-1 - 0.625), 7.5 - 30 + 24 - 18 + (-2 - 0.625)]),
        ("gen-dice", [7.5 + 18 - 4 * (3 + 2.25) + (2 - 0.625), 7.5 + 120 - 16 * (6 + 9) + (8 - 0.625)]),
        ("dual-dice", [(3 - 4.5) * -2 - 8 / 3 - 7.5, (6 - 7.5) * -4 - 64 / 3 - 7.5]),
        # h = -2, -4; r + q' - q = 7, 1; R = 0.5.
        ("diff-gq1", [-2 * 6.5 - 2, -4 * 0.5 - 8]),
        ("diff-gq2", [-2 * 6 - 2 + 3.5**2 / 2, -4 * -6 - 8 + 3.5**2 / 2]),
    ],
)
def test_objectives_by_hand(name, expected, draw):
    task, kind = tasks.boyan(0.5), METHODS[name]
    estimator = kind(transitions(task, draw(task.mdp, task.behaviour), 0.5), kind.Settings())
    for network, factor in {"tau": -2.0, "f": 3.0, "eta": 0.5, "h": -2.0, "q": 3.0, "rate": 0.5}.items():
        setattr(estimator, network, Given(factor))
    rows = {"pair": [1, 2], "next_pair": [3, 1], "start_pair": [5, 5]}
    rows |= {"reward": [1, 4], "discount": [0.5, 0]}
    sample = Sample(**{field: torch.tensor(row, dtype=torch.float32) for field, row in rows.items()})
    assert estimator.objective(sample).tolist() == pytest.approx(expected)


def test_a_negative_ratio_is_no_weight(draw):
    task = tasks.boyan(0.5)
    data = transitions(task, draw(task.mdp, task.behaviour), 0.5)
    estimator = offline.DualDICE(data, offline.DualDICE.Settings())
    estimator.ratio = lambda pair: 3.0 * pair.leaves["action"][:, 0] - 1
    assert estimator.estimate(data) == pytest.approx(2)  # The reward of action 1.


@pytest.mark.parametrize(("name", "lr"), [("gradient-dice", 0.05), ("gen-dice", 0.05), ("dual-dice", 0.01)])
@pytest.mark.long
def test_dice_learns_the_density_ratio_on_boyans_chain(name, lr, draw):
    task = tasks.boyan(0.5)
    data = transitions(task, draw(task.mdp, task.behaviour), 0.5)
    estimator = fitted(METHODS[name], data, updates=4000, batch_size=128, lr=lr)
    state, action = np.indices((13, 2)).reshape(2, -1)
    learned = estimator.outputs(estimator.ratio, [as_obs({"state": state, "action": action})])
    true = exact.density_ratio(task.mdp, task.target, task.pair_distribution).ravel()
    assert learned.shape == true.shape
    assert np.mean((1 - true) ** 2) > 1  # Where it started.
    assert np.mean((learned - true) ** 2) < 0.1


@pytest.mark.parametrize(("name", "updates"), [("diff-sgq", 1000), ("diff-gq1", 1000), ("diff-gq2", 4000)])
@pytest.mark.long(but_first=True)
def test_differential_methods_learn_the_rate_on_boyans_chain(name, updates, draw):
    task = tasks.boyan(1, behaviour=0.9)  # The logged rate is 1.1.
    data = transitions(task, draw(task.mdp, task.behaviour), 1.0)
    copies = {"target_every_updates": 100} if name == "diff-sgq" else {}
    estimator = fitted(METHODS[name], data, updates=updates, batch_size=100, **copies)
    assert estimator.estimate(data) == pytest.approx(exact.reward_rate(task.mdp, task.target), abs=0.2)


def huber_fixed_point():
    """Where the expected update of 20 quantiles comes to rest on the microdrone: 0.36 from the true means."""
    quantiles, fractions, state = np.zeros((4, 20)), (np.arange(20)[:, None] + 0.5) / 20, np.arange(4)
    for _ in range(1500):
        for chance, move, reward in ((0.099, 1, 2), (0.891, -1, 1), (0.01, 0, 0)):
            left = (state - move) % 4
            error = (reward + (left != 3)[:, None] * quantiles[left])[:, None] - quantiles[..., None]
            quantiles += chance * (abs(fractions - (error < 0)) * error.clip(-1, 1)).mean(-1)
    return quantiles.mean(1)


def test_reverse_td_learns_another_policys_past_and_sees_anomalies(play):
    task = tasks.microdrone(target=0.1)
    columns = play(TimeLimit(FiniteEnv(task.mdp), 20_000), None, 1)
    weight = (task.target / task.behaviour)[columns["obs"], columns["action"]]
    settings = {"updates": 3000, "target_every_updates": 50, "hidden": (16,), "weight": weight}
    for huber, expected in ((False, exact.reverse_values(task.mdp, task.target)), (True, huber_fixed_point())):
        with warnings.catch_warnings(action="error"):
            model = offline.reverse_values(columns, Discrete(4), gamma=lambda obs: obs != 3, huber=huber, **settings)
        learned = [model.quantiles(state).mean() for state in range(4)]
        assert np.linalg.norm(learned - expected) < (0.1 if huber else 0.3)

    generator = np.random.default_rng(0)
    env = TimeLimit(FiniteEnv(task.mdp), 2000)
    usual, reversed_ = (play(env, lambda _, p=p: int(generator.random() > p), 1) for p in (0.1, 0.9))
    wasteful = usual | {"reward": usual["reward"] + 2 * generator.integers(2, size=2000)}
    normal, *odd = (model.anomaly_scores(each).mean() for each in (usual, reversed_, wasteful))
    assert min(odd) > normal + 0.15


def test_anomaly_scores_by_hand():
    """Quantiles that never left 0, and reverse returns of 0, 1, 2.5 and, in a new episode, 1."""
    columns = {"obs": [0, 1, 0, 1], "action": [0] * 4, "reward": [0, 1, 2, 1], "next_obs": [1, 0, 1, 0]}
    columns["terminated"] = [False, False, True, False]
    model = offline.reverse_values(columns, Discrete(2), gamma=0.5, updates=1, lr=0)
    assert model.anomaly_scores(columns) == pytest.approx([0.3173, 0.5228, 0.9334, 0.5228], abs=2e-3)
    assert model.anomaly_scores(columns, width=2, sigma=1e-3)[1:3] == pytest.approx([0, 1])
    with pytest.raises(CanterError, match="observation_space"):
        offline.reverse_values(columns)
    with pytest.raises(CanterError, match="never negative"):
        offline.reverse_values(columns, Discrete(2), weight=[1, -1, 1, 1])
    with pytest.raises(CanterError, match="not a discount"):
        offline.reverse_values(columns, Discrete(2), gamma=2)
    with pytest.raises(CanterError, match="diverged"):
        offline.reverse_values(columns, Discrete(2), updates=20, lr=1e30, optimizer="sgd", max_grad_norm=None)


@pytest.mark.parametrize("name", ["fqe", "gradient-dice"])
def test_compiled_fits_agree_with_eager_ones_and_repeat(name, draw):
    task, kind = tasks.boyan(0.5), METHODS[name]
    data = transitions(task, draw(task.mdp, task.behaviour), 0.5)
    quick = {"updates": 30, "hidden": (4,)} | ({"target_every_updates": 5} if name == "fqe" else {})
    traces = TraceCache()  # The second compiled fit reuses the program of the first, on its own weights.
    eager, again, other, *compiled = (
        fit_estimator(kind, data, kind.Settings(compile=compile, **quick), seed, traces)[1]
        for compile, seed in (("off", 0), ("off", 0), ("off", 1), ("on", 0), ("on", 1))
    )
    assert eager == again != other
    assert compiled == pytest.approx([eager, other], rel=1e-5)
