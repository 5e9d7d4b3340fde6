"""Exact answers about a policy in a finite MDP. A policy is a table [S, A], or one row [A] for all states.

Where episodes end, the reward rate and the stationary distribution are those of the process that then restarts.
"""

import numpy as np
from numpy.typing import ArrayLike

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.envs.finite import FiniteMDP, numbers, probabilities

__all__ = [
    "action_values",
    "density_ratio",
    "differential_values",
    "discounted_return",
    "emphasis",
    "occupancy",
    "optimal_policy",
    "policy_gradient",
    "reverse_values",
    "reward_rate",
    "stationary",
    "values",
]


def values(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S]: the expected discounted return from each state."""
    require_mdp(mdp)
    return _geometric_sum(discounted_transitions(mdp, policy), state_rewards(mdp, policy))


def action_values(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S, A]: the expected discounted return after each action in each state."""
    require_mdp(mdp)
    return np.asarray(mdp.mean_rewards + (mdp.transitions * mdp.discounts) @ values(mdp, policy))


def discounted_return(mdp: FiniteMDP, policy: ArrayLike) -> float:
    """The expected discounted return from the start."""
    require_mdp(mdp)
    return float(mdp.start @ values(mdp, policy))


def optimal_policy(mdp: FiniteMDP) -> Array:
    """[S, A], by policy iteration. It is deterministic, but for states in which all actions are equally good."""
    require_mdp(mdp)
    policy = np.full((mdp.states, mdp.actions), 1 / mdp.actions)
    while True:
        q = action_values(mdp, policy)
        # Only a real gain changes a choice. Without a discount, a tie could be settled by a loop that never ends.
        improvable = q.max(1) - (policy * q).sum(1) > 1e-12 * abs(q).max()
        if not improvable.any():
            return policy
        policy[improvable] = np.eye(mdp.actions)[q[improvable].argmax(1)]


def stationary(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S]: the long-run share of steps spent in each state, from the start, restarting after each termination."""
    require_mdp(mdp)
    return np.asarray(mdp.start @ _limiting_matrix(_state_transitions(mdp.restarting(), policy)))


def reward_rate(mdp: FiniteMDP, policy: ArrayLike) -> float:
    """The long-run mean reward of a step."""
    require_mdp(mdp)
    return float(stationary(mdp, policy) @ state_rewards(mdp, policy))


def differential_values(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S, A]: the expected sum of rewards in excess of the rate. Its long-run mean is 0."""
    require_mdp(mdp)
    endless = mdp.restarting()
    chain, rewards = _state_transitions(endless, policy), state_rewards(mdp, policy)
    limit = _limiting_matrix(chain)
    rates = limit @ rewards
    excess = np.linalg.solve(np.eye(mdp.states) - chain + limit, rewards - rates)
    return np.asarray(mdp.mean_rewards - rates[:, None] + endless.transitions @ excess)


def occupancy(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S, A]: discounted visits from the start, times 1 - gamma. At gamma = 1, the stationary distribution.

    With gamma < 1 it sums to less than 1 if episodes end; `mdp.absorbing()` keeps the rest in a state of its own.
    """
    require_mdp(mdp)
    gamma = single_gamma(mdp)
    if gamma == 1:
        return stationary(mdp, policy)[:, None] * mdp.policy(policy)
    visits = np.linalg.solve(np.eye(mdp.states) - discounted_transitions(mdp, policy).T, mdp.start)
    return np.asarray((1 - gamma) * visits[:, None] * mdp.policy(policy))


def density_ratio(mdp: FiniteMDP, policy: ArrayLike, pair_distribution: ArrayLike) -> Array:
    """[S, A]: the policy's occupancy over the distribution [S, A] of the data."""
    require_mdp(mdp)
    sampled = numbers("pair_distribution", pair_distribution, (mdp.states, mdp.actions))
    probabilities("pair_distribution", sampled.ravel())
    return ratio(occupancy(mdp, policy), sampled)


def emphasis(mdp: FiniteMDP, policy: ArrayLike, distribution: ArrayLike, interest: ArrayLike = 1.0) -> Array:
    """[S]: the mean of the follow-on trace in each state, when states are visited as in `distribution` [S]."""
    require_mdp(mdp)
    sampled = probabilities("distribution", distribution, (mdp.states,))
    return ratio(_follow_on(mdp, policy, sampled * numbers("interest", interest, (mdp.states,), ())), sampled)


