"""The two-step game of Rashid et al. 2018, whose best joint action a sum of the agents' values cannot express."""

from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

_START, _SURE, _RISKY = range(3)
_PAYOFFS = {_START: ((0, 0), (0, 0)), _SURE: ((7, 7), (7, 7)), _RISKY: ((0, 1), (1, 8))}


class TwoStepGame(ParallelEnv):  # type: ignore[misc]
    """The leader's first action picks what both play next: a sure 7, or 8 if both choose 1. Each is paid half."""

    possible_agents = ("leader", "follower")

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return spaces.Discrete(3)

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents, self._game = list(self.possible_agents), _START
        return self._to_both(self._game, {})

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        payoff, is_over = _PAYOFFS[self._game][actions["leader"]][actions["follower"]], self._game != _START
        if is_over:
            self.agents = []
        else:
            self._game = _RISKY if actions["leader"] else _SURE
        return self._to_both(self._game, payoff / 2, is_over, False, {})

    def _to_both(self, *values: Any) -> tuple[dict[str, Any], ...]:
        return tuple(dict.fromkeys(self.possible_agents, value) for value in values)
