"""The quantile option architecture (Zhang et al. 2019), on n-step quantile regression without replay.

An option acts on one window of the return's quantiles, from pessimistic to optimistic, and a second head learns
which window pays. With one option it is n-step QR-DQN.
"""

import dataclasses
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.imitation import MARGIN
from canter.agents.options import OptionTracker
from canter.agents.overrides import RowPerSample
from canter.agents.targets import mix_targets
from canter.agents.value.base import Epsilon
from canter.agents.value.nstep_dqn import NStepDQN
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Settings, Share, Within
from canter.core.spaces import Spaces
from canter.maths.cloning import margin_loss
from canter.maths.losses import select, select_row, td_error
from canter.maths.masks import epsilon_greedy
from canter.maths.returns import (
    PAIRWISE_TENSORS,
    lambda_return,
    midpoints,
    quantile_loss,
    value_on_arrival,
    window_means,
)
from canter.nets.body import Body
from canter.nets.values import QuantileNetwork


class QuotaSettings(Settings):
    quantiles: Annotated[int, Within(1, 4096)] = 20  # How many quantiles are learned for each action.
    options: Annotated[int, Within(1, 256)] = 5  # Windows of quantiles to choose among.
    option_ending: Share = 0.01  # The chance that an option ends at each step.
    option_epsilon: Epsilon = Schedule("1:0")  # The share of options that are chosen at random.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantiles % self.options:
            raise SettingError(
                f"options={self.options} cannot cut quantiles={self.quantiles} into equal windows. "
                f"Set quantiles to a multiple of it, such as {-(-self.quantiles // self.options) * self.options}."
            )

    def numbers_in_loss(self) -> int:
        return PAIRWISE_TENSORS * self.quantiles**2


class QuotaNetwork(QuantileNetwork):
    def __init__(self, body: Body, head: nn.Module, spaces: Spaces, options: int) -> None:
        super().__init__(body, head, spaces)
        self.option_head = nn.Linear(body.features, options)

    def quantiles_and_options(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Each action's quantiles [..., A, N], and each option's value [..., M]."""
        features, keys = self.encode(obs)
        return self.rows(features, keys), self.option_head(features)


class QUOTA(NStepDQN):
    """Learns how optimistic to be while exploring, for discrete actions."""

    class Settings(QuotaSettings, NStepDQN.Settings):
        pass

    q: QuotaNetwork

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.options = OptionTracker(settings.options)

    def make_network(self) -> QuotaNetwork:
        body = self.make_body()
        head = self.make_head(body.features, self.spaces.scores * self.settings.quantiles)
        return QuotaNetwork(body, head, self.spaces, self.settings.options)

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.options.carry_shapes()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        settings, (quantiles, option_q) = self.settings, self.q.quantiles_and_options(obs)
        fresh = option_q.argmax(-1) if greedy else epsilon_greedy(option_q, settings.option_epsilon, random)
        chosen = self.options.choose(obs, settings.option_ending, fresh, random, greedy)
        q = self.q.masked(select_row(window_means(quantiles, settings.options).transpose(-1, -2), chosen.action), obs)
        return dataclasses.replace(
            chosen, action=q.argmax(-1) if greedy else epsilon_greedy(q, settings.epsilon, random)
        )

    @tensor_only
    def target(self, batch: Batch) -> RowPerSample:
        """n-step returns: one for each quantile, and last the option's own. [T, N, quantiles + 1].

        The quantiles bootstrap from the action with the best mean, whichever option is active.
        """
        quantiles, option_q = self.q_target.network.quantiles_and_options(batch.next_obs)
        best = self.q.masked(quantiles.mean(-1), batch.next_obs).argmax(-1)
        on_arrival = value_on_arrival(option_q, self.settings.option_ending, batch.extras["option"])
        next_values = torch.cat([select_row(quantiles, best), on_arrival[..., None]], -1)
        reward, discount, continues = (
            each[..., None].expand_as(next_values) for each in (batch.reward, batch.discount, batch.continues)
        )
        return lambda_return(reward, discount, continues, next_values, trace=1.0)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        (quantiles, option_q), returns = self.q.quantiles_and_options(batch.obs), batch.extras["return_"]
        fractions = midpoints(self.settings.quantiles, quantiles.device)
        critic_loss = batch.mean(quantile_loss(select_row(quantiles, batch.action), fractions, returns[..., :-1]))
        option_loss = batch.mean(td_error(select(option_q, batch.extras["option"]), returns[..., -1]).square() / 2)
        self.optimizer.step(critic_loss + option_loss if self.settings.options > 1 else critic_loss)
        mix_targets(self.settings, self.q_target)
        return {"critic_loss": critic_loss, "option_loss": option_loss} | self.options.usage_metrics(batch)

    def imitation_loss(self, obs: Obs, action: Tensor, noise: float, random: Random) -> Tensor:
        """Every option is taught, since each acts on its own window and none on the mean."""
        windows = window_means(self.q.quantiles_and_options(obs)[0], self.settings.options).unbind(-1)
        return torch.stack([margin_loss(self.q.masked(q, obs), action, MARGIN) for q in windows]).mean(0)

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return super().inspect(obs) | {"option_q": self.q.quantiles_and_options(obs)[1]}
