"""Where transitions are stored, and how they become batches.

`storage` keeps the rows. A `rollout` or a `replay` chooses some of them, the latter through its `sampler`, and
`batches` gathers those into tensors, as any `transform` has revised them. Choosing and gathering are written once, in
tensor-only code, and so have fixed shapes: a draw tries a fixed number of rows, and repeats some if too few are usable.
All of this happens on the host, though a GPU may hold a mirror of the observations.
"""
