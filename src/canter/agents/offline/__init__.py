"""The algorithms that can learn from logged data alone."""
