"""Calls the agent's `learn`, and prepares what it learns from."""
