"""The algorithms by name. Listing them imports nothing heavy."""

import importlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from canter.core.code import describe, load_object
from canter.core.errors import SettingError, suggestion
from canter.core.spaces import Spaces

if TYPE_CHECKING:
    from canter.agents.agent import Agent

MOST_COMBINATIONS = 4096
AUTO = "auto"  # What `train` takes in the place of an algorithm, to have one chosen.


@dataclass(frozen=True)
class Algorithm:
    """It repeats what the class declares of its spaces, as `Agent` explains, so that no class has to be imported."""

    module: str  # Within canter.agents.
    class_name: str
    takes: Literal["discrete", "continuous", "any"]
    summary: str
    sees: Literal["discrete", "any"] = "any"
    squashes_actions: bool = False
    values_actions: bool = False

    def load(self) -> "type[Agent]":
        agent: type[Agent] = getattr(importlib.import_module(f"canter.agents.{self.module}"), self.class_name)
        return agent


ALGORITHMS = {
    "q-learning": Algorithm("value.q_learning", "QLearning", "discrete", "Tabular Q-learning", sees="discrete"),
    "naive-q": Algorithm("value.naive_q", "NaiveQ", "discrete", "Q-learning with a network and nothing else"),
    "dqn": Algorithm("value.dqn", "DQN", "discrete", "Deep Q-learning from replay"),
    "c51": Algorithm("value.c51", "C51", "discrete", "DQN with a categorical distribution of returns"),
    "qr-dqn": Algorithm("value.qr_dqn", "QRDQN", "discrete", "DQN with quantiles of the return"),
    "iqn": Algorithm("value.iqn", "IQN", "discrete", "DQN with implicit quantiles"),
    "rainbow": Algorithm("value.c51", "Rainbow", "discrete", "C51 with five improvements switched on"),
    "nstep-dqn": Algorithm("value.nstep_dqn", "NStepDQN", "discrete", "n-step Q-learning on short rollouts"),
    "pqn": Algorithm("value.pqn", "PQN", "discrete", "Q(lambda) on rollouts, with layer normalisation"),
    "quota": Algorithm("value.quota", "QUOTA", "discrete", "Options over the quantiles of the return"),
    "a2c": Algorithm("policy.a2c", "A2C", "any", "Advantage actor-critic"),
    "ppo": Algorithm("policy.ppo", "PPO", "any", "Proximal policy optimisation"),
    "trpo": Algorithm("policy.trpo", "TRPO", "any", "Trust region policy optimisation"),
    "option-critic": Algorithm("policy.option_critic", "OptionCritic", "discrete", "Learned options and their endings"),
    "dac": Algorithm("policy.dac", "DAC", "any", "Options, learned by PPO or A2C"),
    "ddpg": Algorithm("continuous.ddpg", "DDPG", "continuous", "Deep deterministic policy gradients"),
    "td3": Algorithm("continuous.td3", "TD3", "continuous", "Twin delayed DDPG"),
    "sac": Algorithm("continuous.sac", "SAC", "any", "Soft actor-critic", squashes_actions=True, values_actions=True),
    "tqc": Algorithm("continuous.tqc", "TQC", "continuous", "SAC with truncated quantile critics"),
    "crossq": Algorithm("continuous.crossq", "CrossQ", "continuous", "SAC with batch renormalisation and no targets"),
    "droq": Algorithm("continuous.droq", "DroQ", "continuous", "SAC with dropout, and many updates a step"),
    "flash-sac": Algorithm("continuous.flash_sac", "FlashSAC", "continuous", "SAC with bounded weights and returns"),
    "sunrise": Algorithm("continuous.sunrise", "Sunrise", "continuous", "An ensemble of SAC learners"),
    "quota-continuous": Algorithm(
        "continuous.quota", "QUOTAContinuous", "continuous", "DDPG with an actor for each window of quantiles"
    ),
    "ace": Algorithm("continuous.ace", "ACE", "continuous", "An ensemble of actors, with tree search"),
    "bi-res-ddpg": Algorithm("continuous.bi_res_ddpg", "BiResDDPG", "continuous", "DDPG with a residual critic"),
    "mvpi": Algorithm("continuous.td3", "MVPI", "continuous", "Risk-averse TD3"),
    "mrq": Algorithm("continuous.mrq", "MRQ", "any", "TD3 on the features of a latent model", squashes_actions=True),
    "off-pac": Algorithm(
        "research.off_pac", "OffPAC", "any", "Actor-critic on random behaviour", squashes_actions=True
    ),
    "emphatic-ac": Algorithm(
        "research.emphatic_ac", "EmphaticAC", "any", "Off-PAC with an emphatic trace", squashes_actions=True
    ),
    "geoff-pac": Algorithm(
        "research.geoff_pac", "GeoffPAC", "any", "Emphatic-AC on the policy's own states", squashes_actions=True
    ),
    "cof-pac": Algorithm("research.cof_pac", "COFPAC", "any", "Off-PAC with a learned emphasis", squashes_actions=True),
    "ppo-td": Algorithm("research.discounting", "PPOTD", "any", "PPO with a one-step critic"),
    "ppo-fhtd": Algorithm("research.discounting", "PPOFHTD", "any", "PPO with a fixed-horizon critic"),
    "dis-ppo": Algorithm("research.discounting", "DisPPO", "any", "PPO with a discounted actor"),
    "aux-ppo": Algorithm("research.discounting", "AuxPPO", "any", "DisPPO with an auxiliary head"),
    "bc": Algorithm("offline.bc", "BC", "any", "Behaviour cloning; with a teacher, DAgger"),
    "iql": Algorithm("offline.iql", "IQL", "any", "Implicit Q-learning, from logs"),
    "td3-bc": Algorithm("offline.td3_bc", "TD3BC", "continuous", "TD3 that stays near its logs"),
    "cql": Algorithm("offline.cql", "CQL", "discrete", "DQN that stays near its logs"),
}
OFFLINE = tuple(name for name, entry in ALGORITHMS.items() if entry.module.startswith("offline."))


