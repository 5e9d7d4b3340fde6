"""Stepping many copies of an environment as streams of true transitions, and resuming them in mid-episode."""

from canter.envs.stepping.envs import Envs, open_envs

__all__ = ["Envs", "open_envs"]
