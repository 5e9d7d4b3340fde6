"""The actor ensemble (Zhang, Chen and Yao 2019): DDPG with several actors, and a critic that searches among them.

One actor climbs to a local maximum of its critic. Here the best of several proposals is taken, and each is valued
by a look ahead in a latent model. Only the value and the reward train that model: it predicts no observation.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from canter.agents.continuous.ddpg import DeterministicAgent
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import NStep
from canter.agents.targets import copy_targets, mix_targets
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.settings import Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import select, select_row, td_error
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble, EnsembleLinear, ensemble_mlp
from canter.nets.layers import Activation, mlp
from canter.nets.optimizers import step_together
from canter.nets.target import Target

_MOST_LEAVES = 4096


def _concatenate(latent: Tensor, action: Tensor) -> Tensor:
    """The action may have further axes in front."""
    return torch.cat([latent.expand(*action.shape[:-1], -1), action], -1)


class LatentModel(nn.Module):
    """An action's value, its reward and its successor, all from a latent state."""

    def __init__(
        self,
        latent: int,
        numbers: int,
        hidden: Sequence[int],
        activation: Activation,
        layer_norm: bool,
        can_search: bool,
    ) -> None:
        """Without `can_search`, it has only the value: no reward and no successor."""
        super().__init__()
        widths = [latent + numbers, *hidden]
        self.value_head = mlp(widths, activation, layer_norm=layer_norm).append(nn.Linear(widths[-1], 1))
        if can_search:
            self.reward_head = mlp(widths, activation, layer_norm=layer_norm).append(nn.Linear(widths[-1], 1))
            self.drift, self.effect = nn.Linear(latent, latent), nn.Linear(latent + numbers, latent)

    def value(self, latent: Tensor, action: Tensor) -> Tensor:
        value: Tensor = self.value_head(_concatenate(latent, action))
        return value[..., 0]

    def reward(self, latent: Tensor, action: Tensor) -> Tensor:
        reward: Tensor = self.reward_head(_concatenate(latent, action))
        return reward[..., 0]

    def successor(self, latent: Tensor, action: Tensor) -> Tensor:
        drifted: Tensor = latent + self.drift(latent).tanh()
        return drifted + self.effect(_concatenate(drifted, action)).tanh()  # type: ignore[no-any-return]


class SearchNetwork(nn.Module):
    """An ensemble of actors, and the model in which their proposals are searched. Called: the latent state."""

    def __init__(self, body: Body, actors: Ensemble, model: LatentModel, gamma: float) -> None:
        super().__init__()
        self.body, self.actors, self.model, self.gamma = body, actors, model, gamma

    def forward(self, obs: Obs) -> Tensor:
        latent: Tensor = self.body(obs)
        return latent

    def propose(self, latent: Tensor) -> Tensor:
        """[..., F] -> [K, ..., D]."""
        actions: Tensor = self.actors(latent)
        return actions.tanh()

    def search(self, latent: Tensor, action: Tensor, depth: int) -> Tensor:
        """The action's value after `depth` steps of the model, along the best proposals. All leaves are one batch."""
        if depth == 0:
            return self.model.value(latent, action)
        successor = self.model.successor(latent, action)
        with torch.no_grad():
            proposals = self.propose(successor)
        return self.model.reward(latent, action) + self.gamma * self.search(successor, proposals, depth - 1).amax(0)


