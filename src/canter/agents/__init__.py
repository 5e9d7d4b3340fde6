"""The algorithms, one to a file. Each is imported when first named, as in `canter.agents.DQN`."""

from typing import TYPE_CHECKING

from canter.agents.registry import ALGORITHMS

__all__ = ["DQN", "PPO", "SAC"]

if TYPE_CHECKING:
    from canter.agents.continuous.sac import SAC
    from canter.agents.policy.ppo import PPO
    from canter.agents.value.dqn import DQN
else:

    def __getattr__(name: str) -> type:
        for entry in ALGORITHMS.values():
            if entry.class_name == name:
                return entry.load()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
