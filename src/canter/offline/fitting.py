"""What the models that learn from logs have in common: their transitions, their settings and their base classes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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

Table: TypeAlias = dict[str, Array]  # Arrays with equally many rows, by leaf.

_CHUNK_VALUES, _CHUNK_ROWS = 2**22, 4096  # At most this much goes through a network at once.


@dataclass(frozen=True, kw_only=True)
class Sample:
    """B transitions, drawn independently. A pair is a state with an action, as one input of a network."""

    pair: Obs  # (s, a), as logged.
    reward: Tensor
    discount: Tensor  # gamma, or 0 after a termination. For a reward rate it is always 1.
    next_pair: Obs  # (s', a'), with a' from the policy.
    start_pair: Obs  # (s0, a0): an episode's first state and the policy's action, drawn apart from the rest.


@dataclass(frozen=True, kw_only=True)
class EstimatorData:
    """N transitions and S starts. At gamma = 1 the question is the reward rate, and terminations lead to a start."""

    leaves: tuple[Leaf, ...]  # Of a pair.
    gamma: float
    state: Table  # [N, ...]
    action: Table  # [N, ...]
    reward: Array  # [N]
    terminated: Array  # [N]
    query_state: Table  # [N + S, ...]: where the policy was asked: each transition's successor, then the starts.
    policy_action: Table  # [N + S, K, ...]: K draws of the policy's action at each of those.
    used: Array | None = None  # Which of a log's rows these are, if they come from one.
    follower: Array | None = None  # [N + S]: the logged transition that leaves from each of `query_state`, or -1.
    points_to: str = ""  # The set of which the action, which is the last leaf, picks an entity.

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def discount(self) -> Array:
        return np.where(self.terminated & (self.gamma < 1), 0, self.gamma)

    @property
    def duration(self) -> Array:
        """The discounted time that a transition stands for: 1, plus all the rewardless future after a termination."""
        return (1 - self.discount) / (1 - self.gamma) if self.gamma < 1 else np.ones(len(self))

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest logged reward per step, which bound that of any policy."""
        per_step = self.reward / self.duration
        return float(per_step.min()), float(per_step.max())

    @property
    def starts(self) -> int:
        return len(next(iter(self.query_state.values()))) - len(self)

    @property
    def draws(self) -> int:
        return int(next(iter(self.policy_action.values())).shape[1])

    def standardized(self) -> tuple["EstimatorData", float, float]:
        """These transitions with rewards of mean 0 and deviation 1, and the mean per step and deviation removed."""
        mean = float(self.reward.mean() / self.duration.mean())
        excess = self.reward - mean * self.duration
        unit = float(excess.std())
        return dataclasses.replace(self, reward=excess / (unit or 1)), mean, unit

    def by_logged_row(self, values: Array) -> Array:
        """Values [N] in the places of their rows in the log, with 0 for those that were left out."""
        if self.used is None:
            return values
        placed = np.zeros(len(self.used), values.dtype)
        placed[self.used] = values
        return placed

    def pairs(self) -> Iterator[Obs]:
        """All logged pairs in order, some at a time."""
        return map(as_obs, chunks(self.state | self.action))

    def start_pairs(self) -> Iterator[Obs]:
        """Every start with every draw of the policy's action."""
        states = rows_of(self.query_state, slice(len(self), None))
        for draw in range(self.draws):
            yield from map(as_obs, chunks(states | rows_of(self.policy_action, np.s_[len(self) :, draw])))

    def samples(self, size: int, generator: np.random.Generator) -> Iterator[Sample]:
        """Endless random batches. Each is the same object, refilled in place."""
        count, starts, draws = len(self), self.starts, self.draws
        steps = {"reward": self.reward, "discount": self.discount}
        scalars = TableRows({name: column.astype(np.float32) for name, column in steps.items()}, size)
        logged = TableRows(self.state | self.action, size)
        chosen = {name: column.reshape(-1, *column.shape[2:]) for name, column in self.policy_action.items()}
        next_and_start = [(TableRows(self.query_state, size), TableRows(chosen, size)) for _ in range(2)]
        next_pair, start_pair = (as_obs(state.arrays | action.arrays) for state, action in next_and_start)
        sample = Sample(pair=as_obs(logged.arrays), next_pair=next_pair, start_pair=start_pair, **scalars.tensors)
        restarts = self.terminated & (self.gamma == 1)
        while True:
            row = generator.integers(count, size=size)
            restart, start = count + generator.integers(starts, size=(2, size))
            scalars.fill(row)
            logged.fill(row)
            for (state, action), place in zip(
                next_and_start, (np.where(restarts[row], restart, row), start), strict=True
            ):
                state.fill(place)
                action.fill(place if draws == 1 else place * draws + generator.integers(draws, size=size))
            yield sample


class TableRows:
    """Fixed buffers for `size` rows of a table, which compiled code reads in place."""

    def __init__(self, table: Table, size: int) -> None:
        self._table = table
        self.arrays = {name: np.zeros((size, *column.shape[1:]), column.dtype) for name, column in table.items()}
        self.tensors = {name: torch.from_numpy(rows) for name, rows in self.arrays.items()}

    def fill(self, rows: Array) -> None:
        for name, array in self.arrays.items():
            self._table[name].take(rows, 0, array, "clip")  # Any mode but the default writes without a buffer between.


def as_obs(table: Table) -> Obs:
    return Obs(leaves={name: torch.from_numpy(rows)[:, None] for name, rows in table.items()})


def rows_of(table: Table, index: Any) -> Table:
    return {name: column[index] for name, column in table.items()}


def joined(*tables: Table) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def chunks(table: Table) -> Iterator[Table]:
    """The table in pieces that fit through a network. They are copies, since PyTorch warns of read-only arrays."""
    columns = list(table.values())
    size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // sum(column[0].size for column in columns)))
    for start in range(0, len(columns[0]), size):
        yield {name: column[start : start + size].copy() for name, column in table.items()}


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
