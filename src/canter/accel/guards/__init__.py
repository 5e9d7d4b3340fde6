"""Finds all that a traced method reads in Python, so that its program runs only while that still holds.

The `observer` follows the method line by line as it is traced. `reach` turns the names in the user's lines (`origins`)
into a `catalog` of `places`, each an owner and a key, and `undo` puts back whatever the method changed in them.

Before each call, a `watch` looks for the very same objects in those places (`quick_check`). If that fails, it compares
their descriptions, so that a new layer of the same shape, or another seed's agent, reuses the program. Only if those
differ is the method traced again.

Numbers that keep changing are traced as `symbols`, and become inputs of the program. `equivalents` carry them through
those of PyTorch's functions that want a real number.
"""
