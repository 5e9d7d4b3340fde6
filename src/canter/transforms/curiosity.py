"""The intrinsic curiosity module (Pathak et al. 2017): a reward for steps whose outcome is hard to predict.

Only the inverse model trains the features, so they hold what actions change, and cannot collapse to please the
forward model. Without a forward model, the bonus is the inverse model's own error.

The module has its own small network, without memory, and takes one step after each of the agent's updates. A rollout's
bonus is fixed before anything learns from it, and a replay's is computed anew for each batch.
"""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.settings import CuriosityKind
from canter.core.marks import tensor_only
from canter.core.records import Batch, Metrics, borrowed
from canter.core.seeds import derive_generator, derive_seed
from canter.experience.batches import ROW, BatchSpec
from canter.experience.replay import Replay
from canter.experience.teams import PRESENT_COLUMN, MemberReplay, is_present
from canter.experience.transform import Transform
from canter.maths.losses import select
from canter.maths.masks import ILLEGAL, mask_scores
from canter.nets.actions import ActionMap
from canter.nets.body import Body
from canter.nets.inputs import Standardize
from canter.nets.layers import avoid_fused_attention, evaluating, mlp
from canter.nets.optimizers import Adam
from canter.nets.pointers import ChoosingNetwork, key_of, point
from canter.policies.weights import load_whole, whole_state
from canter.state.tracked import tracked
from canter.state.unregistered import convert_unregistered
from canter.transforms.context import Context
from canter.transforms.rnd import RNDModule

WIDTH = 64
_FORWARD_SHARE = 0.2  # The forward model's share of the loss: the paper's beta.


