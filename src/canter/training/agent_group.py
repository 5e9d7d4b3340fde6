"""One policy of a run, with what gathers its experience and what learns from it."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from canter.agents.agent import Agent
from canter.agents.building import draws_for_building
from canter.agents.footprint import build_if_it_fits
from canter.core.errors import RunError, SettingError
from canter.core.ranks import launched_ranks
from canter.core.seeds import derive_seed
from canter.envs.teams.groups import GroupSpec
from canter.experience.storage import Storage
from canter.explaining.diagnostics import Diagnostics
from canter.nets.optimizers import Optimizer
from canter.nets.torch_optimizers import TorchOptimizer
from canter.policies.verification import keep_as_built
from canter.policies.weights import ATTRIBUTES, load_whole, whole_state
from canter.runs.config import Config
from canter.runs.settings import TEAM_SETTINGS, RunSettings
from canter.state.outline import Outline
from canter.state.tracked import tracked
from canter.training.companions import Companion, refuse_unstorable, warn_of_lost_state, warn_of_unstorable
from canter.training.examples.logged import LoggedData, refuse_for_teams
from canter.training.examples.phases import Phases
from canter.training.examples.teacher import Teacher
from canter.training.execution.updater import Updater
from canter.training.sources.collector import Collector
from canter.training.sources.late_rewards import LateCollector
from canter.training.sources.source import Source
from canter.training.sources.teams import GroupCollector, JointCollector
from canter.training.sources.trials import TrialCollector


class Schedules:
    """Sets the tensors of an agent's scheduled settings, such as `lr`, to their values at a step."""

    def __init__(self, agent: Agent, budget: int) -> None:
        moving = {name: schedule for name, schedule in agent.schedules.items() if not schedule.constant}
        # Set at every step, and an array is filled ten times as fast as a tensor.
        values = (getattr(agent.settings, name) for name in moving)
        fills = (value.numpy().fill if value.is_cpu else value.fill_ for value in values)
        self.moving, self._budget = list(zip(fills, moving.values(), strict=True)), budget

    def move_to(self, step: int) -> None:
        for fill, schedule in self.moving:
            fill(schedule.at(step, self._budget))


_STATEFUL_FUNCTIONS = ("reward_shaping", "compute_reward")


def build_agents(config: Config, groups: Sequence[GroupSpec]) -> list[Agent]:
    """A new agent for each group."""
    _check_team_settings(config, groups)
    agents = []
    for number, group in enumerate(groups):
        try:
            with _own_draws(config, seed := _seed(config, number), "agent"):
                agent = build_if_it_fits(config.agent_class, group.codec.spaces, config.agent, seed)
        except SettingError as error:
            raise SettingError(f"For {group.name}: {error}") if len(groups) > 1 else error from None
        known = tracked(agent)
        known.seed = seed if _seeds_draws(config) and known.code.definitions else None
        keep_as_built(agent)
        agents.append(agent)
    if launched_ranks() > 1:
        _check_gradients_are_shared(agents[0])
    return agents


def _check_team_settings(config: Config, groups: Sequence[GroupSpec]) -> None:
    run, joint = config.run, config.agent.needs().joint
    if not groups[0].agents:
        misplaced = [name for name in TEAM_SETTINGS if getattr(run, name) != getattr(RunSettings(), name)]
        for name in filter(None, [*misplaced, "eval_opponent" * (run.eval_opponent == "random"), joint]):
            raise SettingError(f"{name} cannot apply: it is for PettingZoo environments, and this has one agent.")
        return
    if run.late_reward is not None:
        raise SettingError("late_reward cannot apply to several agents: it scores the steps of one. Leave it out.")
    refuse_for_teams(config)
    if joint and len(groups) > 1:
        raise SettingError(
            f"{joint} needs all agents to share one policy, and these form the groups "
            f"{[each.name for each in groups]}. Leave out groups and share_policy, and wrap the environment so that "
            "all have the same spaces. With identity=True they can still act differently."
        )


def _seeds_draws(config: Config) -> bool:
    return config.run.seed_globals and config.learns_with_users_code


def _own_draws(config: Config, seed: int, purpose: str) -> AbstractContextManager[None]:
    return draws_for_building(seed, purpose) if _seeds_draws(config) else nullcontext()


def _check_gradients_are_shared(agent: Agent) -> None:
    held = Outline({"self": agent}).of_kind("object")
    adapted = [each.inner for each in held.values() if isinstance(each, TorchOptimizer)]
    for place, each in held.items():
        if isinstance(each, torch.optim.Optimizer) and not isinstance(each, Optimizer) and each not in adapted:
            raise SettingError(
                f"Ranks cannot share the gradients of {place}, so each would train weights of its own. "
                "Give that optimiser an attribute of the agent to itself."
            )


def _seed(config: Config, number: int) -> int:
    """A group's seed goes by its number and not its name, so that renaming agents changes nothing."""
    return derive_seed(config.run.seed, "group", number) if number else config.run.seed


def only_agent(agents: dict[str, Agent]) -> Agent:
    if len(agents) > 1:
        raise RunError(f"This run trains an agent for each of the groups {list(agents)}: take one from `agents`.")
    return next(iter(agents.values()))


