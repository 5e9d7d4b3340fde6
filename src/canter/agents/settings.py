"""The settings that agents share. Which of these an agent's own derive from says which stores it gets."""

from typing import Annotated

from canter.core.coercion import Code
from canter.core.errors import SettingError
from canter.core.schedule import Schedule
from canter.core.settings import Count, CountOrZero, Positive, Settings, Share, Within
from canter.nets.layers import Activation
from canter.nets.memory import MemoryKind

Rate = Annotated[Schedule, Within(0)]
Width = Annotated[int, Within(1, 65_536)]
Short = Annotated[int, Within(1, 256)]
_MOST_LAYERS = 64


class AgentSettings(Settings):
    num_envs: Annotated[int, Within(1, 16_384)] = 1  # Copies of the environment, stepped together.
    gamma: Share = 0.99  # How much a reward one step later is worth.
    lr: Rate = Schedule(3e-4)  # The learning rate.
    batch_size: Annotated[int, Within(1, 2**22)] = 256  # Transitions in one update.
    max_grad_norm: Positive | None = None  # Longer gradients are shortened to this length.
    hidden: tuple[Width, ...] = (64, 64)  # The widths of the hidden layers.
    activation: Activation = "relu"  # What follows each hidden layer.
    encoder: Code | None = None  # Your own network before the hidden layers, built as encoder(shapes).
    memory: MemoryKind | None = None  # A recurrent cell, for tasks that one observation does not describe.
    memory_size: Width = 64  # The width of that cell.
    sequence_steps: Short = 16  # With memory: how far back gradients reach.
    frame_stack: Short = 1  # The agent sees this many of the latest observations.
    normalize_obs: bool = True  # Standardise numbers by their running mean and deviation.
    normalize_reward: bool = True  # Divide rewards by the running deviation of their discounted sum.

    def __post_init__(self) -> None:
        if len(self.hidden) > _MOST_LAYERS:
            raise SettingError(f"hidden lists {len(self.hidden)} layers, and the limit is {_MOST_LAYERS}.")


class RolloutSettings(AgentSettings):
    """For agents that learn from fresh experience: `learn` is called after each rollout."""

    rollout_steps: Count = 128  # Steps of each environment between two rounds of learning.


class ReplaySettings(AgentSettings):
    """For agents that learn from stored experience: `learn` is called every `update_every_steps`."""

    replay_capacity: Count | None = None  # Observations kept. None: a million, or as many as fit in 2 GB.
    warmup_steps: CountOrZero = 1_000  # Act at random, without learning, for this long.
    update_every_steps: Count = 1  # Steps between two rounds of learning.
    updates_per_round: Count = 1  # Updates in each round.
    burn_in_steps: Annotated[int, Within(0, 256)] = 4  # With memory: steps that refresh it before a sequence.
