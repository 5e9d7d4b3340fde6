"""The parts of a workload's limit: its environment alone, its arithmetic, and the machine's best matrix rate.

    python benchmarks/speed/limits.py ppo-cartpole

Prints them as JSON. Each doubt is settled toward a higher limit, so that no share of it is flattered.
"""

import functools
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from side_process import CORES
from sides.canter import settings_for
from stopwatch import TimeUpError
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Workload

import canter
from canter.accel import Accelerator
from canter.agents.registry import find_algorithm
from canter.core.marks import tensor_only

MATRIX_SIZES = (512, 1_024)


def least_seconds(call: Callable[[], object], lap_seconds: float, laps: int = 3) -> float:
    """For one call, in the best lap."""
    call()
    results = []
    for _ in range(laps):
        began, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < lap_seconds:
            call()
            calls += 1
        results.append(seconds / calls)
    return min(results)


class Multiplier(torch.nn.Module):
    """For Canter's own kernel, which a share of the limit must not be able to outrun."""

    def __init__(self, left: torch.Tensor, right: torch.Tensor) -> None:
        super().__init__()
        self.left, self.right = torch.nn.Buffer(left), torch.nn.Buffer(right)

    @tensor_only
    def forward(self) -> torch.Tensor:
        return self.left @ self.right


def products(size: int) -> Iterator[Callable[[], object]]:
    """By PyTorch's BLAS, NumPy's, Canter's kernel and oneDNN."""
    left, right, out = (torch.randn(size, size) for _ in range(3))
    yield functools.partial(torch.mm, left, right, out=out)
    yield functools.partial(np.matmul, left.numpy(), right.numpy(), out.numpy())
    yield Multiplier(left, right)
    if torch.backends.mkldnn.is_available():
        yield functools.partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn())


def matrix_rate() -> float:
    """Float32 operations a second in the best square product, on one core or on all."""
    rates = []
    for size, threads in itertools.product(MATRIX_SIZES, sorted({1, CORES})):
        torch.set_num_threads(threads)
        with threadpool_limits(threads), Accelerator():
            rates += [2 * size**3 / least_seconds(product, 0.1) for product in products(size)]
    return max(rates)


def flops_per_step(workload: Workload) -> float:
    """In the products and convolutions of a real `update`, backward pass included, and of a real `act`.

    Nothing else counts: neither activations, nor the optimiser, nor PPO's pass over a rollout for its values.
    """
    base, acted, flops = find_algorithm(workload.algorithm), [], {}

    def count(method: Callable[..., object], *args: object) -> int:
        with FlopCounterMode(display=False) as counter:
            method(*args)
        return counter.get_total_flops()

    class Counted(base):
        def act(self, *args: Any) -> Any:
            if not acted:
                acted.append(count(super().act, *args))
            return super().act(*args)

        def update(self, *args: Any) -> Any:
            if not acted:  # A warm-up acts at random.
                return super().update(*args)
            flops["update"] = count(super().update, *args)
            raise TimeUpError

    settings = settings_for(workload) | {"compile": "off", "progress": False}
    if "rollout_steps" in settings:  # One batch is enough.
        settings["rollout_steps"] = settings["batch_size"] // settings["num_envs"]
    with tempfile.TemporaryDirectory() as out, suppress(TimeUpError):
        canter.train(Counted, workload.env, out=out, **settings)
    return acted[0] / workload.settings["num_envs"] + flops["update"] * float(workload.updates_per_step)


def env_seconds(workload: Workload) -> float:
    """For one step with a random action. Only ALE's engine and separate seeds can use further cores."""
    count = workload.settings["num_envs"]
    if workload.is_atari:
        from ale_py.vector_env import AtariVectorEnv

        game = gymnasium.spec(workload.env).kwargs["game"]
        return min(
            vector_seconds(AtariVectorEnv(game, count, num_threads=threads, stack_num=1, use_fire_reset=False))
            for threads in {1, min(count, CORES)}
        )
    cores = min(CORES, workload.seeds)
    if workload.numpy_env:
        return vector_seconds(CartPoleVectorEnv(count * workload.seeds // cores)) / cores
    return bare_seconds(workload.env) / cores


def vector_seconds(envs: gymnasium.vector.VectorEnv) -> float:
    envs.reset(seed=0)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(1_000)])
    return least_seconds(lambda: envs.step(next(actions)), 0.5) / envs.num_envs


@functools.cache
def bare_seconds(name: str) -> float:
    """Without even Gymnasium's standard wrappers."""
    env = gymnasium.make(name).unwrapped
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1_000)]

    def play() -> None:
        for action in actions:
            if env.step(action)[2]:
                env.reset()

    return least_seconds(play, 0.2) / len(actions)


def main() -> None:
    best, workloads = matrix_rate(), {name: WORKLOADS[name] for name in sys.argv[1:]}
    parts = {
        name: {"env_seconds": env_seconds(workload), "flops": flops_per_step(workload), "matrix_rate": best}
        for name, workload in workloads.items()
    }
    print(json.dumps(parts))


if __name__ == "__main__":
    main()
