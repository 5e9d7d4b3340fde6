"""Finite MDPs with exact answers, and linear off-policy learners to check against them. NumPy only."""

from canter.envs.finite import FiniteMDP
from canter.envs.finite_env import FiniteEnv, from_env
from canter.linear import exact, tasks
from canter.linear.task import Task

__all__ = ["FiniteEnv", "FiniteMDP", "Task", "exact", "from_env", "tasks"]
