"""The two-step game of Rashid et al. 2018, whose best joint action a sum of the agents' values cannot express."""

from gymnasium import spaces
from pettingzoo import ParallelEnv

START, SURE, RISKY = range(3)
PAYOFFS = {START: ((0, 0), (0, 0)), SURE: ((7, 7), (7, 7)), RISKY: ((0, 1), (1, 8))}
# As in the paper. A longer window would value the random action that follows.
UNIFORM_PLAY = {"epsilon": 1, "n_step": 1, "identity": True, "steps": 6_000, "eval_every_steps": 0, "threads": 1}


class TwoStepGame(ParallelEnv):
    """The leader's first action picks what both play next: a sure 7, or 8 if both choose 1. Each is paid half."""

    possible_agents = ("leader", "follower")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), START
        return self._to_both(self.game, {})

    def step(self, actions):
        payoff, is_over = PAYOFFS[self.game][actions["leader"]][actions["follower"]], self.game != START
        if is_over:
            self.agents = []
        else:
            self.game = RISKY if actions["leader"] else SURE
        return self._to_both(self.game, payoff / 2, is_over, False, {})

    def _to_both(self, *values):
        return tuple(dict.fromkeys(self.possible_agents, value) for value in values)
