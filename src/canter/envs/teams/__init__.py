"""PettingZoo environments: their turns, and the groups of agents that share a policy.

Each agent of each copy is a stream of its group. Its identity and the global state are further leaves of its
observation. The state is `critic_only`, which is all that MAPPO needs.
"""
