"""The settings and base classes of the models that learn from logs, and the loop that fits them.

A fit has no folder, logs or checkpoints, so it does not use the loop of a run.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from canter.accel.cpu.program import TraceCache
from canter.accel.engine import Engine, EngineChoices
from canter.agents.settings import Rate, Width
from canter.core.arrays import Array
from canter.core.marks import tensor_only
from canter.core.records import Obs
from canter.core.schedule import Schedule
from canter.core.seeds import derive_generator
from canter.core.settings import Count, Positive, Settings, Within
from canter.core.spaces import Leaf
from canter.maths.losses import one_hot
from canter.nets.body import Body
from canter.nets.heads import ValueNetwork
from canter.nets.layers import Activation, evaluating, orthogonal
from canter.nets.optimizers import OPTIMIZERS, Optimizer, OptimizerName
from canter.nets.statistics import ObsStatistics
from canter.nets.target import Target
from canter.offline.transitions import EstimatorData, Sample, Table

_WORTH_COMPILING = 1_000  # Updates.
_CHECK_EVERY_UPDATES = 100


class FitSettings(Settings):
    updates: Count = 10_000  # Gradient steps of each fit.
    batch_size: Annotated[int, Within(2, 2**22)] = 256  # Transitions in one update.
    lr: Rate = Schedule("1e-3:0")  # The learning rate. A schedule runs over the updates.
    optimizer: OptimizerName = "adam"  # How gradients move the weights.
    max_grad_norm: Positive | None = None  # Longer gradients are shortened to this length.
    hidden: tuple[Width, ...] = (64, 64)  # The widths of the hidden layers.
    activation: Activation = "relu"  # What follows each hidden layer.
    layer_norm: bool = False  # Normalise each hidden layer before its activation.
    threads: Annotated[int, Within(1, 1024)] = 1  # More help only with images or wide networks.
    compile: Literal["auto", "on", "off"] = "auto"  # auto compiles unless a fit is too short to repay it.

    def refreshes_targets_after(self, update: int) -> bool:
        return True


class BootstrapSettings(FitSettings):
    layer_norm: bool = True
    target_every_updates: Count = 25  # Updates between two refreshes of the copy that is bootstrapped from.

    def refreshes_targets_after(self, update: int) -> bool:
        return update % self.target_every_updates == 0


class MinimaxSettings(FitSettings):
    updates: Count = 5_000
    optimizer: OptimizerName = "rmsprop"


class Scalar(nn.Module):
    """A learned number, called like a network."""

    def __init__(self) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return self.value


class _PointingBody(Body):
    """Shows a pointer's action as a flag on the entity that it picks, since pooling would lose which row that is."""

    def __init__(
        self, leaves: Sequence[Leaf], points_to: str, hidden: Sequence[int], activation: Activation, layer_norm: bool
    ) -> None:
        *state, action = leaves
        chosen = Leaf(name=action.name, kind="binary", shape=action.sizes, dtype="uint8", of_set=points_to)
        super().__init__([*state, chosen], hidden=hidden, activation=activation, layer_norm=layer_norm, normalize=True)
        self.action = action

    def forward(self, obs: Obs) -> Tensor:
        name, (start,), (size,) = self.action.name, self.action.starts, self.action.sizes
        return super().forward(
            dataclasses.replace(obs, leaves=obs.leaves | {name: one_hot(obs.leaves[name] - start, size)})
        )


class Model(nn.Module):
    """Networks with an `update`. `fit` refreshes their `Target`s every `target_every_updates`."""

    Settings: TypeAlias = FitSettings
    lr: Tensor

    def __init__(self, leaves: Sequence[Leaf], settings: FitSettings) -> None:
        super().__init__()
        self.leaves, self.settings = leaves, settings
        self.register_buffer("lr", torch.zeros(()))

    def make_body(self) -> Body:
        hidden, activation, layer_norm = self.settings.hidden, self.settings.activation, self.settings.layer_norm
        body = Body(self.leaves, hidden=hidden, activation=activation, layer_norm=layer_norm, normalize=True)
        return body.init_orthogonal()

    def make_optimizer(self, *networks: nn.Module) -> Optimizer:
        weights = (weight for network in networks for weight in network.parameters())
        return OPTIMIZERS[self.settings.optimizer](weights, self.lr, max_grad_norm=self.settings.max_grad_norm)

    def update(self, sample: Any) -> Tensor:
        """One gradient step. Returns the loss."""
        raise NotImplementedError

    def outputs(self, network: Callable[[Obs], Tensor], inputs: Iterable[Obs]) -> Array:
        with evaluating(self):
            return torch.cat([network(each) for each in inputs]).double().numpy()


