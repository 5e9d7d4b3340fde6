"""Measures of Canter alone. Each takes a factor for its length, and gives a table: caption, header and rows."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
from sides.canter import settings_for
from workloads import WORKLOADS

import canter
from canter.training.asynchronous.loop import LEAST_LAP_STEPS

Table = tuple[str, list[str], list[list[str]]]

BREAKOUT = WORKLOADS["dqn-breakout"]
NAP_SECONDS = 0.002


class Napping(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Waits at each step, as a simulator in another process makes one do."""

    def step(self, action: Any) -> Any:
        time.sleep(NAP_SECONDS)
        return super().step(action)


def train(algorithm: str, env: Any, steps: int, on_step: Callable[[Any], None], **settings: Any) -> None:
    class Watcher(canter.Callback):
        def on_step(self, training: Any) -> None:
            on_step(training)

    quiet = {"progress": False, "eval_every_steps": 0, "checkpoint_every_steps": 0, "checkpoint_every_seconds": None}
    with tempfile.TemporaryDirectory() as out:
        canter.train(algorithm, env, steps=steps, out=out, callbacks=[Watcher()], compile="on", **quiet | settings)


def rate(algorithm: str, env: Any, warmup_steps: int, timed_steps: float, **settings: Any) -> float:
    """Steps a second, over whole laps, from when even an asynchronous learner has compiled."""
    short = (warmup_steps // LEAST_LAP_STEPS + 4) * LEAST_LAP_STEPS
    long = short + max(1, round(timed_steps / LEAST_LAP_STEPS)) * LEAST_LAP_STEPS
    readings: list[tuple[int, float]] = []

    def read_clock(training: Any) -> None:
        if training.step >= (long if readings else short):
            readings.append((training.step, time.perf_counter()))

    train(algorithm, env, long, read_clock, warmup_steps=warmup_steps, **settings)
    (first, began), (last, ended) = readings
    return (last - first) / (ended - began)


@functools.cache
def breakout_rate(scale: float, asynchronous: bool) -> float:
    settings = settings_for(BREAKOUT) | {"asynchronous": asynchronous}
    return rate("dqn", BREAKOUT.env, timed_steps=800 * scale, **settings)


def napping_rate(scale: float, asynchronous: bool) -> float:
    settings = {"preset": "none", "hidden": (128, 128), "batch_size": 128, "wrappers": [Napping]}
    return rate("sac", "Pendulum-v1", 100, 3_000 * scale, asynchronous=asynchronous, **settings)


def asynchrony(scale: float) -> Table:
    rows = []
    for name, measure in {
        "`dqn-breakout`": breakout_rate,
        f"SAC, 128-128, on a Pendulum that sleeps {NAP_SECONDS * 1e3:g} ms a step": napping_rate,
    }.items():
        without, with_ = measure(scale, False), measure(scale, True)
        rows.append([name, f"{without:,.0f}", f"{with_:,.0f}", f"{with_ / without:.2f}"])
    return "Steps a second, with and without `asynchronous`:", ["Workload", "Without", "With", "Ratio"], rows


def precision(scale: float) -> Table:
    rows = []
    for name, steps in {"sac-cheetah": 1_000, "dqn-breakout": 1_500}.items():
        workload = WORKLOADS[name]
        settings = settings_for(workload)
        plain, rounded = (
            rate(workload.algorithm, workload.env, timed_steps=steps * scale, precision=each, **settings)
            for each in ("float32", "bfloat16")
        )
        rows.append([f"`{name}`", f"{plain:,.0f}", f"{rounded:,.0f}", f"{rounded / plain:.2f}"])
    return "Steps a second, in each `precision`:", ["Workload", "float32", "bfloat16", "Ratio"], rows


def rainbow_replay(scale: float) -> Table:
    """A cheap environment and a small network, so that the replay's share is as large as it gets."""

    def cartpoles() -> Any:
        return gymnasium.make_vec("CartPole-v1", 32, vectorization_mode="vector_entry_point")

    settings = {"preset": "none", "hidden": (64, 64), "batch_size": 32}
    costs = {
        size: 1e6 / rate("rainbow", cartpoles, size, 30_000 * scale, replay_capacity=size, **settings)
        for size in (100_000, 1_000_000)
    }
    rows = [[f"{size:,}", f"{cost:.0f}", f"{cost / costs[100_000]:.2f}"] for size, cost in costs.items()]
    caption = "Rainbow, 64-64, on 32 CartPoles, with a replay that the warm-up has filled:"
    return caption, ["Replay", "Microseconds a step", "Ratio"], rows


def replay_at_scale(scale: float) -> Table:
    steps, found = max(500, round(20_000 * scale)), {}

    def weigh(training: Any) -> None:
        if training.step < steps:
            return
        journal = training.collector.journal
        found["bytes"] = journal.row_bytes * journal.stop / steps  # An episode's first observation is a further row.
        for name in ("with rows", "without"):
            began = time.perf_counter()
            training.checkpoint()
            found[name] = time.perf_counter() - began
        training.stop()

    train("dqn", BREAKOUT.env, 2 * steps, weigh, replay_capacity=2 * steps, warmup_steps=2 * steps)
    seconds = found["without"] + max(0, found["with rows"] - found["without"]) * 100_000 / steps
    rows = [
        ["Memory for 1M transitions", f"{found['bytes'] * 1e6 / 1e9:.2f} GB"],
        ["A checkpoint after 100,000 new steps", f"{seconds:.1f} s"],
        ["Its share of 100,000 steps of `dqn-breakout`", f"{seconds * breakout_rate(scale, False) / 100_000:.2%}"],
    ]
    return f"DQN's Atari replay, scaled up from {steps:,} real steps of Breakout:", ["Measure", "Result"], rows