def policy_gradient(mdp: FiniteMDP, policy: ArrayLike, weights: ArrayLike) -> Array:
    """[S, A]: the gradient of `weights @ values` in the logits of a tabular softmax policy."""
    require_mdp(mdp)
    table, q = mdp.policy(policy), action_values(mdp, policy)
    advantage = q - (table * q).sum(1, keepdims=True)
    return np.asarray(_follow_on(mdp, policy, numbers("weights", weights, (mdp.states,)))[:, None] * table * advantage)


def reverse_values(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S]: the mean, in each state, of the rewards collected on the way there; 0 in states never visited.

    Leaving a state multiplies what was collected by its gamma, and each episode starts from 0.
    """
    require_mdp(mdp)
    chain, arrivals = reverse_system(mdp, policy)
    visits = stationary(mdp, policy)
    return ratio(_geometric_sum(chain * (visits > 0)[:, None], arrivals, transposed=True), visits)


def reverse_system(mdp: FiniteMDP, policy: ArrayLike) -> tuple[Array, Array]:
    """Transitions [S, S] discounted by the state left, and the long-run reward [S] that arrives in each state."""
    going_on = mdp.policy(policy)[..., None] * mdp.transitions * ~mdp.terminated
    return mdp.gamma[:, None] * going_on.sum(1), stationary(mdp, policy) @ (going_on * mdp.rewards).sum(1)


def state_rewards(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S]: the mean reward of one step from each state."""
    return np.asarray((mdp.policy(policy) * mdp.mean_rewards).sum(1))


def discounted_transitions(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """[S, S]: gamma P."""
    return np.asarray(np.einsum("sa,sat,sat->st", mdp.policy(policy), mdp.transitions, mdp.discounts))


def require_mdp(mdp: object) -> None:
    if not isinstance(mdp, FiniteMDP):
        raise SettingError(
            f"A FiniteMDP is needed, not {mdp!r:.80}. A task has one as `task.mdp`, and `from_env` makes one of an "
            "environment."
        )


def single_gamma(mdp: FiniteMDP) -> float:
    if np.ptp(mdp.gamma) > 0:
        raise SettingError("Occupancies and density ratios need one gamma, and this MDP has one for each state.")
    return float(mdp.gamma[0])


def ratio(wanted: Array, sampled: Array) -> Array:
    """`wanted / sampled` over states or pairs, and 0 where neither has any weight."""
    if len(missing := np.argwhere((sampled == 0) & (abs(wanted) > 1e-12))):
        place = ", ".join(f"{axis} {at}" for axis, at in zip(("state", "action"), missing[0], strict=False))
        raise SettingError(f"The policy reaches {place}, and the data never do: sample it with a chance above 0.")
    return np.asarray(np.divide(wanted, sampled, out=np.zeros(sampled.shape), where=sampled > 0))


def _state_transitions(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    return np.asarray(np.einsum("sa,sat->st", mdp.policy(policy), mdp.transitions))


def _follow_on(mdp: FiniteMDP, policy: ArrayLike, weights: Array) -> Array:
    return _geometric_sum(discounted_transitions(mdp, policy), weights, transposed=True)


def _geometric_sum(chain: Array, terms: Array, transposed: bool = False) -> Array:
    """The sum over k of `chain`^k `terms`, or of the transposed chain's powers."""
    # The sum converges if every state leads to one whose row sums to less than 1.
    fading = chain.sum(1) < 1 - 1e-12
    while (leads_there := ~fading & (chain[:, fading] > 0).any(1)).any():
        fading |= leads_there
    if not fading.all():
        raise SettingError(
            f"From state {fading.argmin()} the policy meets neither an ending nor a discount, so the sum has no limit. "
            "Choose gamma < 1, or ask for the reward rate."
        )
    return np.linalg.solve(np.eye(len(chain)) - (chain.T if transposed else chain), terms)


def _limiting_matrix(chain: Array) -> Array:
    """The long-run mean of the chain's powers, even if it is periodic or has several closed classes."""
    power = (chain + np.eye(len(chain))) / 2  # Pausing half of the time removes periods and keeps the limit.
    for _ in range(50):
        power = power @ power
        power /= power.sum(1, keepdims=True)
    return np.asarray(power)
