"""A finite MDP as a Gymnasium environment, and a toy-text environment as a finite MDP."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from canter.core.errors import EnvError
from canter.envs.contract import Step
from canter.envs.finite import FiniteMDP, numbers
from canter.envs.source import EnvSource


class FiniteEnv(gymnasium.Env[Any, Any]):
    """Observes the state's number or, given `features` [S, F], its row of them. `info["state"]` is the number.

    It has no time limit: wrap a task that never ends in `gymnasium.wrappers.TimeLimit`.
    """

    def __init__(self, mdp: FiniteMDP, features: ArrayLike | None = None) -> None:
        if not isinstance(mdp, FiniteMDP):
            raise EnvError(f"FiniteEnv needs a FiniteMDP, such as a task's `mdp`, not {mdp!r:.80}.")
        self.mdp = mdp
        self.state = 0
        self.action_space = spaces.Discrete(mdp.actions)
        self.observation_space = spaces.Discrete(mdp.states)
        self._features = None
        if features is not None:
            self._features = rows = numbers("features", features, (mdp.states, None)).astype(np.float32)
            self.observation_space = spaces.Box(min(rows.min(), 0), max(rows.max(), 1), rows.shape[1:])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = int(self.np_random.choice(self.mdp.states, p=self.mdp.start))
        return self._observe(), {"state": self.state}

    def step(self, action: Any) -> Step:
        if not self.action_space.contains(action):
            raise EnvError(f"{action!r} is not an action of this MDP: choose from 0 to {self.mdp.actions - 1}.")
        mdp, pair = self.mdp, (self.state, int(action))
        self.state = int(self.np_random.choice(mdp.states, p=mdp.transitions[pair]))
        reward, terminated = mdp.rewards[pair][self.state], mdp.terminated[pair][self.state]
        return self._observe(), float(reward), bool(terminated), False, {"state": self.state}

    def _observe(self) -> Any:
        return self.state if self._features is None else self._features[self.state].copy()


def from_env(env: Any, gamma: ArrayLike, **env_kwargs: Any) -> FiniteMDP:
    """The MDP of an environment that lists its transitions in `P`, as FrozenLake, CliffWalking and Taxi do.

    Wrappers, the time limit among them, are no part of it. Outcomes with one successor share their mean reward.
    """
    source = EnvSource(env, env_kwargs)
    made = source.make()
    try:
        return _read_table(source.name, made.unwrapped, gamma)
    finally:
        if not source.is_instance:
            made.close()


def _read_table(name: str, env: Any, gamma: ArrayLike) -> FiniteMDP:
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise EnvError(
            f"{name} does not list its transitions in `P` and its starts in `initial_state_distrib`, as FrozenLake, "
            "CliffWalking and Taxi do. Write its arrays yourself, and give them to FiniteMDP."
        )
    if getattr(env, "fickle_passenger", False):
        raise EnvError(f"The table of {name} leaves out the fickle passenger: set fickle_passenger=False.")
    shape = len(env.P), len(env.P[0]), len(env.P)
    transitions, earned, ending = np.zeros((3, *shape))
    for state, action in np.ndindex(shape[:2]):
        for chance, successor, reward, terminated in env.P[state][action]:
            transitions[state, action, successor] += chance
            earned[state, action, successor] += chance * reward
            ending[state, action, successor] += chance * terminated
    possible = np.where(transitions > 0, transitions, 1)
    return FiniteMDP(transitions, earned / possible, gamma, env.initial_state_distrib, ending / possible)
