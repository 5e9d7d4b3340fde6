"""The loop that joins an agent to its environments. It knows no algorithm.

Start at loop.py. session.py builds the loop's parts, and wrap_up.py ends a run. `sources` takes the steps and stores
them, `execution` makes the updates, and `examples` adds logged data and teachers.

A stream is one copy of an environment, or one agent in one copy. A round is one call of an agent's `learn`, which may
make many updates. A group is the agents that share a policy; a Gymnasium environment has one.
"""
