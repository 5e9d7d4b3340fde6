"""Spaces as named arrays and back: observations, actions and masks.

A *leaf* is one array of a nested observation, and a *part* is one of a nested action. The codec changes structure and
dtype, and nothing else. All that changes units is inside the networks, so a replay holds raw values, and training, a
loaded policy and an export take one path.

A Sequence, Graph, OneOf or Text is padded into ordinary leaves, with flags that say which rows are present. So storage,
workers, compiling and export know nothing of those spaces.
"""
