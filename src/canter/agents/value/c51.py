"""Categorical DQN (Bellemare et al. 2017), which learns the probabilities of returns on a fixed grid, and Rainbow."""

from collections.abc import Iterator
from typing import Annotated, Literal

import torch

from canter.agents.overrides import PerSample, RowPerSample
from canter.agents.settings import AgentSettings, NStep
from canter.agents.value.dqn import DQN
from canter.core.errors import SettingError, warn
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.settings import Within
from canter.experience.experience import Experience
from canter.maths.losses import select_row
from canter.maths.returns import cross_entropy, project
from canter.nets.values import CategoricalNetwork


class SupportSettings(AgentSettings):
    """For agents whose critic learns the probabilities of returns on a fixed grid."""

    atoms: Annotated[int, Within(2, 4096)] = 51  # How many possible returns the distribution has.
    support: tuple[float, float] = (-10.0, 10.0)  # The lowest and the highest atom, in scaled rewards.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.support[0] >= self.support[1]:
            raise SettingError(f"support={self.support} is empty: give the lowest return, then the highest.")


def warn_if_returns_leave_support(settings: SupportSettings, experience: Experience) -> bool:
    """Returns whether it warned, so that an agent can warn only once."""
    (low, high), (lowest, highest) = settings.support, experience.return_range
    margin = (high - low) / 4
    if low - margin <= lowest and highest <= high + margin:
        return False
    or_scale = "" if settings.normalize_reward else ", or set normalize_reward=True"
    warn(
        f"Discounted returns lie well outside support={settings.support}, so the best and worst cannot "
        f"be told apart. Widen support{or_scale}."
    )
    return True


class C51(DQN):
    """Categorical distributional Q-learning, for discrete actions."""

    class Settings(DQN.Settings, SupportSettings):
        loss: Literal["cross-entropy"] = "cross-entropy"  # type: ignore[assignment]  # The only one.

        def __post_init__(self) -> None:
            if self.munchausen:
                raise SettingError("munchausen cannot apply to a categorical target. Use dqn, qr-dqn or iqn.")
            super().__post_init__()

    q: CategoricalNetwork
    _has_warned = False

    def make_network(self) -> CategoricalNetwork:
        body, atoms = self.make_body(linear=self.linear), torch.linspace(*self.settings.support, self.settings.atoms)
        head = self.make_head(body.features, self.spaces.scores * len(atoms))
        return CategoricalNetwork(body, head, self.spaces, atoms)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        yield from super().learn(experience)
        self._has_warned = self._has_warned or warn_if_returns_leave_support(self.settings, experience)

    def target(self, batch: Batch) -> RowPerSample:
        """The best next action's distribution, shifted, shrunk and put back on the grid. [..., N]."""
        best = (self.q if self.settings.double else self.q_target)(batch.next_obs).argmax(-1)
        probabilities = select_row(self.q_target.network.logits(batch.next_obs), best).softmax(-1)
        returns = batch.reward[..., None] + batch.discount[..., None] * self.q.atoms
        return project(returns, probabilities, *self.settings.support)

    def critic_loss(self, batch: Batch, random: Random) -> tuple[PerSample, PerSample]:
        """The cross-entropy, and as the priority the KL divergence."""
        with torch.no_grad():
            target = self.target(batch)
        return cross_entropy(select_row(self.q.logits(batch.obs), batch.action), target)


class Rainbow(C51):
    """C51 with five independent improvements switched on (Hessel et al. 2018)."""

    class Settings(C51.Settings):
        double: bool = True
        dueling: bool = True
        noisy: bool = True
        n_step: NStep = 3
        priority_exponent: float = 0.5
