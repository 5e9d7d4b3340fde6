"""The settings that agents share. An agent gets a rollout, a replay or both by deriving its own from these."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Protocol, TypeVar

from torch import Tensor, nn

from canter.core.errors import SettingError
from canter.core.schedule import Schedule
from canter.core.settings import Code, Count, CountOrZero, NonNegative, Positive, Settings, Share, Within
from canter.experience.experience import Needs, ReplayNeeds, RolloutNeeds
from canter.experience.replay import Replay
from canter.nets.encoders import Vision
from canter.nets.layers import Activation
from canter.nets.memory import MemoryKind
from canter.nets.optimizers import OptimizerName
from canter.nets.set_encoder import SetOptions

Rate = Annotated[Schedule, Within(0)]  # Any schedule that is never negative: a learning rate, a weight, a deviation.
Width = Annotated[int, Within(1, 65_536)]
SmallCount = Annotated[int, Within(1, 256)]
NStep = Annotated[int | Schedule, Within(1, 256)]
CuriosityKind = Literal["icm", "inverse", "rnd"]
Strategy = Literal["future", "final"]
_MOST_LAYERS = 64
_MEMORY_SETTINGS = ("memory_size", "sequence_steps", "burn_in_steps")
_CURIOSITY_SETTINGS = ("curiosity_weight", "curiosity_lr", "normalize_curiosity")
SET_SETTINGS = {"attention": False, "entity_size": None, "entity_rounds": 2}  # With their defaults.
NETWORK_SETTINGS = (
    *SET_SETTINGS,
    *("hidden", "activation", "layer_norm", "vision", "encoder", "memory", *_MEMORY_SETTINGS),
    *("normalize_obs", "normalize_pixels", "optimizer", "optimizer_eps", "max_grad_norm"),
)

# What a run that starts from a stored policy must know of any algorithm's settings.
EXPLORATION_SETTINGS = ("epsilon", "option_epsilon", "noise_std")  # These start where their schedules would end.
INHERITED_FLAGS = ("clip_obs", "remember_raw_obs", "greedy_allows_for_clipping")  # These default to the policy's.
MEANING_SETTINGS = ("activation", "frame_stack", "support")  # With other values, the same weights mean other things.
ARCHITECTURE_SETTINGS = (  # These come along with its weights.
    *("hidden", "critic_hidden", "layer_norm", "vision", "memory", "memory_size", "normalize_obs", "normalize_pixels"),
    *("shared", "dueling", "noisy", "atoms", "quantiles", "options", "members", "actors", "critics", "horizon"),
    "mixer",
    *MEANING_SETTINGS,
    *SET_SETTINGS,
)


class AgentSettings(Settings):
    num_envs: Annotated[int, Within(1, 16_384)] = 1  # Copies of the environment, stepped together.
    gamma: Share = 0.99  # How much a reward one step later is worth.
    lr: Rate = Schedule(3e-4)  # The learning rate.
    batch_size: Annotated[int, Within(1, 2**22)] = 256  # Transitions in one update.
    optimizer: OptimizerName = "adam"  # How gradients move the weights.
    optimizer_eps: Positive = 1e-8  # Added to the optimiser's divisor.
    max_grad_norm: Positive | None = None  # Longer gradients are shortened to this length.
    hidden: tuple[Width, ...] = (64, 64)  # The widths of the hidden layers.
    activation: Activation = "relu"  # What follows each hidden layer.
    layer_norm: bool = False  # Normalise each hidden layer before its activation.
    vision: Vision = "auto"  # The convolutional network for images; auto picks one that fits.
    attention: bool = False  # The entities of a set attend to each other before they are pooled.
    entity_size: Width | None = None  # The width of each entity's layers. None: 64, or 32 with attention or links.
    entity_rounds: Annotated[int, Within(1, 16)] = 2  # Rounds of attention, and of messages along a graph's links.
    encoder: Code | None = None  # Your own network before the hidden layers, built as encoder(shapes).
    memory: MemoryKind | None = None  # A recurrent cell, for tasks that one observation does not describe.
    memory_size: Width = 64  # The width of the recurrent cell.
    sequence_steps: SmallCount = 16  # With memory: how far back gradients reach.
    remember_raw_obs: bool = False  # Memory and frame stacks keep the Obs that `act` was given, not a changed copy.
    frame_stack: SmallCount = 1  # The agent sees this many of the latest observations.
    normalize_obs: bool = True  # Standardise numbers by their running mean and deviation.
    clip_obs: bool = False  # Cut standardised numbers off at 10 deviations, instead of compressing what lies beyond.
    normalize_pixels: bool = False  # Standardise each pixel too, so that what moves stands out from a fixed background.
    normalize_reward: bool = True  # Divide rewards by the running deviation of their discounted sum.
    clip_reward: bool = False  # Learn from the sign of each reward. Reported returns stay raw.
    curiosity: CuriosityKind | None = None  # Reward steps that a learned model predicts badly. Returns stay raw.
    curiosity_weight: NonNegative = 0.01  # The reward for one unit of the curiosity model's error.
    curiosity_lr: Positive = 3e-3  # The curiosity model's learning rate.
    normalize_curiosity: bool = False  # Divide the curiosity model's error by its running deviation.
    risk_aversion: NonNegative = 0.0  # Maximise the mean of a step's reward, less this times its variance.
    risk_window: Annotated[int, Within(1, 10**6)] = 10_000  # The latest steps that give risk_aversion its mean.

    def __init__(self, **values: Any) -> None:
        if any(isinstance(each, nn.Parameter) for each in values.values()):
            raise SettingError(
                "An agent's self.settings holds its schedules as tensors, so new settings cannot be made from it. "
                "For another agent, use dataclasses.replace(self.given_settings, ...). To change a value during a run, "
                "make the setting a canter.Schedule, or keep the value in an attribute."
            )
        super().__init__(**values)

    def __post_init__(self) -> None:
        if len(self.hidden) > _MOST_LAYERS:
            raise SettingError(f"hidden lists {len(self.hidden)} layers, and the limit is {_MOST_LAYERS}.")

    @classmethod
    def offline_defaults(cls) -> dict[str, Any]:
        """Those that differ without an environment."""
        return {"n_step": 1}  # More would value the logged actions that follow.

    @classmethod
    def defaults_with_data(cls) -> dict[str, Any]:
        """Those that differ where there are data beside the environment."""
        return {}

    def inapplicable(self) -> dict[str, str]:
        """The settings that the others leave without effect, and why. Changing one of them is an error."""
        reasons = {"vision": "your encoder takes its place"} if self.encoder else {}
        if self.optimizer == "sgd":
            reasons["optimizer_eps"] = "sgd divides by nothing"
        if not self.normalize_obs:
            reasons["normalize_pixels"] = "nothing is standardised; add normalize_obs=True"
        if self.memory is None:
            reasons |= dict.fromkeys(_MEMORY_SETTINGS, 'the agent has no memory; add memory="gru" or "lstm"')
        if not self.risk_aversion:
            reasons["risk_window"] = "variance is not charged for; add risk_aversion=1"
        if self.curiosity is None:
            reasons |= dict.fromkeys(_CURIOSITY_SETTINGS, 'the agent has no curiosity; add curiosity="icm"')
        elif self.curiosity == "rnd":
            reasons["normalize_curiosity"] = "rnd's error is always divided by its running deviation"
        return reasons

    def needs(self) -> Needs:
        """What the run has to provide. A subclass adds to its parent's, with `dataclasses.replace`."""
        return Needs(
            gamma=self.gamma,
            batch_size=self.batch_size,
            frames=self.frame_stack,
            sequence_steps=self.sequence_steps if self.memory else None,
            clip_reward=self.clip_reward,
        )

    @property
    def set_options(self) -> SetOptions:
        return SetOptions(self.attention, self.entity_size, self.entity_rounds)

    def numbers_in_loss(self) -> int:
        """About how many an update holds for each sample, beyond one pass through its networks."""
        return 0

    def schedules(self) -> dict[str, Schedule]:
        idle = self.inapplicable()
        return {name: each for name, each in self.as_dict().items() if isinstance(each, Schedule) and name not in idle}


