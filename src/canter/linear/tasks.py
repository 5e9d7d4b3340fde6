"""Six small tasks that tell off-policy methods apart."""

from collections.abc import Mapping

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import Count, Setting, Share, Within
from canter.envs.finite import FiniteMDP
from canter.linear.task import Task

__all__ = ["baird", "boyan", "exit_chain", "kolter", "microdrone", "two_state"]


def boyan(gamma: float = 1.0, *, target: float = 0.1, behaviour: float = 0.5, features: str = "per-action") -> Task:
    """Boyan's chain with two actions, as in GradientDICE (Zhang, Liu and Whiteson 2020) and the differential methods.

    Its 13 states are drawn independently and uniformly. Action 0 steps down by one for reward 1, and action 1 by two
    for 2. State 0 is absorbing if gamma < 1, and otherwise leads to any state. A policy is given as its probability of
    action 0, and its reward rate is 2 minus that. `features` are those of pairs: "tabular"; "per-action", a copy of
    Boyan's four state features for each action; or "concatenated", those four and then the action, which are not of
    full rank.
    """
    gamma, state = _share("gamma", gamma), np.arange(13)
    transitions = np.eye(13)[np.maximum(state[:, None] - [1, 2], 0)]
    if gamma == 1:
        transitions[0] = 1 / 13
    tents = np.maximum(0, 1 - abs(state[:, None] - [12, 8, 4, 0]) / 4)
    choices = {
        "tabular": np.eye(26).reshape(13, 2, 26),
        "per-action": np.kron(tents, np.eye(2)).reshape(13, 2, 8),
        "concatenated": np.array([[[*tent, *action] for action in np.eye(2)] for tent in tents]),
    }
    pair_features = _named_features(features, choices)
    return Task(
        FiniteMDP(transitions, np.tile([1, 2], (13, 1)), gamma),
        target=_two_probs("target", target),
        behaviour=_two_probs("behaviour", behaviour),
        features=np.eye(13) if features == "tabular" else tents,
        pair_features=pair_features,
        state_distribution=np.full(13, 1 / 13),
    )


def baird(gamma: float = 0.99, *, target: float = 0.0, features: str = "original", dashed_reward: float = 0.0) -> Task:
    """Baird's counterexample (1995), on which off-policy TD diverges.

    It has 7 states. Action 0 (dashed) leads to one of the first six, and action 1 (solid) to the last. `target` is the
    probability of dashed, which is 6/7 in the behaviour. Rewards are 0, but the experiments on GEM (Zhang, Liu, Yao and
    Whiteson 2020) have `dashed_reward=1`, and also use the other `features`: "one-hot", "zero-hot", and "aliased", in
    which the last two states look alike. The "original" ones come with Baird's features of pairs, and with weights that
    start at 1, except the seventh at 10.
    """
    one_hot = np.eye(7)
    original = np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]])
    aliased = 2 * np.eye(6)[[0, 1, 2, 3, 4, 5, 5]]
    choices = {"original": original, "one-hot": one_hot, "zero-hot": 1 - one_hot, "aliased": aliased}
    task = Task(
        FiniteMDP([[[1 / 6] * 6 + [0], one_hot[6]]] * 7, [[dashed_reward, 0]] * 7, gamma),
        target=_two_probs("target", target),
        behaviour=[6 / 7, 1 / 7],
        features=_named_features(features, choices),
    )
    if features != "original":
        return task
    dashed, solid = np.pad(one_hot, [(0, 0), (8, 0)]), np.pad(original, [(0, 0), (0, 7)])
    weights = np.where(np.arange(15) == 6, 10, 1)
    return task.replace(pair_features=np.stack([dashed, solid], 1), weights=weights[:8], pair_weights=weights)


def microdrone(*, target: float = 0.5, behaviour: float = 0.5) -> Task:
    """The drone of reverse RL, whose rewards are the energy that it uses (Zhang, Veeriah and Whiteson 2020).

    It flies around a ring of 4 places. Action 0 goes clockwise for 2 units, and action 1 back for 1. One move in a
    hundred fails, and uses none. Place 3 recharges: its gamma is 0, and that of the others 1. A policy is given as its
    probability of going clockwise. Every such policy visits all places equally often.
    """
    stay = np.eye(4)
    moves = np.stack([np.roll(stay, 1, axis=1), np.roll(stay, -1, axis=1)], 1)
    mdp = FiniteMDP(0.99 * moves + 0.01 * stay[:, None], moves * [[2], [1]], gamma=[1, 1, 1, 0])
    return Task(mdp, target=_two_probs("target", target), behaviour=_two_probs("behaviour", behaviour))


def exit_chain(length: int = 6) -> Task:
    """The chain with a tempting exit, on which `OffPACKL` is tried (Zhang, Tachet des Combes and Laroche 2022).

    Action 1 walks along the chain, whose end pays 1. Action 0 ends the episode at once, for 80% of the optimal return,
    which is 0.99 ** (length - 1).
    """
    length, gamma = Setting("length", Count, None, (Within(1),)).read(length), 0.99
    state = np.eye(length)
    transitions = np.stack([state[[0] * length], np.roll(state, 1, axis=1)], 1)
    rewards = np.column_stack([np.full(length, 0.8 * gamma ** (length - 1)), state[-1]])
    return Task(FiniteMDP(transitions, rewards, gamma, start=state[0], terminated=rewards > 0))


def kolter(share: float = 0.5) -> Task:
    """Kolter's two states (2011), on which the fixed point of off-policy TD can be arbitrarily bad.

    The true values are 1 and 1.05, and the one feature is 1 and 1.06. States are drawn independently, and `share` of
    them are the first. The error of the fixed point has a pole near a share of 0.684.
    """
    gamma, values = 0.99, np.array([1, 1.05])
    mdp = FiniteMDP(np.full((2, 1, 2), 0.5), (values - gamma * values.mean())[:, None], gamma)
    return Task(mdp, features=[[1.0], [1.06]], state_distribution=_two_probs("share", share))


def two_state() -> Task:
    """Two states with a reward rate of 1, on which `DiffSGQ` diverges and `DiffGQ1` and `DiffGQ2` do not.

    Both lead to the second, which alone pays. Their one feature is 1 and 8, and 6 in 7 of the independent draws are of
    the first. Boyan's chain cannot tell those methods (Zhang, Wan, Sutton and Whiteson 2021) apart, since all
    converge there.
    """
    return Task(FiniteMDP([[[0, 1]]] * 2, [[0], [1]], gamma=1), features=[[1], [8]], state_distribution=[6 / 7, 1 / 7])


def _share(name: str, given: float) -> float:
    return float(Setting(name, Share, None, (Within(0, 1),)).read(given))


def _two_probs(name: str, first: float) -> list[float]:
    first = _share(name, first)
    return [first, 1 - first]


def _named_features(name: str, choices: Mapping[str, Array]) -> Array:
    if not isinstance(name, str) or name not in choices:
        raise SettingError(
            f"features={name!r:.80} is not one of {', '.join(choices)}. For your own, use task.replace(features=...)."
        )
    return choices[name]
