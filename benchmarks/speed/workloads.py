"""What is timed, and the marks. Settings have Canter's names, and each side translates them."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

SHARE_MARK = 0.7  # Of the limit. A workload that reaches it need not reach its ratio.


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    settings: dict[str, Any]
    first_step: int  # Where timing begins: start-up and compilation are over by then.
    peers: tuple[str, ...]
    mark: float | None  # The least ratio to the fastest peer.
    share_suffices: bool = True  # Whether SHARE_MARK is another way to meet it.
    references: tuple[str, ...] = ()  # Shown beside the peers, but they do another job, and no ratio counts them.
    seeds: int = 1
    seed_steps: int = 0  # With many seeds: how much longer each one's long run is than its short one.
    numpy_env: bool = False  # Canter steps Gymnasium's NumPy form of CartPole. The peers do not.
    in_tensors: bool = False  # Canter steps its own CartPole in tensors. So does Rejax, and no other.
    is_everyday: bool = False  # Canter gets only the task, so it evaluates, and takes a preset like `settings`.

    def verdict(self, ratio: float | None, share: float | None, all_peers: bool) -> str:
        """A ratio to only some of the peers can miss its mark, but not meet it."""
        if self.mark is None:
            return ""
        reached = ratio is not None and ratio >= self.mark
        if reached and all_peers:
            return "met"
        if self.share_suffices and share is not None and share >= SHARE_MARK:
            return "met by the limit"
        is_known = ratio is not None and not reached and (share is not None or not self.share_suffices)
        return "**missed**" if is_known else "open"

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env

    @property
    def is_quick(self) -> bool:
        """Whether a row of Canter's metrics, every 2,000 steps, is often enough for the stopwatch."""
        return self.env == "CartPole-v1"

    @property
    def round_steps(self) -> int:
        """Steps between two rounds of learning. A lap is a multiple of it, so that it holds whole rounds."""
        return self.settings["num_envs"] * self.settings.get("rollout_steps", self.settings.get("update_every_steps"))

    @property
    def updates_per_step(self) -> Fraction:
        if "epochs" in self.settings:
            return Fraction(self.settings["epochs"], self.settings["batch_size"])
        return Fraction(1, self.round_steps)

    def whole_rounds(self, steps: float) -> int:
        return max(1, round(steps / self.round_steps)) * self.round_steps


AS_THE_PEERS = {"preset": "none", "eval_every_steps": 0, "normalize_obs": False, "normalize_reward": False}

_PPO = {"hidden": [64, 64], "lr": 3e-4, "num_envs": 8, "rollout_steps": 128, "epochs": 4, "batch_size": 256}
_LSTM = {"memory": "lstm", "memory_size": 64, "sequence_steps": 16}
_REPLAY = {"num_envs": 1, "lr": 3e-4, "replay_capacity": 100_000, "warmup_steps": 100}
_DQN = _REPLAY | {"update_every_steps": 4, "target_every_steps": 1_000, "epsilon": 0.05}
_ALL_PEERS = ("sb3", "sbx", "torchrl")

_CARTPOLE = Workload("ppo", "CartPole-v1", _PPO, 3_072, _ALL_PEERS, mark=7, share_suffices=False, references=("rejax",))
_DQN_CARTPOLE = Workload(
    "dqn",
    "CartPole-v1",
    _DQN | {"batch_size": 64, "hidden": [64, 64]},
    2_000,
    ("sb3", "sbx"),
    mark=20,
    share_suffices=False,
)
_IN_TENSORS = replace(_CARTPOLE, first_step=4_096, peers=("rejax",), references=(), mark=2, in_tensors=True)

WORKLOADS = {
    "ppo-cartpole": _CARTPOLE,
    "ppo-cheetah": Workload(
        "ppo",
        "HalfCheetah-v5",
        _PPO | {"num_envs": 1, "rollout_steps": 2_048, "epochs": 10, "batch_size": 64},
        4_096,
        _ALL_PEERS,
        mark=9,
    ),
    "dqn-cartpole": _DQN_CARTPOLE,
    "dqn-five-steps": replace(_DQN_CARTPOLE, settings=_DQN_CARTPOLE.settings | {"n_step": 5}),
    "sac-cheetah": Workload(
        "sac",
        "HalfCheetah-v5",
        _REPLAY | {"update_every_steps": 1, "batch_size": 256, "hidden": [256, 256]},
        130,
        _ALL_PEERS,
        mark=1.2,
    ),
    "dqn-breakout": Workload(
        "dqn",
        "BreakoutNoFrameskip-v4",
        _DQN | {"batch_size": 32, "hidden": [512], "replay_capacity": 10_000},
        140,
        ("sb3",),  # On a CPU, SBX's convolutions are over ten times slower than either's.
        mark=1.6,
    ),
    "ppo-breakout": Workload(
        "ppo",
        "BreakoutNoFrameskip-v4",
        _PPO | {"hidden": [512]},
        1_032,
        ("sb3",),  # SBX has no shared network: it trains two in turn, and copies each to the other.
        mark=1.6,
    ),
    "ppo-lstm": Workload("ppo", "CartPole-v1", _PPO | _LSTM, 2_048, ("sb3",), mark=3, share_suffices=False),
    "32-seeds": replace(_CARTPOLE, mark=10, share_suffices=True, seeds=32, seed_steps=102_400, numpy_env=True),
    "32-seeds-ordinary": replace(_CARTPOLE, mark=None, seeds=32, seed_steps=30_720),
    "ppo-tensors": _IN_TENSORS,
    "dqn-tensors": replace(_DQN_CARTPOLE, mark=35, in_tensors=True),
    "32-seeds-tensors": replace(_IN_TENSORS, seeds=32, seed_steps=204_800),
}

_PPO_PRESET = replace(_CARTPOLE, settings=_PPO | {"lr": 1e-3, "epochs": 10}, is_everyday=True)
_DQN_PRESET = _DQN_CARTPOLE.settings | {"lr": 1e-3, "n_step": 5, "warmup_steps": 1_000, "target_every_steps": 500}
EVERYDAY = {"ppo-preset": _PPO_PRESET, "dqn-preset": replace(_DQN_CARTPOLE, settings=_DQN_PRESET, is_everyday=True)}
EVERYDAY_STEPS, EVALUATIONS, EVALUATION_EPISODES = 100_000, 10, 10
IN_TENSORS = "-in-tensors"
EVERYDAY |= {name + IN_TENSORS: replace(each, in_tensors=True) for name, each in EVERYDAY.items()}

WHOLE_PROCESS, WHOLE_PROCESS_STEPS = "ppo-cartpole", 100_000
WHOLE_PROCESS_MARK = 0.5  # Canter's time must be under this share of Stable-Baselines3's.
