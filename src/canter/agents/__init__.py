"""The algorithms, a paper to a file. Each is imported when first named, as in `canter.agents.DQN`."""

from typing import TYPE_CHECKING

from canter.agents.registry import ALGORITHMS

__all__ = [
    "A2C",
    "ACE",
    "BC",
    "C51",
    "COFPAC",
    "CQL",
    "DAC",
    "DDPG",
    "DQN",
    "IQL",
    "IQN",
    "MRQ",
    "MVPI",
    "PPO",
    "PPOFHTD",
    "PPOTD",
    "PQN",
    "QRDQN",
    "QUOTA",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "TRPO",
    "AuxPPO",
    "BiResDDPG",
    "CrossQ",
    "DisPPO",
    "DroQ",
    "EmphaticAC",
    "FlashSAC",
    "GeoffPAC",
    "NStepDQN",
    "NaiveQ",
    "OffPAC",
    "OptionCritic",
    "QLearning",
    "QUOTAContinuous",
    "Rainbow",
    "Sunrise",
]

if TYPE_CHECKING:
    from canter.agents.continuous.ace import ACE
    from canter.agents.continuous.bi_res_ddpg import BiResDDPG
    from canter.agents.continuous.crossq import CrossQ
    from canter.agents.continuous.ddpg import DDPG
    from canter.agents.continuous.droq import DroQ
    from canter.agents.continuous.flash_sac import FlashSAC
    from canter.agents.continuous.mrq import MRQ
    from canter.agents.continuous.quota import QUOTAContinuous
    from canter.agents.continuous.sac import SAC
    from canter.agents.continuous.sunrise import Sunrise
    from canter.agents.continuous.td3 import MVPI, TD3
    from canter.agents.continuous.tqc import TQC
    from canter.agents.offline.bc import BC
    from canter.agents.offline.cql import CQL
    from canter.agents.offline.iql import IQL
    from canter.agents.offline.td3_bc import TD3BC
    from canter.agents.policy.a2c import A2C
    from canter.agents.policy.dac import DAC
    from canter.agents.policy.option_critic import OptionCritic
    from canter.agents.policy.ppo import PPO
    from canter.agents.policy.trpo import TRPO
    from canter.agents.research.cof_pac import COFPAC
    from canter.agents.research.discounting import PPOFHTD, PPOTD, AuxPPO, DisPPO
    from canter.agents.research.emphatic_ac import EmphaticAC
    from canter.agents.research.geoff_pac import GeoffPAC
    from canter.agents.research.off_pac import OffPAC
    from canter.agents.value.c51 import C51, Rainbow
    from canter.agents.value.dqn import DQN
    from canter.agents.value.iqn import IQN
    from canter.agents.value.naive_q import NaiveQ
    from canter.agents.value.nstep_dqn import NStepDQN
    from canter.agents.value.pqn import PQN
    from canter.agents.value.q_learning import QLearning
    from canter.agents.value.qr_dqn import QRDQN
    from canter.agents.value.quota import QUOTA
else:

    def __getattr__(name: str) -> type:
        for entry in ALGORITHMS.values():
            if entry.class_name == name:
                return entry.load()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
