"""The loop that joins an agent to its environments. It knows no algorithm."""
