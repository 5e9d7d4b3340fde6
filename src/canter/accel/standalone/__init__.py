"""Writes a function of tensors as plain C99 that holds its own weights, for machines that have no Canter."""
