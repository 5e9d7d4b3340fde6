"""DisPPO, in which the weight that discounting takes from a step trains a second head, which never acts.

The hidden layers then learn from every step, as PPO's do, while the head that acts has the discounted objective.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from canter.agents.discounting.dis_ppo import DisPPO
from canter.core.records import Batch, Metrics
from canter.experience.experience import Experience
from canter.maths.losses import clipped_surrogate
from canter.nets.body import Body
from canter.nets.heads import PolicyNetwork


class AuxPPO(DisPPO):
    """DisPPO with an auxiliary task, for any actions."""

    def make_actor(self, body: Body) -> PolicyNetwork:
        actor = super().make_actor(body)
        actor.add_module("auxiliary", super().make_actor(body))  # Within the actor, so that its optimiser has both.
        return actor

    @property
    def auxiliary(self) -> nn.Module:
        return self.actor.get_submodule("auxiliary")

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        self.copy_head()
        yield from super().learn(experience)

    def copy_head(self) -> None:
        """Starts the auxiliary head as the one that acted, whose stored probabilities its ratio divides by."""
        main = self.actor.state_dict()
        self.auxiliary.load_state_dict({name: main[name] for name in self.auxiliary.state_dict()})

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Tensor:
        auxiliary_log_ratio = self.auxiliary(batch.obs).log_prob(batch.action) - batch.extras["log_prob"]
        objective = clipped_surrogate(auxiliary_log_ratio, batch.extras["advantage"], self.settings.clip)
        return super().actor_loss(batch, log_ratio) - batch.mean((1 - self.time_weight(batch)) * objective)
