"""What A2C and PPO share: an actor, a critic, and advantages from a rollout."""

from typing import Literal, cast

from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.overrides import PerSample
from canter.agents.settings import GaussianSettings, Rate, RolloutSettings
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Obs
from canter.core.schedule import Schedule
from canter.core.settings import NonNegative, Positive, Share
from canter.core.spaces import Spaces
from canter.maths.distributions import Distribution
from canter.maths.returns import generalized_advantage, lambda_return
from canter.nets.body import Body
from canter.nets.heads import PolicyNetwork, ValueNetwork, linear_gaussians
from canter.nets.layers import Activation, evaluating, orthogonal


class ActorCritic(Agent):
    class Settings(RolloutSettings, GaussianSettings, NoiseSettings):
        num_envs: int = 8
        activation: Literal[Activation, "auto"] = "auto"  # type: ignore[assignment]  # auto: relu with images, or tanh.
        max_grad_norm: Positive | None = 0.5
        optimizer_eps: Positive = 1e-5
        shared: bool = False  # Actor and critic are two heads on one body.
        gae_lambda: Share = 0.95  # GAE's lambda: from one-step errors at 0 to whole returns at 1.
        return_lambda: Share | None = None  # The lambda of the critic's target. None: as gae_lambda.
        entropy_weight: Rate = Schedule(0.0)  # The weight of the entropy bonus.
        value_weight: NonNegative = 0.5  # The weight of half the critic's squared error.
        initial_log_std: float = 0.0  # The Gaussian's log deviation at the start, with bounds at -1 and 1.

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        if settings.activation == "auto":  # After convolutions, tanh learns several times more slowly.
            sees_images = any(leaf.kind == "image" for leaf in spaces.policy_leaves)
            vars(self.settings)["activation"] = "relu" if sees_images else "tanh"
        if settings.initial_log_std and not spaces.numbers:
            raise SettingError("initial_log_std cannot apply: no action is continuous. Explore with entropy_weight.")
        body = self.make_body().init_orthogonal()
        self.actor = self.make_actor(body)
        self.critic = self.make_critic(body if settings.shared else self.make_body(critic=True).init_orthogonal())
        if settings.shared and not (hasattr(self.actor, "read") and hasattr(self.critic, "read")):
            raise SettingError(
                "shared cannot apply: it needs a PolicyNetwork and a ValueNetwork of canter.nets.heads, which read the "
                "features of one pass. Derive your network from one of them, or set shared=False."
            )

    def make_actor(self, body: Body) -> nn.Module:
        """obs -> a Distribution. With `shared` it must be a PolicyNetwork."""
        settings, head = self.settings, self.make_head(body.features, self.spaces.policy_outputs)
        return PolicyNetwork(body, head, self.spaces, settings.initial_log_std, settings.greedy_allows_for_clipping)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """Small weights, so that the first policy is nearly uniform."""
        return orthogonal(nn.Linear(features, outputs), gain=0.01)

    def make_critic(self, body: Body) -> nn.Module:
        """obs -> [...]. With `shared` it must be a ValueNetwork."""
        return ValueNetwork(body)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        if greedy:
            return Decision(policy.mode())
        action = policy.sample(random)
        return Decision(action, extras={"log_prob": policy.log_prob(action)})

    def policy_and_value(self, obs: Obs) -> tuple[Distribution, Tensor]:
        if not self.settings.shared:
            return self.actor(obs), self.critic(obs)
        actor, critic = cast(PolicyNetwork, self.actor), cast(ValueNetwork, self.critic)
        features, keys = actor.encode(obs)
        return actor.read(features, obs.mask, keys), critic.read(features)

    @tensor_only
    def target(self, batch: Batch) -> dict[str, PerSample]:
        """For a whole rollout: `value`, `advantage`, and the `return_` that the critic is to predict, as extras."""
        settings, steps = self.settings, (batch.reward, batch.discount, batch.continues)
        with evaluating(self):
            value, next_value = self.critic(batch.obs), self.critic(batch.next_obs)
        advantage = generalized_advantage(*steps, value, next_value, settings.gae_lambda)
        trace = settings.return_lambda
        return_ = advantage + value if trace is None else lambda_return(*steps, next_value, trace)
        return {"value": value, "advantage": advantage, "return_": return_}

    def idle_settings(self) -> dict[str, str]:
        if any(getattr(each, "log_std", None) is not None for each in self.modules()):
            return {}
        return {"initial_log_std": "the actor has no `log_std` of a Gaussian"}

    def gaussian_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        if type(self).act is not ActorCritic.act or type(getattr(self.actor, "head", None)) is not nn.Linear:
            return []
        return linear_gaussians(self.actor)

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        value: Tensor = self.critic(obs)
        return value
