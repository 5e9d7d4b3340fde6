"""Categorical DQN (Bellemare et al. 2017): learns the probabilities of returns on a fixed grid."""

from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from torch import Tensor

from canter.agents.value.dqn import DQN
from canter.core.errors import SettingError, warn
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.settings import Within
from canter.experience.experience import Experience
from canter.maths.distributional import project, select_row
from canter.nets.values import CategoricalNetwork


class C51(DQN):
    """Categorical distributional Q-learning, for discrete actions."""

    class Settings(DQN.Settings):
        atoms: Annotated[int, Within(2, 4096)] = 51  # How many returns the grid has.
        support: tuple[float, float] = (-10.0, 10.0)  # Its ends. With normalize_reward, returns lie within these.
        loss: Literal["cross-entropy"] = "cross-entropy"  # type: ignore[assignment]  # The only one.

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.support[0] >= self.support[1]:
                raise SettingError(f"support={self.support} is empty: give the lowest return, then the highest.")

    settings: Settings
    q: CategoricalNetwork
    _has_warned = False

    def make_network(self) -> CategoricalNetwork:
        body, atoms = self.make_body(linear=self.linear), torch.linspace(*self.settings.support, self.settings.atoms)
        head = self.make_head(body.features, self.spaces.combinations * len(atoms))
        return CategoricalNetwork(body, head, self.spaces, atoms)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        yield from super().learn(experience)
        if not self._has_warned:
            self._warn_if_returns_leave_support(*experience.return_range)

    def target(self, batch: Batch) -> Tensor:
        """The best next action's distribution, shifted, shrunk and put back on the grid. [..., N]."""
        best = (self.q if self.settings.double else self.q_target)(batch.next_obs).argmax(-1)
        probabilities = select_row(self.q_target.network.logits(batch.next_obs), best).softmax(-1)
        returns = batch.reward[..., None] + batch.discount[..., None] * self.q.atoms
        return project(returns, probabilities, *self.settings.support)

    def critic_loss(self, batch: Batch, random: Random) -> tuple[Tensor, Tensor]:
        """The cross-entropy. The priority is the KL divergence, which unlike it can reach zero."""
        with torch.no_grad():
            target = self.target(batch)
        loss = -(target * select_row(self.q.logits(batch.obs), batch.action).log_softmax(-1)).sum(-1)
        return loss, loss + (target * target.clamp(min=1e-30).log()).sum(-1)

    def _warn_if_returns_leave_support(self, lowest: float, highest: float) -> None:
        low, high = self.settings.support
        margin = (high - low) / 4
        if lowest < low - margin or highest > high + margin:
            self._has_warned = True
            or_scale = "" if self.settings.normalize_reward else ", or set normalize_reward=True"
            warn(
                f"Discounted returns lie well outside support={self.settings.support}, so the best and worst cannot "
                f"be told apart. Widen support{or_scale}."
            )
