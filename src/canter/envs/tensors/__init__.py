"""Environments whose copies step together, in tensors. These are the only ones that need PyTorch.

`TensorEnv` is what a user writes, and a `Simulator` adapts another library's. Either is stepped as `TensorStreams`,
which compiled code reads directly, and which a `TensorStepper` copies into arrays where Python has to see each step.
"""
