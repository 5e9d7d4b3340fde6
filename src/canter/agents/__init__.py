"""The algorithms, one to a file. Each is imported when first named, as in `canter.agents.DQN`."""

from typing import TYPE_CHECKING

from canter.agents.registry import ALGORITHMS

__all__ = [
    "A2C",
    "C51",
    "DDPG",
    "DQN",
    "IQN",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "CrossQ",
    "DroQ",
    "FlashSAC",
    "NStepDQN",
    "NaiveQ",
    "OptionCritic",
    "QLearning",
    "Rainbow",
    "Sunrise",
]

if TYPE_CHECKING:
    from canter.agents.continuous.crossq import CrossQ
    from canter.agents.continuous.ddpg import DDPG
    from canter.agents.continuous.droq import DroQ
    from canter.agents.continuous.flash_sac import FlashSAC
    from canter.agents.continuous.sac import SAC
    from canter.agents.continuous.sunrise import Sunrise
    from canter.agents.continuous.td3 import TD3
    from canter.agents.continuous.tqc import TQC
    from canter.agents.policy.a2c import A2C
    from canter.agents.policy.option_critic import OptionCritic
    from canter.agents.policy.ppo import PPO
    from canter.agents.value.c51 import C51
    from canter.agents.value.dqn import DQN
    from canter.agents.value.iqn import IQN
    from canter.agents.value.naive_q import NaiveQ
    from canter.agents.value.nstep_dqn import NStepDQN
    from canter.agents.value.pqn import PQN
    from canter.agents.value.q_learning import QLearning
    from canter.agents.value.qr_dqn import QRDQN
    from canter.agents.value.rainbow import Rainbow
else:

    def __getattr__(name: str) -> type:
        for entry in ALGORITHMS.values():
            if entry.class_name == name:
                return entry.load()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
