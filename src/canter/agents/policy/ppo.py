"""Proximal policy optimisation (Schulman et al. 2017), with separate networks for actor and critic."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from canter.agents.agent import Agent
from canter.agents.settings import Rate, RolloutSettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, NonNegative, Positive, Share
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import approximate_kl, clipped_surrogate, standardize, td_error
from canter.maths.returns import generalized_advantage
from canter.nets.heads import PolicyNetwork, ValueNetwork
from canter.nets.layers import Activation, evaluating
from canter.nets.optimizers import Adam, Optimizer


class PPO(Agent):
    """Proximal policy optimisation, for any actions."""

    class Settings(RolloutSettings):
        num_envs: int = 8
        lr: Rate = Schedule("1e-3:0")
        activation: Activation = "tanh"
        max_grad_norm: Positive | None = 0.5
        epochs: Count = 10  # Passes over each rollout.
        gae_lambda: Share = 0.95  # From one-step errors at 0 to whole returns at 1.
        clip: Rate = Schedule(0.2)  # How far from 1 the ratio of new to old probability is rewarded.
        entropy_weight: Rate = Schedule(0.0)  # The weight of the entropy bonus.
        value_weight: NonNegative = 0.5  # The weight of half the critic's squared error.
        normalize_advantage: bool = True  # Standardise advantages within each batch.
        initial_log_std: float = 0.0  # Of continuous actions, whose bounds count as -1 and 1.

    settings: Settings

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.actor = PolicyNetwork(self.make_body().init_orthogonal(), spaces, settings.initial_log_std)
        self.critic = ValueNetwork(self.make_body(critic=True).init_orthogonal())
        self.optimizer = self.make_optimizer([*self.actor.parameters(), *self.critic.parameters()])

    def make_optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        return Adam(parameters, self.settings.lr, eps=1e-5, max_grad_norm=self.settings.max_grad_norm)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        if greedy:
            return Decision(policy.mode())
        action = policy.sample(random)
        return Decision(action, extras={"log_prob": policy.log_prob(action)})

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        rollout = experience.rollout
        advantage, return_ = self.target(rollout.batch)
        for _ in range(self.settings.epochs):
            for batch in rollout.minibatches(self.settings.batch_size, advantage=advantage, return_=return_):
                yield self.update(batch, experience.random)

    @tensor_only
    def target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The advantages of a whole rollout, and the returns that the critic is to predict. Both [T, N]."""
        with evaluating(self):
            value, next_value = self.critic(batch.obs), self.critic(batch.next_obs)
        advantage = generalized_advantage(
            batch.reward, batch.discount, batch.continues, value, next_value, self.settings.gae_lambda
        )
        return advantage, advantage + value

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Tensor:
        advantage = batch.extras["advantage"]
        if self.settings.normalize_advantage:
            advantage = standardize(advantage, batch.weight)
        return -batch.mean(clipped_surrogate(log_ratio, advantage, self.settings.clip))

    def critic_loss(self, batch: Batch) -> Tensor:
        return batch.mean(td_error(self.critic(batch.obs), batch.extras["return_"]).square() / 2)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        settings, policy = self.settings, self.actor(batch.obs)
        log_ratio = policy.log_prob(batch.action) - batch.extras["log_prob"]
        actor_loss, critic_loss = self.actor_loss(batch, log_ratio), self.critic_loss(batch)
        entropy = batch.mean(policy.entropy())
        self.optimizer.step(actor_loss + settings.value_weight * critic_loss - settings.entropy_weight * entropy)
        kl = batch.mean(approximate_kl(log_ratio))
        return {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy, "kl": kl}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        value: Tensor = self.critic(obs)
        return value
