"""Reverse TD with quantiles (Zhang, Veeriah and Whiteson 2020): what is collected on the way to a state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike
from torch import Tensor, nn

from canter.agents.settings import Rate
from canter.core.arrays import Array
from canter.core.errors import DataError, SettingError
from canter.core.marks import tensor_only
from canter.core.records import Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, CountOrZero, Positive, Within
from canter.core.spaces import Leaf
from canter.data.log import Log, per_row
from canter.data.reading import read_log
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField
from canter.envs.options import EnvOptions
from canter.linear.learners.reverse import AnomalyScore
from canter.maths.returns import midpoints, quantile_loss
from canter.nets.layers import orthogonal
from canter.nets.target import Target
from canter.offline.fitting import BootstrapSettings, Model, fit
from canter.offline.transitions import Table, TableRows, as_obs, chunks, joined

Gamma = float | Callable[[Any], ArrayLike]


@dataclass(frozen=True, kw_only=True)
class Step:
    obs: Obs
    reward: Tensor
    discount: Tensor  # Of the state that is left: the factor on all that was collected before it.
    next_obs: Obs
    weight: Tensor


class ReverseQuantiles(Model):
    """Learns the quantiles at the state entered, toward r + gamma(s) times a target network's at the state left.

    Rewards keep their units, and the Huber loss is quadratic within one unit, which biases the quantiles. `huber=False`
    avoids that, and suits small rewards.
    """

    class Settings(BootstrapSettings):
        updates: Count = 50_000
        batch_size: int = 128
        lr: Rate = Schedule("5e-3:0")
        layer_norm: bool = False
        max_grad_norm: Positive | None = 0.5
        target_every_updates: Count = 200
        quantiles: Annotated[int, Within(1, 1024)] = 20  # How many describe each state's reverse return.
        huber: bool = True  # Smooth the loss within one unit of reward. That biases the quantiles.
        seed: CountOrZero = 0

    settings: Settings
    fractions: Tensor

    def __init__(self, leaves: Sequence[Leaf], settings: Settings) -> None:
        super().__init__(leaves, settings)
        body = self.make_body()
        self.q = nn.Sequential(body, orthogonal(nn.Linear(body.features, settings.quantiles), gain=1e-3))
        self.q_target, self.optimizer = Target(self.q), self.make_optimizer(self.q)
        self.register_buffer("fractions", midpoints(settings.quantiles))

    @tensor_only
    def update(self, sample: Step) -> Tensor:
        with torch.no_grad():
            target = sample.reward[:, None] + sample.discount[:, None] * self.q_target(sample.obs)
        error = quantile_loss(self.q(sample.next_obs), self.fractions, target, self.settings.huber)
        loss = (sample.weight * error).mean() / len(self.fractions)
        self.optimizer.step(loss)
        return loss


class ReverseValues:
    """The distribution of the reverse return G' = reward + gamma(obs) G, which is 0 at an episode's start."""

    def __init__(self, model: ReverseQuantiles, codec: Codec, gamma: Gamma) -> None:
        self._model, self._codec, self._gamma = model, codec, gamma

    def quantiles(self, obs: Any) -> Array:
        """The quantiles of the reverse return on entering this observation. Their mean is its reverse value."""
        row = {name: leaf[None] for name, leaf in self._codec.encode(obs).items()}
        return np.asarray(self._quantiles(row)[0])

    def anomaly_scores(self, data: Any, *, width: float = 1.0, sigma: float = 1.0) -> Array:
        """For each transition of whole episodes, the chance of a reverse return further than `width` from its own.

        Each quantile counts as a normal distribution of deviation `sigma`. Both are in units of reward. The scores are
        in the order of the data's rows.
        """
        score, log = AnomalyScore(width=width, sigma=sigma), read_log(data)
        _, next_obs, discount, used = _steps(log, self._codec.fields, self._gamma, in_order=True)
        collected, so_far = np.zeros(len(log)), 0.0
        for row, (reward, factor) in enumerate(zip(log.reward.tolist(), discount.tolist(), strict=True)):
            collected[row] = so_far = reward + factor * so_far
        return np.where(used, score(collected - self._quantiles(next_obs).T), np.nan)[log.given_order]

    def _quantiles(self, table: Table) -> Array:
        return self._model.outputs(self._model.q, map(as_obs, chunks(table)))


def reverse_values(
    data: Any,
    observation_space: Space[Any] | None = None,
    *,
    gamma: Gamma = 0.999,
    weight: ArrayLike | None = None,
    **settings: Any,
) -> ReverseValues:
    """Learns the distribution of the reverse return, by reverse TD with quantiles.

    `data` is as for `estimate`. Columns, unlike a Minari dataset, need their `observation_space`.
    `gamma` is a number, or a function from the column of observations (a dict of them by leaf, if they are nested)
    to one number for each. `weight` is each transition's density ratio, in the order of the data's rows, for another
    policy than the logged one. That is the ratio of the actions' probabilities only if both visit states alike.
    Otherwise take `estimate(..., rate=True, methods="gen-dice").ratios["gen-dice"].mean(0)`.
    """
    fit_settings, log = ReverseQuantiles.Settings(**settings), read_log(data)
    space = log.observation_space if observation_space is None else observation_space
    if not isinstance(space, Space):
        raise SettingError("Columns do not say what their observations are: give their Gymnasium observation_space.")
    codec = Codec.from_spaces(space, Discrete(1), EnvOptions(masks=False), masked=False)  # Actions play no part.
    obs, next_obs, discount, used = _steps(log, codec.fields, gamma, in_order=False)
    weights = np.ones(len(log)) if weight is None else per_row(weight, "weight", len(log))[log.given_order.argsort()]
    if not 0 <= weights.min() <= weights.max() < np.inf or not weights.any():
        raise DataError(
            "weight must be a density ratio: never negative, and not 0 everywhere. Clip a learned one at 0."
        )
    steps = {"reward": log.reward, "discount": discount, "weight": weights * used}

    def samples(size: int, generator: np.random.Generator) -> Iterator[Step]:
        scalars = TableRows({name: column.astype(np.float32) for name, column in steps.items()}, size)
        left, entered = TableRows(obs, size), TableRows(next_obs, size)
        sample = Step(obs=as_obs(left.arrays), next_obs=as_obs(entered.arrays), **scalars.tensors)
        while True:
            row = generator.integers(len(log), size=size)
            for each in (scalars, left, entered):
                each.fill(row)
            yield sample

    model, is_finite = fit(
        lambda: ReverseQuantiles(codec.spaces.leaves, fit_settings),
        fit_settings,
        joined(obs, next_obs),
        samples,
        fit_settings.seed,
    )
    if not is_finite:
        raise SettingError("Reverse TD diverged, so its quantiles would mean nothing. Lower lr, or gamma.")
    return ReverseValues(model, codec, gamma)


def _steps(log: Log, fields: Sequence[ObsField], gamma: Gamma, *, in_order: bool) -> tuple[Table, Table, Array, Array]:
    """Observations, successors, each observation's discount (0 at a start), and which successors are true ones."""
    obs, next_obs = log.leaves("obs", fields), log.leaves("next_obs", fields)
    given = gamma(obs if fields[0].path else obs["obs"]) if callable(gamma) else np.full(len(log), gamma)
    discount = per_row(given, "gamma", len(log))
    if not 0 <= discount.min() <= discount.max() <= 1:
        raise SettingError("gamma is not a discount: it must be at least 0 and at most 1, at every observation.")
    first = log.episode_starts(obs, next_obs, in_order=in_order)
    return obs, next_obs, discount * ~first, log.true_successors(obs, next_obs)
