"""Statistics and figures, from tables."""
