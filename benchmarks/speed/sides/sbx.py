"""SBX: the interface of Stable-Baselines3, on JAX."""

from typing import Any

import jax
import sbx
from flax.training.train_state import TrainState
from stopwatch import Counts, Stopwatch
from workloads import Workload

from sides.sb3 import arguments_for, learn


def train(workload: Workload, steps: int, stopwatch: Stopwatch | None) -> Counts:
    algorithm, policy = getattr(sbx, workload.algorithm.upper()), {"net_arch": workload.settings["hidden"]}
    model = algorithm("MlpPolicy", policy_kwargs=policy, **arguments_for(workload))
    return learn(model, steps, stopwatch, lambda: counts_of(model))


def counts_of(model: Any) -> Counts:
    states = [each for each in (*vars(model).values(), *vars(model.policy).values()) if isinstance(each, TrainState)]
    return [
        (int(state.step), sum(weight.size for weight in jax.tree.leaves(state.params)))
        for state in jax.block_until_ready(states)
    ]