class ACE(DeterministicAgent):
    """An ensemble of deterministic actors with tree search, for bounded continuous actions."""

    class Settings(DeterministicAgent.Settings):
        hidden: tuple[int, ...] = (64, 64)  # The first is the latent state, which all the networks share.
        n_step: NStep = 1  # Sum this many rewards before bootstrapping. The model takes them for one.
        actors: Annotated[int, Within(1, 256)] = 5  # How many actors propose an action.
        depth: Annotated[int, Within(0, 8)] = 1  # Steps of the model before a value is taken; 0 is Ensemble-DDPG.
        train_actors: Literal["all", "chosen"] = "all"  # On each sample; "chosen" is ACE-Alt.
        train_model: Literal["value", "latent"] = "value"  # "latent" predicts it, and searches only to act: TM-ACE.
        value_weight: Positive = 10.0  # The weight of the critic's loss beside the actors', in their shared layer.

        def __post_init__(self) -> None:
            super().__post_init__()
            if (leaves := self.actors ** (self.depth + 1)) > _MOST_LEAVES:
                raise SettingError(
                    f"actors={self.actors} and depth={self.depth} make a tree of {leaves:,} leaves, and the limit is "
                    f"{_MOST_LEAVES:,}. Lower one of them."
                )

        def numbers_in_loss(self) -> int:
            return int(self.actors ** (self.depth + 1)) * sum(self.hidden)

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | ({} if self.depth else {"train_model": "depth=0 has no model"})

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.network = network = self.make_network()
        self.network_target = Target(network)
        # The depth of the search in losses. Acting always uses the whole depth.
        self.learned_depth = settings.depth if settings.train_model == "value" else 0
        # The body takes part in both steps, with one set of moments.
        self.body_optimizer = self.make_optimizer(network.body.parameters(), self.critic_lr)
        self.critic_optimizer = self.make_optimizer(network.model.parameters(), self.critic_lr)
        self.actor_optimizer = self.make_optimizer(network.actors.parameters(), self.settings.lr)

    def make_network(self) -> SearchNetwork:
        """The actors and the model, on one body."""
        settings, numbers = self.settings, self.spaces.numbers
        body, hidden = self.make_body(settings.hidden[:1]), settings.hidden[1:]
        widths, activation, layer_norm = [body.features, *hidden, numbers], settings.activation, settings.layer_norm
        actors = ensemble_mlp(settings.actors, widths, activation, layer_norm, head=self.make_head)
        model = LatentModel(body.features, numbers, hidden, activation, layer_norm, can_search=settings.depth > 0)
        return SearchNetwork(body, actors, model, settings.gamma)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return EnsembleLinear(self.settings.actors, features, outputs)

    def proposals(self, network: SearchNetwork, obs: Obs, depth: int) -> tuple[Tensor, Tensor]:
        """Each actor's action [..., K, D], and its value [..., K]."""
        latent = network(obs)
        actions = network.propose(latent)
        return actions.movedim(0, -2), network.search(latent, actions, depth).movedim(0, -1)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        actions, q = self.proposals(self.network, obs, self.settings.depth)
        noisy = self.explore(select_row(actions, q.argmax(-1)), obs, random, greedy)
        return Decision(noisy.action, {"actor": q.argmax(-1)}, noisy.carry)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.network_target)
        for _ in range(self.settings.updates_per_round):
            batch = self.sample(experience)
            yield self.update_critics(batch, experience.random) | self.update_actor(batch, experience.random)

    def target(self, batch: Batch, random: Random) -> PerSample:
        """By the best proposal of the target's actors."""
        _, next_q = self.proposals(self.network_target.network, batch.next_obs, self.learned_depth)
        return batch.reward + batch.discount * next_q.amax(-1)

    def model_loss(self, batch: Batch, latent: Tensor) -> Scalar:
        """Of the predicted reward, and with train_model="latent" of the successor too."""
        model = self.network.model
        loss = td_error(model.reward(latent, batch.action), batch.reward).square()
        if self.settings.train_model == "latent":
            latent_error = model.successor(latent, batch.action) - self.network_target(batch.next_obs)
            loss = loss + latent_error.square().mean(-1)
        return batch.mean(loss / 2)

    @tensor_only
    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        """Fits the value and the model."""
        with torch.no_grad():
            target = self.target(batch, random)
        latent = self.network(batch.obs)
        error = td_error(self.network.search(latent, batch.action, self.learned_depth), target)
        losses = {"critic_loss": self.critic_loss(batch, error[None])}
        if self.settings.depth:
            losses["model_loss"] = self.model_loss(batch, latent)
        loss = self.settings.value_weight * torch.stack([*losses.values()]).sum()
        step_together(loss, self.body_optimizer, self.critic_optimizer)
        return losses | {"priority": error.abs()}

    @tensor_only
    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        """The actors' step, after which the target follows."""
        latent, chosen = self.network(batch.obs), batch.extras["actor"]
        actions = self.network.propose(latent)
        q = self.network.search(latent.detach(), actions, self.learned_depth)
        q = (q - self.saturation_cost(actions)).movedim(0, -1)
        loss = -batch.mean(q.sum(-1) if self.settings.train_actors == "all" else select(q, chosen))
        step_together(loss, self.body_optimizer, self.actor_optimizer)
        mix_targets(self.settings, self.network_target)
        use = {f"actor_use/{k}": batch.mean((chosen == k).float()) for k in range(self.settings.actors)}
        return {"actor_loss": loss, "actor_spread": batch.mean((actions - actions.mean(0)).abs().mean((0, -1)))} | use

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(zip(("proposals", "q"), self.proposals(self.network, obs, self.settings.depth), strict=True))

    def value(self, obs: Obs) -> Tensor:
        return self.proposals(self.network, obs, self.learned_depth)[1].amax(-1)
