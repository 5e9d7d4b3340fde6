"""Measures of Canter alone. Each takes a factor for its length, and gives a table: caption, header and rows."""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from sides.canter import settings_for
from workloads import WORKLOADS

import canter
from canter.training.execution.threaded import LEAST_SYNC_STEPS

Table = tuple[str, list[str], list[list[str]]]

BREAKOUT = WORKLOADS["dqn-breakout"]


class Annealed(canter.agents.DQN):
    penalty = 1.0

    def learn(self, experience: Any) -> Any:
        self.penalty = 0.9999**experience.updates
        yield from super().learn(experience)

    def target(self, batch: Any) -> torch.Tensor:
        return super().target(batch) - self.penalty


class Scheduled(canter.agents.DQN):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)

    def make_optimizer(self, parameters: Any, lr: Any) -> Any:
        return torch.optim.Adam(parameters, 1e-3)

    def learn(self, experience: Any) -> Any:
        yield from super().learn(experience)
        self.scheduler.step()


def train(algorithm: Any, env: Any, steps: int, on_step: Callable[[Any], None], **settings: Any) -> None:
    class Watcher(canter.Callback):
        def on_step(self, training: Any) -> None:
            on_step(training)

    quiet = {"progress": False, "eval_every_steps": 0, "checkpoint_every_steps": 0, "checkpoint_every_seconds": None}
    with tempfile.TemporaryDirectory() as out:
        canter.train(algorithm, env, steps=steps, out=out, callbacks=[Watcher()], compile="on", **quiet | settings)


def rate(algorithm: Any, env: Any, warmup_steps: int, timed_steps: float, **settings: Any) -> float:
    """Steps a second, over whole laps, from when even an asynchronous learner has compiled."""
    short = (warmup_steps // LEAST_SYNC_STEPS + 4) * LEAST_SYNC_STEPS
    long = short + max(1, round(timed_steps / LEAST_SYNC_STEPS)) * LEAST_SYNC_STEPS
    readings: list[tuple[int, float]] = []

    def read_clock(training: Any) -> None:
        if training.step >= (long if readings else short):
            readings.append((training.step, time.perf_counter()))

    train(algorithm, env, long, read_clock, warmup_steps=warmup_steps, **settings)
    (first, began), (last, ended) = readings
    return (last - first) / (ended - began)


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


def subclasses(scale: float) -> Table:
    """Of the smallest workload too, where checking for changes weighs most. The agents take turns at five laps."""
    rows, agents = [], (canter.agents.DQN, Annealed, Scheduled)
    for name, settings in {
        "`dqn-cartpole`": settings_for(WORKLOADS["dqn-cartpole"]),
        "DQN's defaults": {"preset": "none", "warmup_steps": 1_000},
    }.items():
        laps = [
            [rate(each, "CartPole-v1", timed_steps=20_000 * scale, **settings) for each in agents] for _ in range(5)
        ]
        plain, *others = map(statistics.median, zip(*laps, strict=True))
        rows.append([name, f"{plain:,.0f}", *(f"{each:,.0f} ({each / plain:.0%})" for each in others)])
    header = ["Settings", "DQN", "Annealing a float", "With a `torch.optim` scheduler"]
    return "Steps a second on CartPole, of subclasses that change a number at each update:", header, rows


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
    """Scales 20,000 real steps of Breakout up to a replay of a million, with a checkpoint every 100,000."""
    steps, found = max(500, round(20_000 * scale)), {}

    def weigh(training: Any) -> None:
        if training.step < steps:
            return
        storage = training.parts.storages[0]
        found["bytes"] = storage.row_bytes * storage.stop / steps  # An episode's first observation is a further row.
        for name in ("with rows", "without"):
            began = time.perf_counter()
            training.recorder.checkpointer.save()
            found[name] = time.perf_counter() - began
        training.stop()

    train("dqn", BREAKOUT.env, 2 * steps, weigh, replay_capacity=2 * steps, warmup_steps=2 * steps)
    seconds = found["without"] + max(0, found["with rows"] - found["without"]) * 100_000 / steps
    rows = [
        ["Memory for 1M transitions", f"{found['bytes'] * 1e6 / 1e9:.2f} GB"],
        ["A checkpoint after 100,000 new steps", f"{seconds:.1f} s"],
        [
            "Its share of 100,000 steps of `dqn-breakout`",
            f"{seconds * rate('dqn', BREAKOUT.env, timed_steps=800 * scale, **settings_for(BREAKOUT)) / 100_000:.2%}",
        ],
    ]
    return f"DQN's Atari replay, scaled up from {steps:,} real steps of Breakout:", ["Measure", "Result"], rows
