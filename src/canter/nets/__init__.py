"""Networks and optimisers, built from a description of the spaces.

All that changes units happens inside a network. So a replay holds raw values, and training, a loaded policy and an
export take one path. An `Obs` brings its mask and its history to the network's `Body`, and a loss sees neither.
"""
