"""Playing a policy for whole episodes, to score it or to film it.

A seat is one agent's place in an environment. `seating` decides which policy takes each, `episodes` plays them, and
`evaluate` sums up the result.
"""
