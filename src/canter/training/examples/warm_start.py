"""Clones examples into any agent, holds its actor while its critic catches up, and then lets it go gradually.

A fresh critic's advantages are mostly error, and would undo the cloning (Ramrakhya et al. 2023). Afterwards the
examples keep pulling on the agent's own states, less and less (Schmitt et al. 2018). That pull has an optimiser of its
own, so no agent's loss knows of it, and its strength does not depend on the size of rewards.

Adam's steps have one size whatever the loss, so `imitation_weight` says how consistent the agent's own gradient must be
to win. A pull that ended halfway would let noisy rewards wear a good rule away, so it fades with the learning rate.
"""

from typing import Any

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.imitation import TEACHER_ACTION
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.experience.batches import TransitionBuffer
from canter.experience.experience import Experience
from canter.experience.replay import Replay
from canter.nets.optimizers import Adam
from canter.policies.weights import registered_state
from canter.runs.config import Config
from canter.training.examples.phases import Phases

_CLONING_LR, _LAST_CLONING_LR, _PULLING_LR = 3e-3, 3e-4, 1e-3
_MOST_CLONING_UPDATES, _BATCH_SIZE = 5_000, 256


class Imitator(nn.Module):
    """Trains the weights that bear on acting. It holds the actor back by undoing part of the agent's own steps."""

    lr: Tensor
    freedom: Tensor  # The share of each of those steps that is kept.

    def __init__(self, agent: Agent, weights: list[Tensor], noise: float) -> None:
        super().__init__()
        self.agent, self.weights, self.noise = agent, weights, noise
        self.own = nn.Module()
        self.register_buffer("lr", weights[0].new_zeros(()))
        self.register_buffer("freedom", weights[0].new_zeros(()))
        self.own.register_buffer("held", torch.cat([weight.detach().flatten() for weight in weights]))
        self.own.optimizer = self.optimizer = Adam(weights, self.lr, max_grad_norm=1.0).to(self.lr.device)

    @tensor_only
    def hold_back(self) -> None:
        with torch.no_grad():
            for weight, held in self.optimizer.per_weight(self.own.get_buffer("held")):
                held.add_(self.freedom * (weight - held))
                weight.copy_(held)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Tensor:
        action = batch.extras.get(TEACHER_ACTION, batch.action)
        loss = batch.mean(self.agent.imitation_loss(batch.obs, action, self.noise, random))
        self.optimizer.step(loss)
        self.own.get_buffer("held").copy_(torch.cat([weight.detach().flatten() for weight in self.weights]))
        return loss


def _acting_weights(agent: Agent, examples: Replay) -> list[Tensor]:
    """Those that imitation has a gradient in, on a blank batch. A table has none."""
    blank = TransitionBuffer(examples.storage, (2,), examples.spec).lender.buffers
    obs, action = blank.obs, blank.action
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    with torch.enable_grad():
        loss = agent.imitation_loss(obs, action, 0.1, Random(0, device=action.device)).sum()
    grads = torch.autograd.grad(loss, weights, allow_unused=True) if loss.requires_grad else ()
    return [weight for weight, grad in zip(weights, grads, strict=False) if grad is not None]


class WarmStart:
    def __init__(self, agent: Agent, weights: list[Tensor], examples: Replay, phases: Phases, config: Config) -> None:
        run, device = config.run, weights[0].device
        self._imitator, self._examples, self._phases = Imitator(agent, weights, run.imitation_noise), examples, phases
        self._random, self._any_actions = Random(run.seed, "imitation", device), config.needs().any_actions
        self._batch_size = min(_BATCH_SIZE, max(config.needs().batch_size, 32))
        self._cloning_updates, self.cloned = run.cloning_updates, 0
        # Where the network that acts is the critic too, there is nothing to wait for.
        self._has_critic = sum(weight.requires_grad for weight in agent.parameters()) > len(weights)
        self._is_holding = self._is_pulling = False
        self.freezes_statistics = False  # They are part of what the actor does.

    def clone(self, step: int) -> None:
        """Makes the updates that are due by this step."""
        total = (
            min(_MOST_CLONING_UPDATES, self._phases.span // 4)
            if self._cloning_updates is None
            else self._cloning_updates
        )
        while self.cloned < round(total * self._phases.cloned_share(step)):
            self._imitator.lr.fill_(_CLONING_LR + (_LAST_CLONING_LR - _CLONING_LR) * self.cloned / total)
            self._imitator.update(self._examples.sample(self._batch_size), self._random)
            self.cloned += 1

    def before_round(self, experience: Experience) -> bool:
        """Whether the agent may learn in this round: not from a teacher's steps, unless it can learn from anyone's."""
        phases, step = self._phases, experience.step
        freedom = phases.freedom(step) if self._has_critic else 1.0
        is_warming_up = freedom == 0
        self._is_holding, self.freezes_statistics = freedom < 1, is_warming_up and step >= phases.cloning_ends
        self._is_pulling = not is_warming_up and phases.imitation_weight(step) > 0
        self._imitator.freedom.fill_(freedom)
        self._imitator.lr.fill_(_PULLING_LR * freedom * phases.imitation_weight(step))
        return self._any_actions or not phases.teacher_share(experience.previous_step)

    def after_update(self) -> Metrics:
        if self._is_holding:
            self._imitator.hold_back()
        if not self._is_pulling:
            return {}
        return {"imitation_loss": self._imitator.update(self._examples.sample(self._batch_size), self._random)}

    def state_dict(self) -> dict[str, Any]:
        draws = {"random": self._random.state_dict(), "sampling": self._examples.generator.bit_generator.state}
        return draws | {"cloned": self.cloned, "imitator": registered_state(self._imitator.own)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.load_state_dict(state["random"])
        self.cloned, self._examples.generator.bit_generator.state = state["cloned"], state["sampling"]
        self._imitator.own.load_state_dict({name: torch.tensor(array) for name, array in state["imitator"].items()})


def make_warm_start(agent: Agent, examples: Replay, phases: Phases, config: Config) -> WarmStart | None:
    """None for a table, which learns from a teacher's steps as from its own."""
    needs = config.needs()
    if not needs.any_actions and phases.teacher_share(2**62):
        raise SettingError(
            f"{config.algorithm} learns only from its own actions, so teacher_share must fall to 0, as in '0.98:0@5%'."
        )
    if weights := _acting_weights(agent, examples):
        return WarmStart(agent, weights, examples, phases, config)
    if config.run.dataset is not None or not needs.any_actions:
        raise SettingError(f"{config.algorithm} has no network that examples could be cloned into. Use dqn, or cql.")
    return None
