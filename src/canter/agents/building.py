"""Builds an agent from its seed, and refuses what it cannot do."""

import inspect
from collections.abc import Iterator

import torch
from torch import nn

from canter.agents.agent import Agent
from canter.agents.registry import algorithm_name, algorithms_that_fit, registered_name, why_unfit
from canter.agents.settings import AgentSettings
from canter.core.code import names_in
from canter.core.errors import SettingError, warn
from canter.core.seeds import derive_seed
from canter.core.spaces import Spaces
from canter.nets.body import Body
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target
from canter.nets.torch_optimizer import TorchOptimizer

_HOOKS = ("critic_loss", "actor_loss", "make_network", "make_actor", "make_critic", "make_critics")


def build_agent(agent_class: type[Agent], spaces: Spaces, settings: AgentSettings, seed: int) -> Agent:
    name = algorithm_name(agent_class)
    if reason := why_unfit(agent_class.takes, spaces, agent_class.sees):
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
    if not any(leaf.kind == "image" for leaf in spaces.leaves):
        for setting, idle in {"vision": "auto", "normalize_pixels": False}.items():
            if (value := getattr(settings, setting)) != idle:
                raise SettingError(
                    f"{setting}={value!r} cannot apply: no observation is an image. "
                    f"Set {setting}={idle!r}, or see `layouts`."
                )
    for setting in ("memory", "encoder"):
        if getattr(settings, setting) and not bodies:
            raise SettingError(f"{setting} cannot apply to {name}: build its networks on self.make_body().")
    _check_hooks(agent_class)
    _check_optimizers(agent, name)
    return agent


def _check_hooks(agent_class: type[Agent]) -> None:
    """Warns of a method that is named like another algorithm's hook but overrides nothing, so is never called."""
    methods = (each for owner in agent_class.__mro__ for each in vars(owner).values() if inspect.isfunction(each))
    called = {name for method in methods for name in names_in(inspect.unwrap(method).__code__)}
    inherited = {name for owner in agent_class.__mro__ if registered_name(owner) for name in dir(owner)}
    for hook in _HOOKS:
        if hasattr(agent_class, hook) and hook not in called | inherited:
            warn(f"{agent_class.__name__}.{hook} is never called: its parent has no such method to override.")


def _check_optimizers(agent: Agent, name: str) -> None:
    """Catches mistakes with optimisers that would otherwise silently learn less or resume wrongly."""
    for attribute, value in vars(agent).items():
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if not attribute.startswith("_") and any(isinstance(each, Optimizer | torch.optim.Optimizer) for each in held):
            raise SettingError(
                f"{name}.{attribute} hides optimisers from checkpoints. Give each an attribute of its own."
            )
    optimizers = [module for module in agent.modules() if isinstance(module, Optimizer)]
    trained, weights = {weight for each in optimizers for weight in each.weights}, dict(agent.named_parameters())
    if trained - set(weights.values()):
        raise SettingError(
            f"{name} has an optimiser for weights that it no longer holds, so their replacements would never be "
            "trained. Build the network in an override such as make_head, not after super().__init__."
        )
    idle = [place for place, weight in weights.items() if weight.requires_grad and weight not in trained]
    if optimizers and idle:
        warn(f"{name}'s {idle[0]} has no optimiser, so it is never trained. Give it one, or freeze it.")
    lr = agent.schedules.get("lr")
    groups = [group for each in optimizers if isinstance(each, TorchOptimizer) for group in each.inner.param_groups]
    if lr and not lr.constant and groups and not any(isinstance(group.get("lr"), torch.Tensor) for group in groups):
        warn(f"{name}'s optimiser has a fixed rate, so lr={lr} is ignored. Hand it the `lr` tensor itself.")


def bodies_of(module: nn.Module) -> Iterator[Body]:
    """The bodies of the online networks."""
    for child in module.children():
        if isinstance(child, Body):
            yield child
        elif not isinstance(child, Target):
            yield from bodies_of(child)
