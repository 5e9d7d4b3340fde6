"""Plays a policy without training it: for a score, a table or a recording."""