class RolloutSettings(AgentSettings):
    """For agents that learn from fresh experience: `learn` is called after each rollout."""

    rollout_steps: Count = 128  # Steps of each environment between two rounds of learning.

    def needs(self) -> Needs:
        rollout = RolloutNeeds(steps=self.rollout_steps, epochs=getattr(self, "epochs", 1))
        return replace(super().needs(), rollout=rollout)


class GaussianSettings(AgentSettings):
    """For agents that draw continuous actions from a Gaussian, which are then clipped to their bounds."""

    greedy_allows_for_clipping: bool = True  # Act greedily by the mean of the clipped samples, not the Gaussian's.


class WholeRolloutSettings(RolloutSettings):
    """For agents that take one step on each rollout."""

    def inapplicable(self) -> dict[str, str]:
        return super().inapplicable() | {"batch_size": "each update takes all of num_envs x rollout_steps"}

    def needs(self) -> Needs:
        return replace(super().needs(), rollout=RolloutNeeds(steps=self.rollout_steps, epochs=None))


class ReplaySettings(AgentSettings):
    """For agents that learn from stored experience: `learn` is called every `update_every_steps`."""

    replay_capacity: Count | None = None  # Observations kept. None: a million, or as many as fit in 2 GB.
    warmup_steps: CountOrZero = 1_000  # Do not learn for this long.
    random_steps: CountOrZero | Literal["all"] | None = None  # Steps of random actions. None: warmup_steps.
    update_every_steps: Count = 1  # Steps between two rounds of learning.
    update_every_episodes: Count | None = None  # Count episodes between two rounds, instead of steps.
    updates_per_round: Count = 1  # Updates in each round.
    burn_in_steps: Annotated[int, Within(0, 256)] = 4  # Steps that refresh the memory before each sequence.
    n_step: NStep = 1  # Sum this many rewards before bootstrapping. A schedule's values are rounded.
    priority_exponent: Share = 0.0  # Prioritised replay: above 0, draw transitions by their error to this power.
    priority_offset: Positive = 0.01  # Added to each error of prioritised replay, so that all can be drawn.
    importance_exponent: Annotated[Schedule, Within(0, 1)] = Schedule("0.4:1")  # Prioritised replay's beta.
    replay_newest: CountOrZero = 0  # Each batch has this many of the newest transitions (combined replay).
    replay_episodes: Count | None = None  # Draw only from this many of the latest finished episodes.
    hindsight: Strategy | None = None  # Replay steps with a goal that their episode achieved later, or at its end.
    hindsight_share: Share = 0.8  # The share of each batch whose goals hindsight relabels.
    check_hindsight: bool = True  # With hindsight: refuse a compute_reward that contradicts the real rewards.

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.n_step, Schedule) and any(each % 1 for each in self.n_step.values):
            raise SettingError(f'n_step={self.n_step} is not valid: give a whole number, or two as in "5:1".')
        samples = max(1, self.batch_size // self.sequence_steps) if self.memory else self.batch_size
        if self.replay_newest > samples:
            raise SettingError(
                f"replay_newest={self.replay_newest} is more than the {samples} "
                f"{'sequences' if self.memory else 'transitions'} of a batch. Lower it, or raise batch_size."
            )

    @classmethod
    def defaults_with_data(cls) -> dict[str, Any]:
        return {"layer_norm": True}  # Or critics make up values for the actions that the data lack.

    def inapplicable(self) -> dict[str, str]:
        idle = () if self.priority_exponent else ("priority_offset", "importance_exponent")
        reasons = super().inapplicable() | dict.fromkeys(idle, "replay is uniform; add priority_exponent=0.5")
        if self.hindsight is None:
            reasons["hindsight_share"] = 'no goal is relabelled; add hindsight="future"'
        if self.update_every_episodes:
            reasons["update_every_steps"] = "update_every_episodes takes its place"
        if isinstance(self, RolloutSettings):
            reasons["update_every_episodes"] = "it learns after each rollout"
        return reasons

    @property
    def longest_n_step(self) -> int:
        return int(max(Schedule(str(self.n_step)).values))

    def needs(self) -> Needs:
        replay = ReplayNeeds(
            capacity=self.replay_capacity,
            warmup_steps=self.warmup_steps,
            every_steps=self.update_every_steps,
            every_episodes=self.update_every_episodes,
            updates=self.updates_per_round,
            window=self.longest_n_step,
            burn_in=self.burn_in_steps,
            priority_exponent=self.priority_exponent,
            priority_offset=self.priority_offset,
            newest=self.replay_newest,
            episodes=self.replay_episodes,
        )
        steps = self.warmup_steps if self.random_steps is None else self.random_steps
        random_steps, any_actions = math.inf if steps == "all" else steps, not isinstance(self, RolloutSettings)
        return replace(super().needs(), replay=replay, random_steps=random_steps, any_actions=any_actions)


Kind_co = TypeVar("Kind_co", covariant=True)


class _HasSettings(Protocol[Kind_co]):
    @property
    def Settings(self) -> type[Kind_co]: ...


class OwnSettings:
    """Only for type checkers and editors: `agent.settings` is of that agent's own `Settings`, with no annotation."""

    def __get__(self, agent: _HasSettings[Kind_co], owner: type) -> Kind_co:
        return agent.Settings()  # Jedi cannot solve the annotation, and reads this.

    def __set__(self, agent: object, value: AgentSettings) -> None: ...


def follow_schedules(settings: Any, replay: Replay) -> None:
    """Gives a replay the schedules in an agent's `settings`, which are tensors: on a CPU, for good."""
    n_step = settings.n_step.cpu() if isinstance(settings.n_step, Tensor) else None
    replay.follow(n_step, settings.importance_exponent.cpu() if replay.priorities else None)
