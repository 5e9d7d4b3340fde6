"""Writes a function of tensors as plain C99 that holds its own weights, for machines that have no Canter.

`freezing` traces it and folds what depends only on the weights. `c99` writes the fused loops, products included.
"""
