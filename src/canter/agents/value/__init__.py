"""Agents that act on the values of discrete actions."""
