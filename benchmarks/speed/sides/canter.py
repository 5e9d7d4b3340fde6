"""Canter."""

import tempfile
from pathlib import Path
from typing import Any

from stopwatch import Counts, Stopwatch, tally
from workloads import AS_THE_PEERS, Workload

import canter


def settings_for(workload: Workload) -> dict[str, Any]:
    settings = workload.settings | AS_THE_PEERS
    if workload.algorithm == "dqn":
        return {"double": False, "n_step": 1, "loss": "huber"} | settings
    if workload.algorithm == "sac":
        return settings | {"n_step": 1, "tau": 0.005, "alpha": 0.1}
    settings |= {"gae_lambda": 0.95, "entropy_weight": 0.01, "log_std_drop": None, "saturation_weight": 0}
    return settings | {"activation": "relu", "shared": True} if workload.is_atari else settings


def counts_of(agent: canter.Agent) -> Counts:
    from canter.nets.optimizers import Adam

    optimizers = [module for module in agent.modules() if isinstance(module, Adam)]
    return [(int(each.count), sum(weight.numel() for weight in each.weights)) for each in optimizers]


def train(workload: Workload, steps: int, stopwatch: Stopwatch | None) -> Counts:
    def tick(training: Any) -> None:
        # Not `training.agent`: a run that has lent its agent to a callback checks it for changes ever after.
        stopwatch.tick(training.step // size * size, lambda: counts_of(training.parts.groups[0].agent))

    class AtEachStep(canter.Callback):
        def on_step(self, training: Any) -> None:
            tick(training)

    class AtEachRow(canter.Callback):
        """A run in tensors takes many steps in one call only while no callback wants each."""

        def on_metrics(self, training: Any, row: dict[str, float]) -> None:
            tick(training)

    size, ticking = workload.round_steps if workload.is_quick else 1, AtEachRow if workload.is_quick else AtEachStep
    settings = {} if workload.is_everyday else settings_for(workload)
    settings |= {"compile": "on", "callbacks": [ticking()]} if stopwatch else {}
    with tempfile.TemporaryDirectory() as out:
        if workload.seeds > 1:
            return train_seeds(workload, steps, out)
        return counts_of(canter.train(workload.algorithm, env_of(workload), steps=steps, out=out, **settings).agent)


def env_of(workload: Workload) -> str:
    return "tensor/" * workload.in_tensors + workload.env


def train_seeds(workload: Workload, steps: int, out: str) -> Counts:
    """`steps` of each seed. The counts are those of the seed that made the fewest updates."""
    from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

    from canter.runs.log_tables import read_metrics

    env = CartPoleVectorEnv if workload.numpy_env else env_of(workload)
    settings = settings_for(workload) | {"compile": "on", "score_episodes": 1, "progress": False}
    canter.compare([workload.algorithm], env, seeds=workload.seeds, vectorize=True, steps=steps, out=out, **settings)
    folders = [policy.parent for policy in Path(out).rglob("policy.safetensors")]
    if len(folders) != workload.seeds:
        raise RuntimeError(f"{len(folders)} of {workload.seeds} seeds left a policy.")
    updates = min(int(read_metrics(folder / "metrics.csv")["updates"].max()) for folder in folders)
    return [(updates, tally(counts_of(canter.load(folders[0]).agent))[1])]