def _make_collector(agent: Agent, source: Source, number: int, config: Config, device: str) -> Collector:
    time_step = source.time_step
    if config.agent.needs().trials:
        return TrialCollector(agent, source, config, device)
    if time_step.groups:
        kind = JointCollector if config.agent.needs().joint else GroupCollector
        return kind(agent, time_step.groups[number], time_step, config, device)
    return (Collector if config.run.late_reward is None else LateCollector)(agent, time_step, config, device)


def _logged_data(config: Config, source: Source, agent: Agent, like: Storage) -> LoggedData | None:
    if config.run.dataset is None:
        return None
    from canter.data.reading import read_log  # pandas is slow to import.

    return LoggedData(source.log or read_log(config.run.dataset), source.groups[0].codec, agent, like, config)


class AgentGroup:
    def __init__(
        self, config: Config, source: Source, number: int, agents: tuple[Agent, Agent], device: str, uneven: bool
    ) -> None:
        """For the source's group of that number. `agents` are the one that learns, and it or a copy that acts.

        With `uneven`, the clock also counts steps that do not reach this group's storage, such as other ranks'.
        """
        agent, acting = agents
        self.spec, self.agent = source.groups[number], agent
        self.prefix = f"{self.spec.name}/" if len(source.groups) > 1 else ""  # Of the names of its metrics.
        config = dataclasses.replace(config, run=dataclasses.replace(config.run, seed=_seed(config, number)))
        functions = {name: each for name in _STATEFUL_FUNCTIONS if (each := getattr(config.run, name)) is not None}
        self._functions = {name: Companion(name, each, ["__call__"], [agent]) for name, each in functions.items()}
        self._is_edited, self._unstorable = config.run.allow_code_change, set[str]()
        self._resumed_without_attributes = False
        self.collector = _make_collector(acting, source, number, config, device)
        self.storage, streams, uneven = self.collector.storage, self.collector.count, uneven or bool(self.spec.agents)
        self.data = _logged_data(config, source, agent, self.storage)
        if self.data and config.is_offline:
            self.storage = self.data.storage
        self.phases = phases = Phases(config, streams)
        if config.run.teacher is not None:
            self.collector.teacher = Teacher(config.run, phases, self.spec.codec, self.collector.time_step, agent)
        with _own_draws(config, config.run.seed, "curiosity"):
            self.updater = Updater(agent, self.storage, streams, config, device, uneven, self.data, phases)
        self.schedules = Schedules(acting, config.run.steps)
        learns_stored_rewards = not (self.updater.transforms.pipeline.shapes_rewards or self.updater.prices)
        learns_stored_rewards &= not config.agent.needs().joint  # A member's value is only a share of its team's.
        self.diagnostics = Diagnostics(agent, self.storage, learns_stored_rewards, device)

    def check_storable(self) -> None:
        """Before a new run starts, when a refusal costs nothing."""
        refuse_unstorable(type(self.agent).__name__, tracked(self.agent).outline(self.agent))
        for each in self._functions.values():
            each.check_storable()

    def named(self, metrics: dict[str, float]) -> dict[str, float]:
        return {self.prefix + name: value for name, value in metrics.items()} if self.prefix else metrics

    def close(self) -> None:
        tracked(self.agent).guests = {}  # They may hold the agent, which would then never be freed.
        self.collector.close()
        self.updater.transforms.close()

    def state_dict(self) -> dict[str, Any]:
        parts = {"collector": self.collector.state_dict(), "updater": self.updater.state_dict()}
        if self.collector.teacher or self.updater.warm_start:
            parts["phases"] = self.phases.state_dict()
        if self.collector.teacher:
            parts["teacher"] = self.collector.teacher.state_dict()
        agent = whole_state(self.agent)
        # Apart from the weights, since under torchrun each rank has its own.
        attributes = {name: agent.pop(name) for name in ATTRIBUTES if name in agent}
        warn_of_unstorable(type(self.agent).__name__, attributes, self._unstorable)
        if self._resumed_without_attributes:
            self._resumed_without_attributes = False
            warn_of_lost_state(self.agent, attributes)
        if attributes or tracked(self.agent).code.definitions:
            parts["attributes"] = attributes
        if functions := {name: state for name, each in self._functions.items() if (state := each.state_dict())}:
            parts["functions"] = functions
        return parts | {"agent": agent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_whole(self.agent, state["agent"] | state.get("attributes", {}), edited=self._is_edited)
        self._resumed_without_attributes = "attributes" not in state and bool(tracked(self.agent).code.definitions)
        for name, saved in state.get("functions", {}).items():
            self._functions[name].load_state_dict(saved)
        if "phases" in state:
            self.phases.load_state_dict(state["phases"])
        if self.collector.teacher:
            self.collector.teacher.load_state_dict(state["teacher"])
        self.collector.load_state_dict(state["collector"])
        self.updater.load_state_dict(state["updater"])


def join_states(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The states of all groups as one, in which the first stands where a lone agent's does."""
    return states[0] | ({"other_groups": list(states[1:])} if states[1:] else {})


def split_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    return [state, *state.get("other_groups", ())]
