"""What every algorithm derives from.

`act` and the updates are tensor-only, so the same code is compiled, checkpointed, cloned and exported. `learn` is plain
Python that says in what order they happen. A built-in agent's whole state is its `state_dict`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import torch
from torch import Tensor, nn

from canter.agents.imitation import usual_imitation_loss
from canter.agents.resetting import reset_parts
from canter.agents.settings import AgentSettings, OwnSettings
from canter.core.errors import SettingError
from canter.core.marks import is_tensor_only, tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.nets.actions import Takes
from canter.nets.body import Body
from canter.nets.layers import Linear
from canter.nets.optimizers import OPTIMIZERS, Optimizer, Parameters
from canter.nets.statistics import ObsStatistics, RewardScale
from canter.nets.torch_optimizers import TorchOptimizer
from canter.state.copying import independent_copy
from canter.state.tracked import tracked
from canter.state.unregistered import convert_unregistered, set_unregistered_modes


class Agent(nn.Module):
    """A module that acts and learns. A subclass builds its networks, and writes `act` and `learn`."""

    Settings: TypeAlias = AgentSettings  # The class of its settings. A subclass derives its own from its parent's.
    sees: ClassVar[Literal["discrete", "any"]] = "any"  # The observations that it takes.
    takes: ClassVar[Takes] = "any"  # The actions that it takes: "discrete", "continuous" or "any".
    squashes_actions: ClassVar[bool] = False  # Continuous actions need bounds, as they always do with "continuous".
    values_actions: ClassVar[bool] = False  # It scores every combination of choices, as "discrete" ones always do.
    counts_time: ClassVar[bool] = False  # In training, `obs.carry["time"]` then counts an episode's decisions from 0.
    if TYPE_CHECKING:
        settings = OwnSettings()  # Their values. Each `canter.Schedule` is a 0-d tensor that holds its current one.
    given_settings: AgentSettings  # As they were given, with their schedules.
    spaces: Spaces  # What it sees and may do.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An override of a tensor-only method is one too, whether or not its author marked it.
        for name, method in list(vars(cls).items()):
            inherited = (getattr(parent, name, None) for parent in cls.__bases__)
            if not is_tensor_only(method) and any(map(is_tensor_only, inherited)):
                setattr(cls, name, tensor_only(method))

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.spaces, self.given_settings = spaces, settings
        self.schedules = settings.schedules()
        # In `self.settings`, each schedule is replaced by a tensor that the loop keeps at its current value.
        self.settings, self.scheduled = copy.copy(settings), nn.Module()
        for name, schedule in self.schedules.items():
            # Unlike a buffer, a parameter keeps its identity when the agent changes device.
            vars(self.settings)[name] = now = nn.Parameter(torch.tensor(schedule.start), requires_grad=False)
            self.scheduled.register_parameter(f"{name}_now", now)
        # Networks scale an image by its bounds, and standardise one that has none.
        standardises_images = settings.normalize_obs and settings.normalize_pixels
        self.input_spaces = spaces.without_image_bounds() if standardises_images else spaces
        self.obs_statistics = ObsStatistics(self.input_spaces.leaves if settings.normalize_obs else ())
        self.reward_scale = RewardScale()
        self._bodies_made = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.optim.Optimizer) and not isinstance(value, nn.Module):
            value = TorchOptimizer(value, self.settings.max_grad_norm)
        super().__setattr__(name, value)

    # What an algorithm defines.

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        """Actions for N streams: exploring, or if `greedy` the best known. Tensor-only, and needs no mark."""
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, random, greedy).")

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        """One round of learning, in plain Python: calls tensor-only methods and yields each update's metrics.

        A metric named `priority`, with one error for each sample, goes to the replay instead of the log.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn(experience).")

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """What `act` hands on from one step of a stream to the next. Each episode starts with zeros."""
        return {}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        """What lies behind the choice of action, for `Policy.inspect`."""
        return {}

    def value(self, obs: Obs) -> Tensor | None:
        """The estimated discounted return, in the units of a batch's rewards; None without an estimate."""
        return None

    def imitation_loss(self, obs: Obs, action: Tensor, noise: float, random: Random) -> Tensor:
        """For each sample, how far it is from taking a teacher's `action`, and exploring by `noise` around that."""
        return usual_imitation_loss(self, obs, action, noise, random)

    def idle_settings(self) -> dict[str, str]:
        """The settings that its spaces or networks leave without effect, and why. Changing one gets a warning."""
        return {}

    def gaussian_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Of each actor whose means are linear: its last weights, with the outputs last, its biases and its `log_std`.

        With them, `init_from` can carry a policy over to other bounds of its actions.
        """
        return []

    # The parts that algorithms are made of. Override one to change it.

    def make_body(
        self, hidden: Sequence[int] | None = None, *, critic: bool = False, linear: Linear = nn.Linear
    ) -> Body:
        """A new network from observations to features. A critic's also sees the `critic_only` keys."""
        settings, key = self.settings, f"state{self._bodies_made}"
        self._bodies_made += 1
        return Body(
            self.input_spaces.leaves if critic else self.input_spaces.policy_leaves,
            hidden=settings.hidden if hidden is None else hidden,
            activation=settings.activation,
            linear=linear,
            layer_norm=settings.layer_norm,
            encoder=settings.encoder,
            vision=settings.vision,
            frames=settings.frame_stack,
            normalize=settings.normalize_obs,
            clip=settings.clip_obs,
            memory=settings.memory,
            memory_size=settings.memory_size,
            remembers_raw=settings.remember_raw_obs,
            key=key,
            critic=critic,
            sets=settings.set_options,
            points_to=self.spaces.points_to,
        )

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """The last layer of the network that acts. [..., features] -> [..., outputs]."""
        return nn.Linear(features, outputs)

    def sample(self, experience: Experience) -> Batch:
        """The next batch from the replay."""
        return experience.replay.sample(self.settings.batch_size)

    def make_optimizer(self, parameters: Parameters, lr: Tensor) -> Optimizer:
        """The optimiser that the settings describe, for these weights.

        An override may return a `torch.optim` optimiser: it is adapted when stored on the agent. Or it may hand this
        method groups, as dicts of `params` and any of `lr`, `lr_scale` (a factor on the rate) and `weight_decay`.
        """
        settings = self.settings
        return OPTIMIZERS[settings.optimizer](
            parameters, lr, eps=settings.optimizer_eps, max_grad_norm=settings.max_grad_norm
        )

    def with_names(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        """These weights by their names in the agent, such as `q.head.bias`, for `make_optimizer` to group."""
        names: dict[Tensor, str] = {weight: name for name, weight in self.named_parameters()}
        try:
            return {names[weight]: weight for weight in parameters}
        except KeyError:
            raise SettingError(
                "A weight has no name, since the agent does not hold it. Assign its network to an attribute before "
                "you make its optimiser, and keep layers in an nn.ModuleList instead of a plain list."
            ) from None

    def reset_weights(self, *parts: nn.Module | Tensor, random: Random, keep: float = 0.0) -> None:
        """Gives these networks, layers or parameters new initial weights; without any, all that are trained.

        Targets get the same weights, and optimisers forget them. Normalisers and frozen weights stay. With `keep`, that
        share of the old weights is mixed in. Call it in `learn`. It works in place, so compiled code goes on.
        """
        reset_parts(self, lambda: type(self)(self.spaces, self.given_settings), parts or (self,), random, keep)

    def clone(self) -> Self:
        """An equal and independent agent, whose optimisers train its own weights."""
        twin = independent_copy(self)
        tracked(twin, like=self)
        return twin

    def train(self, mode: bool = True) -> Self:
        """What `eval` calls. It also reaches the layers that PyTorch does not know of."""
        set_unregistered_modes(self, mode)
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cpu` and the like call. It also moves the tensors that PyTorch does not know of."""
        convert_unregistered(self, fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
