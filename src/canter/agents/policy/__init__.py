"""Agents that follow the gradient of their policy, on fresh rollouts."""
