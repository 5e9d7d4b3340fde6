"""What is timed. Settings have Canter's names, and each side translates them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    settings: dict[str, Any]
    short: int  # Steps by which start-up and compilation are over.
    long: int
    sides: tuple[str, ...] = ("canter", "sb3", "sbx")

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env

    @property
    def round_steps(self) -> int:
        """Steps between two rounds of learning. Marks lie a multiple of it apart, so that they hold whole rounds."""
        return self.settings["num_envs"] * self.settings.get("rollout_steps", self.settings.get("update_every_steps"))

    def whole_rounds(self, steps: float) -> int:
        return max(1, round(steps / self.round_steps)) * self.round_steps


AS_THE_PEERS = {"preset": "none", "eval_every_steps": 0, "normalize_obs": False, "normalize_reward": False}

_PPO = {"hidden": [64, 64], "lr": 3e-4}
_REPLAY = {"num_envs": 1, "lr": 3e-4, "replay_capacity": 100_000, "warmup_steps": 100}
_DQN = _REPLAY | {"update_every_steps": 4, "target_every_steps": 1_000, "epsilon": 0.05}

WORKLOADS = {
    "ppo-cartpole": Workload(
        "ppo",
        "CartPole-v1",
        _PPO | {"num_envs": 8, "rollout_steps": 128, "epochs": 4, "batch_size": 256},
        3_072,
        52_224,
    ),
    "ppo-cheetah": Workload(
        "ppo",
        "HalfCheetah-v5",
        _PPO | {"num_envs": 1, "rollout_steps": 2_048, "epochs": 10, "batch_size": 64},
        4_096,
        10_240,
    ),
    "dqn-cartpole": Workload("dqn", "CartPole-v1", _DQN | {"batch_size": 64, "hidden": [64, 64]}, 400, 8_400),
    "sac-cheetah": Workload(
        "sac", "HalfCheetah-v5", _REPLAY | {"update_every_steps": 1, "batch_size": 256, "hidden": [256, 256]}, 130, 530
    ),
    "dqn-breakout": Workload(
        "dqn",
        "BreakoutNoFrameskip-v4",
        _DQN | {"batch_size": 32, "hidden": [512], "replay_capacity": 10_000},
        140,
        940,
        sides=("canter", "sb3"),  # On a CPU, SBX's convolutions are over ten times slower than either's.
    ),
    "ppo-breakout": Workload(
        "ppo",
        "BreakoutNoFrameskip-v4",
        _PPO | {"num_envs": 8, "rollout_steps": 128, "epochs": 4, "batch_size": 256, "hidden": [512]},
        1_032,
        3_080,
        sides=("canter", "sb3"),  # SBX has no shared network: it trains two in turn, and copies each to the other.
    ),
}

WHOLE_PROCESS, WHOLE_PROCESS_STEPS = "ppo-cartpole", 100_000
