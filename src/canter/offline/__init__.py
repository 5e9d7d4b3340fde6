"""Logged data, and what it says of a policy."""
