"""Building environments, turning their spaces into arrays and back, and stepping them.

Only `tensors/` imports PyTorch, so that a worker which steps environments starts quickly.
"""
