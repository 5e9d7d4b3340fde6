"""Builds what changes the rewards that an agent learns from. No agent knows of it, and no policy holds it."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from canter.agents.agent import Agent
from canter.agents.settings import ReplaySettings
from canter.core.errors import SettingError
from canter.core.records import Metrics
from canter.core.seeds import derive_generator, derive_seed
from canter.experience.batches import Reading
from canter.experience.hindsight import ACHIEVED, DESIRED, Hindsight
from canter.experience.journal import Journal
from canter.experience.replay import Replay
from canter.nets.actions import ActionMap
from canter.nets.body import Body
from canter.nets.curiosity import WIDTH, Curiosity
from canter.nets.inputs import Standardize
from canter.runs.config import Config


class CuriosityTraining:
    """The module, and batches of its own from the journal, so that the agent's draws stay as they would be."""

    def __init__(self, agent: Agent, journal: Journal, seed: int, device: str) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "curiosity", "weights"))
            self.module = build_curiosity(agent).to(device)
        settings = agent.given_settings
        reading, self._batch_size = Reading(settings.gamma, settings.frame_stack, device=device), settings.batch_size
        self._replay = Replay(journal, reading, derive_generator(seed, "curiosity", "sampling"))

    def update(self) -> Metrics:
        return self.module.update(self._replay.sample(self._batch_size))

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: tensor.numpy(force=True) for name, tensor in self.module.state_dict().items()}
        return {"module": tensors, "sampling": self._replay.generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(
            {name: torch.from_numpy(np.asarray(each)) for name, each in state["module"].items()}
        )
        self._replay.generator.bit_generator.state = state["sampling"]


def build_curiosity(agent: Agent) -> Curiosity:
    settings = agent.given_settings
    assert settings.curiosity is not None
    body = Body(
        agent.spaces.policy_leaves,
        hidden=(WIDTH, WIDTH),
        activation="relu",
        encoder=settings.encoder,
        vision=settings.vision,
        frames=settings.frame_stack,
        normalize=settings.normalize_obs,
    )
    # Left free, the features grow for as long as the inverse model trains, and their size drowns what is new.
    body.hidden.append(torch.nn.LayerNorm(WIDTH, elementwise_affine=False))
    # An agent that starts from a stored policy already has statistics.
    known = {layer.leaf_name: layer for layer in agent.modules() if isinstance(layer, Standardize)}
    for layer in body.modules():
        if isinstance(layer, Standardize) and layer.leaf_name in known:
            layer.load_state_dict(known[layer.leaf_name].state_dict())
    actions, normalize = ActionMap(agent.spaces, agent.takes), settings.normalize_curiosity
    return Curiosity(settings.curiosity, body, actions, settings.curiosity_weight, settings.curiosity_lr, normalize)


def build_hindsight(agent: Agent, config: Config, spare_index: int, resources: ExitStack) -> Hindsight | None:
    """The methods come from one more copy of the environment, since those in training may be in other processes."""
    settings, run = agent.given_settings, config.run
    if not (isinstance(settings, ReplaySettings) and settings.hindsight):
        if run.compute_reward is not None:
            raise SettingError(
                'compute_reward cannot apply without hindsight. Add hindsight="future" to a replay agent.'
            )
        return None
    _check_goals(agent)
    if run.late_reward is not None:
        raise SettingError("hindsight cannot combine with late_reward: a score cannot be redone for each new goal.")
    if run.compute_reward is not None:
        return Hindsight(settings.hindsight, settings.hindsight_share, run.compute_reward)
    remedy = "Give a function of (achieved_goal, desired_goal, info) as compute_reward=."
    if len(config.tasks) != 1:
        place = "a curriculum has several" if config.tasks else "a Learner has none"
        raise SettingError(f"hindsight needs one environment's compute_reward, and {place}. {remedy}")
    source = config.tasks[0]
    env = source.make(spare_index)
    if not source.is_instance:
        resources.callback(env.close)
    reward, terminated = (_method(env, name) for name in ("compute_reward", "compute_terminated"))
    if reward is None:
        raise SettingError(f"hindsight cannot apply: {source.name} has no method compute_reward. {remedy}")
    return Hindsight(settings.hindsight, settings.hindsight_share, reward, terminated)


def _method(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has one."""
    while not hasattr(env, name) and env is not env.unwrapped:
        env = env.env
    return getattr(env, name, None)


def _check_goals(agent: Agent) -> None:
    leaves = {leaf.name: leaf for leaf in agent.spaces.leaves}
    if not {ACHIEVED, DESIRED} <= leaves.keys():
        raise SettingError(
            f"hindsight cannot apply: it needs a Dict observation with the arrays {ACHIEVED!r} and {DESIRED!r}, "
            f"and this one has {', '.join(leaves)}. Add them, and keep them out of drop_keys."
        )
    achieved, desired = ((leaves[name].dtype, leaves[name].shape) for name in (ACHIEVED, DESIRED))
    if achieved != desired:
        raise SettingError(f"hindsight needs goals of one space, but {ACHIEVED} is {achieved} and {DESIRED} {desired}.")
