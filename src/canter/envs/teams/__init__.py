"""PettingZoo environments: their turns, and the groups of agents that share a policy."""