class CuriosityModule(ChoosingNetwork):
    moments: Tensor  # Of the errors that it was trained on: the number of batches, the mean and the mean square.

    def __init__(
        self, kind: CuriosityKind, body: Body, actions: ActionMap, weight: float, lr: float, normalize: bool
    ) -> None:
        super().__init__(body)
        self.actions, self.weight, self.normalize = actions, weight, normalize
        spaces, features = actions.spaces, body.features
        self.inverse = mlp([2 * features, WIDTH], "elu").append(nn.Linear(WIDTH, spaces.policy_outputs))
        action_width = len(spaces.choices) * max(spaces.choices, default=0) + spaces.numbers
        action_width = spaces.policy_outputs if spaces.points_to else action_width
        self.predictor = None
        if kind == "icm":
            self.predictor = mlp([features + action_width, WIDTH], "elu").append(nn.Linear(WIDTH, features))
        self.optimizer = Adam(self.parameters(), lr)
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    def errors(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The inverse model's error and the forward model's, each [B]."""
        spaces, (features, keys), next_features = self.actions.spaces, self.encode(batch.obs), self.body(batch.next_obs)
        guess, logits = point(self.inverse(torch.cat([features, next_features], -1)), keys), sum(spaces.choices)
        guess = guess if keys is None else mask_scores(guess, batch.obs.mask)
        inverse, action_inputs = torch.zeros_like(batch.reward), []
        if self.actions.grid is not None:
            choices = self.actions.choices(batch.action)
            inverse = inverse - select(self.actions.grid(guess[:, :logits], ILLEGAL).log_softmax(-1), choices).sum(-1)
            one_hot = nn.functional.one_hot(choices, max(spaces.choices)).flatten(1).to(features.dtype)
            action_inputs.append(key_of(one_hot, keys).detach())
        if spaces.numbers:
            numbers = batch.action[:, len(spaces.choices) :]
            numbers = numbers.clamp(-1, 1) if spaces.bounded else numbers  # As the environment got them.
            inverse = inverse + (guess[:, logits:] - numbers).square().sum(-1)
            action_inputs.append(numbers)
        if self.predictor is None:
            return inverse, None
        predicted = self.predictor(torch.cat([features.detach(), *action_inputs], -1))
        return inverse, (predicted - next_features.detach()).square().sum(-1) / 2

    @tensor_only
    def reward_with_bonus(self, batch: Batch) -> Tensor:
        with evaluating(self):
            inverse, forward = self.errors(batch)
        return batch.reward + self._bonus(inverse if forward is None else forward)

    @tensor_only
    def update(self, batch: Batch) -> Metrics:
        inverse, forward = self.errors(batch)
        metrics = {"inverse_loss": batch.mean(inverse)}
        if forward is None:
            self.optimizer.step(metrics["inverse_loss"])
        else:
            metrics["forward_loss"] = batch.mean(forward)
            self.optimizer.step(torch.lerp(metrics["inverse_loss"], metrics["forward_loss"], _FORWARD_SHARE))
        error = (inverse if forward is None else forward).detach()
        self.moments[:1].add_(1)
        self.moments[1:].lerp_(torch.stack([error.mean(), error.square().mean()]).double(), 1 / self.moments[:1])
        metrics["bonus"] = self._bonus(error).mean()
        return {f"curiosity/{name}": value for name, value in metrics.items()}

    def _bonus(self, error: Tensor) -> Tensor:
        if not self.normalize:
            return self.weight * error
        variance = self.moments[2] - self.moments[1].square()
        return self.weight * error * torch.where(variance > 1e-20, variance.rsqrt(), 1.0).to(error.dtype)


class Curiosity(Transform):
    """Trains the module on batches of its own, so that the agent's draws stay as they would be. No policy holds it."""

    name = "curiosity"

    def __init__(self, context: Context) -> None:
        settings, seed, device = context.agent.given_settings, context.config.run.seed, context.spec.device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "curiosity", "weights"))
            self.module = build_curiosity(context.agent)
        tracked(self.module)
        convert_unregistered(self.module.to(device), lambda tensor: tensor.to(device))
        spec = BatchSpec(settings.gamma, settings.frame_stack, device=device, pointed_set=context.spec.pointed_set)
        self._batch_size, self._is_of_team = settings.batch_size, PRESENT_COLUMN in context.storage.columns
        replay_class = MemberReplay if self._is_of_team else Replay
        self._replay = replay_class(context.storage, spec, derive_generator(seed, "curiosity", "sampling"))

    @classmethod
    def if_asked(cls, context: Context) -> Self | None:
        return cls(context) if context.agent.given_settings.curiosity else None

    def reward(self, steps: Batch) -> Tensor:
        reward = self.module.reward_with_bonus(steps)
        if not self._is_of_team:
            return reward
        # An n-step return goes on after a member has left, and is to get no bonus for it.
        storage, stored = self._replay.storage, borrowed(steps)
        acted = is_present(storage, storage.previous(stored.extras[ROW].numpy(force=True)))
        return torch.where(torch.from_numpy(acted).to(reward.device), reward, stored.reward)

    def after_update(self) -> Metrics:
        return self.module.update(self._replay.sample(self._batch_size))

    def modules(self) -> Iterable[nn.Module]:
        return self.module.modules()

    def state_dict(self) -> dict[str, Any]:
        return {"module": whole_state(self.module), "sampling": self._replay.generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_whole(self.module, state["module"])
        self._replay.generator.bit_generator.state = state["sampling"]


def build_curiosity(agent: Agent) -> CuriosityModule | RNDModule:
    settings = agent.given_settings
    assert settings.curiosity is not None
    if settings.curiosity == "rnd":
        return RNDModule(lambda: _make_body(agent), settings.curiosity_weight, settings.curiosity_lr)
    body = _make_body(agent)
    # Left free, the features grow for as long as the inverse model trains, and their size drowns what is new.
    body.hidden.append(nn.LayerNorm(WIDTH, elementwise_affine=False))
    actions, normalize = ActionMap(agent.spaces, agent.takes), settings.normalize_curiosity
    return CuriosityModule(
        settings.curiosity, body, actions, settings.curiosity_weight, settings.curiosity_lr, normalize
    )


def _make_body(agent: Agent) -> Body:
    settings = agent.given_settings
    body = Body(
        agent.input_spaces.policy_leaves,
        hidden=(WIDTH, WIDTH),
        activation="relu",
        encoder=settings.encoder,
        vision=settings.vision,
        frames=settings.frame_stack,
        normalize=settings.normalize_obs,
        clip=settings.clip_obs,
        sets=settings.set_options,
        points_to=agent.spaces.points_to,
    )
    avoid_fused_attention(body)
    # An agent that starts from a stored policy already has statistics.
    known = {layer.leaf_name: layer for layer in agent.modules() if isinstance(layer, Standardize)}
    for layer in body.modules():
        if isinstance(layer, Standardize) and layer.leaf_name in known:
            layer.load_state_dict(known[layer.leaf_name].state_dict())
    return body
