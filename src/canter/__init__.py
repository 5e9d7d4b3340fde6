"""Canter: deep reinforcement learning in which the readable algorithm is the fast one."""
