"""Trains one side on one workload, in a process of its own, and writes what it counted as JSON."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from workloads import AS_THE_PEERS, WORKLOADS, Workload

# For each optimiser: the steps that it has taken, and the number of weights that it moves.
Counts = list[tuple[int, int]]

PEER_NAMES = {
    "lr": "learning_rate",
    "batch_size": "batch_size",
    "rollout_steps": "n_steps",
    "epochs": "n_epochs",
    "replay_capacity": "buffer_size",
    "warmup_steps": "learning_starts",
    "update_every_steps": "train_freq",
    "target_every_steps": "target_update_interval",
    "epsilon": "exploration_final_eps",
}


def reading(step: int, counts: Counts) -> dict[str, Any]:
    """The clock is read after the counters, since reading those waits for any work that JAX has queued."""
    updates, parameters = zip(*counts, strict=True)
    return {"step": step, "updates": min(updates), "parameters": sum(parameters), "time": time.perf_counter()}


def train_canter(workload: Workload, steps: int, marks: list[int]) -> list[dict[str, Any]]:
    import canter
    from canter.nets.optimizers import Adam

    def counts(agent: canter.Agent) -> Counts:
        optimizers = [module for module in agent.modules() if isinstance(module, Adam)]
        return [(int(each.count), sum(weight.numel() for weight in each.weights)) for each in optimizers]

    class Stopwatch(canter.Callback):
        def on_step(self, training: Any) -> None:
            if training.step in marks:
                readings.append(reading(training.step, counts(training.agent)))

    readings: list[dict[str, Any]] = []
    as_the_peers = dict(AS_THE_PEERS)
    if workload.algorithm == "dqn":
        as_the_peers |= {"double": False}
    elif workload.is_atari:
        as_the_peers |= {"activation": "relu", "shared": True}
    timed = {"compile": "on", "callbacks": [Stopwatch()]} if marks else {}
    with tempfile.TemporaryDirectory() as out:
        settings = workload.settings | as_the_peers | timed
        run = canter.train(workload.algorithm, workload.env, steps=steps, out=out, **settings)
    return readings or [reading(run.steps, counts(run.agent))]


def train_sb3(workload: Workload, steps: int, marks: list[int]) -> list[dict[str, Any]]:
    import stable_baselines3
    import torch

    def counts(model: Any) -> Counts:
        owners = [model, *model.policy.modules()]
        found = {each for owner in owners for each in vars(owner).values() if isinstance(each, torch.optim.Optimizer)}
        return [
            (min(int(state["step"]) for state in each.state.values()), sum(weight.numel() for weight in each.state))
            for each in found
        ]

    return train_peer(stable_baselines3, counts, workload, steps, marks)


def train_sbx(workload: Workload, steps: int, marks: list[int]) -> list[dict[str, Any]]:
    import jax
    import sbx
    from flax.training.train_state import TrainState

    def counts(model: Any) -> Counts:
        states = [
            each for each in (*vars(model).values(), *vars(model.policy).values()) if isinstance(each, TrainState)
        ]
        return [
            (int(state.step), sum(weight.size for weight in jax.tree.leaves(state.params)))
            for state in jax.block_until_ready(states)
        ]

    return train_peer(sbx, counts, workload, steps, marks)


def train_peer(
    library: Any, counts: Callable[[Any], Counts], workload: Workload, steps: int, marks: list[int]
) -> list[dict[str, Any]]:
    from stable_baselines3.common.callbacks import BaseCallback

    class Stopwatch(BaseCallback):
        def _on_step(self) -> bool:
            if self.num_timesteps in marks:
                readings.append(reading(self.num_timesteps, counts(self.model)))
            return len(readings) < len(marks)

    readings: list[dict[str, Any]] = []
    settings = dict(workload.settings)
    envs, hidden = peer_envs(workload, settings.pop("num_envs")), settings.pop("hidden")
    kind, policy = "CnnPolicy" if workload.is_atari else "MlpPolicy", {"net_arch": hidden}
    if workload.is_atari and library.__name__ == "stable_baselines3":  # Its encoder includes the hidden layer.
        policy = {"net_arch": [], "features_extractor_kwargs": {"features_dim": hidden[0]}}
    keywords = {PEER_NAMES[name]: value for name, value in settings.items()}
    keywords |= {"exploration_initial_eps": settings["epsilon"]} if "epsilon" in settings else {}
    algorithm = getattr(library, workload.algorithm.upper())
    model = algorithm(kind, envs, policy_kwargs=policy, seed=0, device="cpu", **keywords)
    model.learn(steps, callback=Stopwatch() if marks else None)
    return readings or [reading(model.num_timesteps, counts(model))]


def peer_envs(workload: Workload, count: int) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if not workload.is_atari:
        return make_vec_env(workload.env, count, seed=0)
    import ale_py  # noqa: F401  Registers the games.

    return VecFrameStack(make_atari_env(workload.env, count, seed=0), 4)


SIDES = {
    "canter": (train_canter, ["canter", "torch", "gymnasium"]),
    "sb3": (train_sb3, ["stable-baselines3", "torch", "gymnasium"]),
    "sbx": (train_sbx, ["sbx-rl", "jax", "gymnasium"]),
}


def main() -> None:
    began = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("result", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("marks", type=int, nargs="*", help="steps at which to read the clock and the counters")
    arguments = parser.parse_args()
    train, packages = SIDES[arguments.side]
    readings = train(WORKLOADS[arguments.workload], arguments.steps, arguments.marks)
    result = {
        "readings": [each | {"time": each["time"] - began} for each in readings],
        "versions": [f"{name} {metadata.version(name)}" for name in packages],
    }
    arguments.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
