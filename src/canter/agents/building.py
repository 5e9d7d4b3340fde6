"""Builds an agent from its seed, and refuses what it cannot do."""

from collections.abc import Iterator

import torch
from torch import nn

from canter.agents.agent import Agent
from canter.agents.registry import algorithm_name, algorithms_that_fit, misfit
from canter.agents.settings import AgentSettings
from canter.core.errors import SettingError
from canter.core.seeds import derive_seed
from canter.core.spaces import Spaces
from canter.nets.body import Body
from canter.nets.target import Target


def build_agent(agent_class: type[Agent], spaces: Spaces, settings: AgentSettings, seed: int) -> Agent:
    name = algorithm_name(agent_class)
    if reason := misfit(agent_class.takes, spaces, agent_class.sees):
        fitting = ", ".join(algorithms_that_fit(spaces))
        raise SettingError(f"{name} does not fit this environment: {reason}. These do: {fitting}.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        agent = agent_class(spaces, settings)
    bodies = list(bodies_of(agent))
    if spaces.policy_leaves != spaces.leaves and not any(body.critic for body in bodies):
        raise SettingError(
            f"critic_only cannot apply to {name}: it has no critic apart from the network that acts. "
            "Leave those keys out with drop_keys, or use an actor-critic such as ppo."
        )
    if settings.vision != "auto" and not any(leaf.kind == "image" for leaf in spaces.leaves):
        raise SettingError(f"vision={settings.vision!r} cannot apply: no observation is an image. See `layouts`.")
    for setting in ("memory", "encoder"):
        if getattr(settings, setting) and not bodies:
            raise SettingError(f"{setting} cannot apply to {name}: build its networks on self.make_body().")
    return agent


def bodies_of(module: nn.Module) -> Iterator[Body]:
    """The bodies of the online networks."""
    for child in module.children():
        if isinstance(child, Body):
            yield child
        elif not isinstance(child, Target):
            yield from bodies_of(child)
