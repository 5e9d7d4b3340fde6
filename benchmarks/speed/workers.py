"""Default workers against none, and `asynchronous` against not.

    python benchmarks/speed/workers.py [steady] [whole] [crowded] [asynchrony] [--rows NAME ...] [--repeats N]

The two sides take turns, and each figure is the median of its runs. But for `whole`, a run is timed for a few
seconds once it has compiled and settled. One environment, or Atari's own engine, never gets workers, so those rows
show the noise.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from sides.canter import settings_for
from workloads import WORKLOADS, Workload

import canter
from canter.training.execution.threaded import LEAST_SYNC_STEPS

SETTLING_SECONDS = 3.0  # After compiling: time for a worker to start and take its copies.
_PPO = WORKLOADS["ppo-cartpole"]


class Laborious(CartPoleEnv):
    """An environment of the user's own, whose steps take about a quarter of a millisecond."""

    def step(self, action: Any) -> Any:
        self.effort = sum(np.sin(each) for each in range(200))
        return super().step(action)


class Napping(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Waits at each step, as a simulator in another process makes one do."""

    def step(self, action: Any) -> Any:
        time.sleep(0.002)
        return super().step(action)


ROWS = {name: workload for name, workload in WORKLOADS.items() if workload.seeds == 1 and type(workload.env) is str}
ROWS |= {"ppo-8-cheetahs": replace(_PPO, env="HalfCheetah-v5"), "ppo-8-own": replace(_PPO, env="Laborious")}
_SAC = WORKLOADS["sac-cheetah"]
ROWS["sac-napping"] = replace(
    _SAC, env="Pendulum-v1", settings=_SAC.settings | {"hidden": [128, 128], "batch_size": 128, "wrappers": [Napping]}
)
WHOLE_RUNS = {"CartPole-v1": 20_000, "LunarLander-v3": 30_000, "HalfCheetah-v5": 60_000}


class TimeUpError(Exception):
    """Ends a run, and spares the time that it would take to save itself."""


class Timer(canter.Callback):
    """Reads the clock only between sync periods, which are whole rounds."""

    def __init__(self, workload: Workload, seconds: float, settling: float) -> None:
        self._period = -(-LEAST_SYNC_STEPS // workload.round_steps) * workload.round_steps
        self._due = -(-workload.first_step // self._period) * self._period + self._period
        self._waits, self._deadline = [settling, seconds], 0.0
        self._readings: list[tuple[int, float]] = []

    def on_step(self, training: Any) -> None:
        if training.step >= self._due:
            self._due += self._period
            if (now := time.perf_counter()) >= self._deadline:
                self._readings.append((training.step, now))
                if not self._waits:
                    raise TimeUpError
                self._deadline = now + self._waits.pop(0)

    def rate(self) -> float:
        (first, began), (last, ended) = self._readings[-2:]
        return (last - first) / (ended - began)


def rate(name: str, seconds: float, settling: float, **settings: Any) -> float:
    workload = ROWS[name]
    timer, env = Timer(workload, seconds, settling), Laborious if workload.env == "Laborious" else workload.env
    settings |= {"compile": "on", "progress": False, "checkpoint_every_steps": 0, "callbacks": [timer]}
    with tempfile.TemporaryDirectory() as out, suppress(TimeUpError):
        canter.train(workload.algorithm, env, steps=10**8, out=out, **settings_for(workload) | settings)
    return timer.rate()


def crowded_rate(seconds: float, **settings: Any) -> float:
    """Of two runs at once, together."""
    run = functools.partial(rate, seconds=seconds, settling=SETTLING_SECONDS, **settings)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return sum(pool.map(run, ["ppo-8-cheetahs"] * 2))


def whole_rate(env: str, env_workers: Any) -> float:
    """Of a default run on 8 copies, from the interpreter's start to its exit."""
    flags = ["--steps", str(WHOLE_RUNS[env]), "--num-envs", "8", "--env-workers", str(env_workers)]
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, "-m", "canter", "train", "ppo", env, "--out", out, *flags]
        subprocess.run(command, check=True, capture_output=True)
        return WHOLE_RUNS[env] / (time.perf_counter() - began)


def compare(name: str, measure: Callable[..., float], setting: str, values: tuple[Any, Any], repeats: int) -> None:
    rates: dict[Any, list[float]] = {value: [] for value in values}
    for repeat in range(repeats):
        for value in values[:: -1 if repeat % 2 else 1]:
            rates[value].append(measure(**{setting: value}))
    without, with_ = map(statistics.median, rates.values())
    print(f"| `{name}` | {without:,.0f} | {with_:,.0f} | {with_ / without:.2f} |", flush=True)


def main() -> None:
    tables = ["steady", "whole", "crowded", "asynchrony"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=tables)
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, *WHOLE_RUNS], default=[*ROWS, *WHOLE_RUNS])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0, help="that each run is timed for")
    parser.add_argument("--workers", default="auto", help="the env_workers to compare with none")
    given = parser.parse_args()
    for table in given.tables:
        measures: dict[str, Callable[..., float]]
        if table == "whole":
            measures = {env: functools.partial(whole_rate, env) for env in WHOLE_RUNS if env in given.rows}
        elif table == "crowded":
            measures = {"two of ppo-8-cheetahs": functools.partial(crowded_rate, given.seconds)}
        elif table in tables:
            names = (name for name in ROWS if name in given.rows)
            measures = {name: functools.partial(rate, name, given.seconds, settling_for(name)) for name in names}
        else:
            parser.error(f"choose among {', '.join(tables)}")
        setting, values = (
            ("asynchronous", (False, True)) if table == "asynchrony" else ("env_workers", (0, given.workers))
        )
        print(f"\n| {table}, steps a second | {setting}={values[0]} | {values[1]} | Ratio |\n|---|---|---|---|")
        for name, measure in measures.items():
            compare(name, measure, setting, values, given.repeats)


def settling_for(name: str) -> float:
    return SETTLING_SECONDS if name.startswith("ppo-8") else 0.5


if __name__ == "__main__":
    main()
