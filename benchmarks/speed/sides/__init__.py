"""A module for each library. Its `train(workload, steps, stopwatch)` does the same work as the others'.

It ticks the stopwatch, which ends the run; or, given None, takes all the steps and returns its optimisers' counts.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Side:
    title: str
    packages: tuple[str, ...]


SIDES = {
    "canter": Side("Canter", ("canter", "torch", "gymnasium")),
    "sb3": Side("Stable-Baselines3", ("stable-baselines3", "sb3-contrib", "torch", "gymnasium")),
    "sbx": Side("SBX", ("sbx-rl", "jax", "gymnasium")),
    "torchrl": Side("TorchRL", ("torchrl", "torch", "gymnasium")),
    "rejax": Side("Rejax", ("rejax", "gymnax", "jax")),
}
