"""Environments whose copies step together, in tensors. These are the only ones that need PyTorch."""