def is_auto(algorithm: object) -> bool:
    return isinstance(algorithm, str) and algorithm.lower() == AUTO


def find_algorithm(algorithm: "str | type[Agent]") -> "type[Agent]":
    """The class for a name, for `file.py:Class` or `module:Class`, or the class itself."""
    if is_auto(algorithm):
        raise SettingError(
            "auto is a race among several runs, so only `train` takes it, with one seed. Train with it once, and use "
            "the algorithm that won here, with its winner.toml as `config`."
        )
    if isinstance(algorithm, str) and ":" not in algorithm:
        if algorithm.lower() not in ALGORITHMS:
            raise SettingError(
                f"There is no algorithm {algorithm!r}.{suggestion(algorithm, [AUTO, *ALGORITHMS])} "
                f"Choose from {', '.join(ALGORITHMS)}, or name your own as file.py:Class."
            )
        return ALGORITHMS[algorithm.lower()].load()
    from canter.agents.agent import Agent

    found = load_object(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise SettingError(f"{algorithm!r} is not an algorithm. Give a name, or a class derived from canter.Agent.")
    return found


def registered_name(agent_class: type) -> str | None:
    """The name of this very class, if it is one of Canter's."""
    place = (agent_class.__module__, agent_class.__name__)
    names = (name for name, entry in ALGORITHMS.items() if (f"canter.agents.{entry.module}", entry.class_name) == place)
    return next(names, None)


def parent_name(agent_class: type) -> str | None:
    """The name of the nearest of Canter's algorithms that the class is, or derives from."""
    return next(filter(None, map(registered_name, agent_class.__mro__)), None)


def algorithm_name(agent_class: type) -> str:
    return registered_name(agent_class) or describe(agent_class)


def why_unfit(algorithm: "Algorithm | type[Agent]", spaces: Spaces) -> str | None:
    """Why it cannot take these spaces, or None if it can."""
    takes, sees = algorithm.takes, algorithm.sees
    lists_choices = takes == "discrete" or (takes == "any" and algorithm.values_actions)
    if sees == "discrete" and any(leaf.kind not in ("category", "binary") for leaf in spaces.leaves):
        return "its table needs discrete observations, and these are continuous"
    if takes == "discrete" and spaces.numbers:
        return "it takes only discrete actions, and these have continuous parts"
    if lists_choices and len(spaces.choices) > 1 and spaces.combinations > MOST_COMBINATIONS:
        return (
            f"it scores every combination of choices, and these have about 10^{math.log10(spaces.combinations):.0f}, "
            f"past the limit of {MOST_COMBINATIONS:,}"
        )
    if takes == "continuous" and spaces.choices:
        return "it takes only continuous actions, and these have discrete parts"
    if (takes == "continuous" or algorithm.squashes_actions) and not spaces.bounded:
        return (
            "it squashes actions into their bounds, and these have none (give the action space a finite low and high)"
        )
    return None


def algorithms_that_fit(spaces: Spaces) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if why_unfit(entry, spaces) is None]
