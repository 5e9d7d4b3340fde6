"""Stable-Baselines3, and with memory its sb3-contrib."""

from collections.abc import Callable
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from stopwatch import Counts, Stopwatch
from workloads import EVALUATION_EPISODES, EVALUATIONS, Workload

NAMES = {
    "lr": "learning_rate",
    "batch_size": "batch_size",
    "rollout_steps": "n_steps",
    "epochs": "n_epochs",
    "replay_capacity": "buffer_size",
    "warmup_steps": "learning_starts",
    "update_every_steps": "train_freq",
    "target_every_steps": "target_update_interval",
    "n_step": "n_steps",
    "epsilon": "exploration_final_eps",
}
_TRANSLATED_APART = {"num_envs", "hidden", "memory", "memory_size", "sequence_steps"}


def train(workload: Workload, steps: int, stopwatch: Stopwatch | None) -> Counts:
    algorithm, hidden = getattr(stable_baselines3, workload.algorithm.upper()), workload.settings["hidden"]
    if "memory" in workload.settings:
        from sides.sb3_recurrent import recurrent_ppo

        model = recurrent_ppo(workload.settings, arguments_for(workload))
    elif workload.is_atari:  # Its encoder includes the hidden layer.
        policy = {"net_arch": [], "features_extractor_kwargs": {"features_dim": hidden[0]}}
        model = algorithm("CnnPolicy", policy_kwargs=policy, **arguments_for(workload))
    else:
        model = algorithm("MlpPolicy", policy_kwargs={"net_arch": hidden}, **arguments_for(workload))
    if workload.is_everyday:
        period = steps // EVALUATIONS // workload.settings["num_envs"]
        judge = EvalCallback(make_vec_env(workload.env), n_eval_episodes=EVALUATION_EPISODES, eval_freq=period)
        return counts_of(model.learn(steps, callback=judge))
    return learn(model, steps, stopwatch, lambda: counts_of(model))


def arguments_for(workload: Workload) -> dict[str, Any]:
    """All but the policy's."""
    settings = workload.settings
    arguments = {NAMES[name]: value for name, value in settings.items() if name not in _TRANSLATED_APART}
    arguments |= {"exploration_initial_eps": settings["epsilon"]} if "epsilon" in settings else {}
    return arguments | {"env": make_envs(workload), "seed": 0, "device": "cpu"}


def make_envs(workload: Workload) -> Any:
    count = workload.settings["num_envs"]
    if not workload.is_atari:
        return make_vec_env(workload.env, count, seed=0)
    import ale_py  # noqa: F401  Registers the games.

    return VecFrameStack(make_atari_env(workload.env, count, seed=0), 4)


def learn(model: Any, steps: int, stopwatch: Stopwatch | None, counts: Callable[[], Counts]) -> Counts:
    class Ticking(BaseCallback):
        def _on_step(self) -> bool:
            stopwatch.tick(self.num_timesteps, counts)
            return True

    model.learn(steps, callback=Ticking() if stopwatch else None)
    return counts()


def counts_of(model: Any) -> Counts:
    owners = [model, *model.policy.modules()]
    found = {each for owner in owners for each in vars(owner).values() if isinstance(each, torch.optim.Optimizer)}
    return [
        (min(int(state["step"]) for state in each.state.values()), sum(weight.numel() for weight in each.state))
        for each in found
    ]