class Estimator(Model):
    """Learns a policy's reward per step: its reward rate, or 1 - gamma times its discounted return."""

    answers: ClassVar[tuple[Literal["return", "rate"], ...]]  # What it can estimate.

    def __init__(self, data: EstimatorData, settings: FitSettings) -> None:
        super().__init__(data.leaves, settings)
        self.gamma, self.points_to = data.gamma, data.points_to

    def make_body(self) -> Body:
        if not self.points_to:
            return super().make_body()
        settings = self.settings
        return _PointingBody(
            self.leaves, self.points_to, settings.hidden, settings.activation, settings.layer_norm
        ).init_orthogonal()

    @classmethod
    def settings_for(cls, gamma: float, given: Mapping[str, Any]) -> FitSettings:
        """What the user has given, and for the rest what suits this discount."""
        return cls.Settings(**given)

    def make_network(self, start: float = 0.0) -> nn.Module:
        """pair -> [B]. At first it gives nearly `start` everywhere."""
        network = ValueNetwork(self.make_body())
        nn.init.constant_(orthogonal(network.head, gain=1e-3).bias, start)
        return network

    def estimate(self, data: EstimatorData) -> float:
        raise NotImplementedError


class Minimax(Estimator):
    """An estimator in which some networks descend an objective while others ascend it, in simultaneous steps."""

    Settings: TypeAlias = MinimaxSettings

    def set_players(self, minimizers: Sequence[nn.Module], maximizers: Sequence[nn.Module]) -> None:
        self.descent, self.ascent = self.make_optimizer(*minimizers), self.make_optimizer(*maximizers)

    def objective(self, sample: Sample) -> Tensor:
        """[B]."""
        raise NotImplementedError

    @tensor_only
    def update(self, sample: Sample) -> Tensor:
        objective, descending = self.objective(sample).mean(), len(self.descent.weights)
        grads = torch.autograd.grad(objective, self.descent.weights + self.ascent.weights, materialize_grads=True)
        self.descent.apply(grads[:descending])
        self.ascent.apply([-grad for grad in grads[descending:]])
        return objective


Fitted = TypeVar("Fitted", bound=Model)


def fit(
    build: Callable[[], Fitted],
    settings: FitSettings,
    inputs: Table,
    samples: Callable[[int, np.random.Generator], Iterator[Any]],
    seed: int,
    traces: TraceCache | None = None,
) -> tuple[Fitted, bool]:
    """The model, standardised on `inputs` and fitted to `samples`; and whether its loss stayed finite.

    Fits that differ only in their seed are compiled once, if they are given the same `traces`.
    """
    compiled = settings.compile == "on" or (settings.compile == "auto" and settings.updates >= _WORTH_COMPILING)
    with Engine(EngineChoices("cpu", settings.threads, compiled), seed, traces):
        model = build()
        ObsStatistics(model.leaves).absorb(inputs, model.modules())
        targets = [module for module in model.modules() if isinstance(module, Target)]
        lr = model.lr.numpy()
        schedule: Schedule = vars(settings)["lr"]  # Type checkers take the attribute for a tensor, as in an agent.
        stream = samples(settings.batch_size, derive_generator(seed, "samples"))
        for count in range(1, settings.updates + 1):
            lr[()] = schedule.at(count - 1, settings.updates)
            loss = model.update(next(stream))
            if settings.refreshes_targets_after(count):
                for target in targets:
                    target.follow()
            if count % _CHECK_EVERY_UPDATES == 0 and not loss.isfinite():
                break
    return model, bool(loss.isfinite())
