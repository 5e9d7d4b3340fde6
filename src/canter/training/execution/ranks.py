"""A run under torchrun. Rank 0 alone has the loop, the folder, the callbacks and the evaluations.

It is the leader, and calls each rank's `Shard`. So the clock, callbacks, signals and checkpoints have one owner, at the
price of an exchange at every step. Agents need no code for it: `batch.mean`, the optimisers and the normalisers call
core/ranks.py, which does nothing in a single process.
"""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from canter.accel.devices import using_threads
from canter.accel.engine import Engine
from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.console import StopRequest
from canter.core.errors import RunError, SettingError
from canter.core.marks import active_engine
from canter.core.random import Random
from canter.core.ranks import Ranks, active_ranks, own_device
from canter.core.records import Episode
from canter.core.seeds import derive_seed
from canter.nets.optimizers import Optimizer
from canter.policies.policy import policy_of
from canter.policies.sharing import origin_of
from canter.policies.weights import load_arrays, registered_state, whole_state
from canter.runs.config import Config
from canter.runs.settings import CHANGEABLE
from canter.state.outline import Outline
from canter.state.restoring import with_gone
from canter.state.tracked import pack, tracked
from canter.training.agent_group import AgentGroup, build_agents
from canter.training.callbacks import Callbacks
from canter.training.clock import Clock
from canter.training.evaluator import Evaluations
from canter.training.execution.inline import Execution, Setup
from canter.training.execution.updater import Updater
from canter.training.sources.collector import Collected
from canter.training.sources.environments import EnvSource
from canter.training.sources.source import SOURCE_KEY, Source, source_state
from canter.training.sources.teams import AnyCollector, TeamCollector
from canter.training.wrap_up import Run


class Edits:
    """Finds what a callback changes in the leader's agent from now on, so that the other ranks can do the same."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._before = agent, tracked(agent).outline(agent)
        self._marks = _marks(self._before)

    def since(self) -> dict[str, Array]:
        """What has changed, as `Tracked.restore` takes it. Empty if nothing has."""
        outline = tracked(self._agent).outline(self._agent)
        changed = {
            place: with_gone(outline.entries[place], self._before.entries.get(place, {}).get("attributes", []))
            for place, mark in _marks(outline).items()
            if mark != self._marks.get(place)
        }
        if not changed:
            return {}
        weights = {name: each for name, each in registered_state(self._agent).items() if f"self.{name}" in changed}
        return weights | pack(outline, changed)


class VariableEdits:
    """The same for the globals, closures and class attributes that it reads, which a callback can always reach."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._marks = self._now()

    def since(self) -> dict[str, Array]:
        changed = [place for place, mark in self._now().items() if mark != self._marks.get(place)]
        if not changed:
            return {}
        outline = tracked(self._agent).outline(self._agent)
        return pack(outline, {place: outline.entries[place] for place in changed if place in outline.entries})

    def _now(self) -> dict[str, str]:
        return _marks(Outline({place: each.get() for place, each in tracked(self._agent).code.variables.items()}))


def _marks(outline: Outline) -> dict[str, str]:
    return {place: outline.mark(place) for place in outline.entries}


def check_shareable(config: Config, count: int) -> None:
    settings, problem = config.agent, None
    split = {"num_envs": settings.num_envs, "batch_size": settings.needs().batch_size}
    if settings.needs().replay:
        problem = f"{config.algorithm} learns from a replay. Use an agent with rollouts, such as ppo, a2c or pqn"
    elif config.run.teacher is not None or config.run.data is not None:
        problem = "cloning takes one process. Train the start alone, and give that run as init_from"
    elif config.run.asynchronous:
        problem = "ranks learn in step. Leave asynchronous out"
    for name, size in split.items():
        if size % count and name not in settings.inapplicable():
            problem = problem or f"{name}={size} counts all ranks. Make it a multiple of {count}"
    if problem:
        raise SettingError(f"This run cannot be shared among {count} ranks: {problem}.")


def share_of(config: Config, ranks: Ranks) -> Config:
    """What this rank's environments are made from. Those of all ranks have different seeds and indices."""
    count, tasks = config.agent.num_envs // ranks.count, tuple(map(copy.copy, config.tasks))
    for task in tasks:
        task.first_index = ranks.rank * count
    run = dataclasses.replace(config.run, seed=seed_of(config, ranks), steps=-(-config.run.steps // ranks.count))
    return dataclasses.replace(config, tasks=tasks, run=run, agent=dataclasses.replace(config.agent, num_envs=count))


def seed_of(config: Config, ranks: Ranks) -> int:
    return derive_seed(config.run.seed, "rank", ranks.rank) if ranks.rank else config.run.seed


class StepReport(NamedTuple):
    steps: int
    episodes: Sequence[Episode]
    is_full: bool  # Its rollout has all its transitions.


class Shard:
    """One rank's share of the run. The leader calls each of these methods on every rank."""

    def __init__(self, ranks: Ranks, setup: Setup, group: AgentGroup, collector: AnyCollector) -> None:
        config = setup.config
        if len(setup.source.groups) > 1:
            raise SettingError("Ranks share one policy, and these agents have several. Train them without torchrun.")
        if not any(isinstance(module, Optimizer) for module in group.agent.modules()):
            raise SettingError(f"Ranks share gradients, and {config.algorithm} has none. Train it without torchrun.")
        self._ranks, self._source, self._engine = ranks, setup.source, setup.engine
        self._group, self._collector, self.set_prices = group, collector, group.updater.set_prices
        self.keep_whole_info, self.call = setup.source.keep_whole_info, setup.source.call
        # Acting differs between ranks. What `learn` draws does not, since it may decide which updates are made.
        group.collector.random = Random(seed_of(config, ranks), "acting", setup.engine.choices.device)

    def collect(self, step: int) -> StepReport:
        self._group.schedules.move_to(step)
        return StepReport(*self._source.collect(self._collector, step), self.is_full())

    def restart(self) -> None:
        self._source.restart(self._collector)

    def decisions(self) -> int:
        assert isinstance(self._collector, TeamCollector)
        return self._collector.decisions

    def is_full(self) -> bool:
        return self._group.updater.rollout_is_full

    def learn(self, step: int) -> list[tuple[dict[str, Any], int]]:
        """The metrics of a round, each with its update's number. No rank may stop for a callback in the middle."""
        updater = self._group.updater
        self._group.schedules.move_to(step)
        sharing, compiling = active_ranks.set(self._ranks), active_engine.set(None)  # Compiled code cannot talk.
        try:
            return [(updater.copy(metrics), updater.updates) for metrics in updater.learn(step)]
        finally:
            active_engine.reset(compiling)
            active_ranks.reset(sharing)

    def edit(self, changed: dict[str, Array]) -> None:
        tracked(self._group.agent).restore(self._group.agent, changed)

    def state_dict(self) -> dict[str, Any]:
        storage, state = self._group.storage, self._group.state_dict()
        rows = {"first_row": storage.start, "rows": storage.read(storage.start, storage.stop)}
        return state | rows | {SOURCE_KEY: self._source.state_dict()} | self._engine.generators.state_dict()

    def start(self, state: dict[str, Any] | None, leaders: dict[str, Any], withhold_calls: str | None) -> str | None:
        """Starts anew or from `state`, with what that lacks from the leader. Gives the reason if it is not exact."""
        group = self._group
        if state is not None:  # First, since a team's collector knows of rows that the storage no longer holds.
            group.storage.clear(state["first_row"])
            group.storage.write(state["first_row"], state["rows"])
        weights = leaders["agent"] | (state or {}).get("own_weights", {})
        group.load_state_dict(group.state_dict() | leaders | (state or {}) | {"agent": weights})
        reason = self._source.start(self._collector, source_state(state, withhold_calls))
        if state is not None:
            self._engine.generators.load_state_dict(state)
        return reason


class RanksExecution(Execution):
    """All ranks take each step together. One whose rollout is full waits for the others, and then all learn."""

    def __init__(self, ranks: Ranks, setup: Setup) -> None:
        super().__init__(setup, uneven=True)
        self.ranks, self.rank_count, self.everyone = ranks, ranks.count, range(ranks.count)
        self.source = RanksSource(self, setup.source)
        self._shard, self._callbacks = Shard(ranks, setup, self.groups[0], self.collector), setup.callbacks
        self._edits: Edits | None = None
        self._variable_edits: VariableEdits | None = None
        self._saved: Sequence[dict[str, Any] | None] = [None] * len(ranks.followers)
        self.is_full = [False] * ranks.count
        own, followers = shared_facts(setup), ranks.followers
        for rank, theirs in zip(followers, self.ask(followers, "build", setup.engine.choices), strict=True):
            if differing := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
                raise SettingError(
                    f"Ranks 0 and {rank} differ in {', '.join(differing)}. Give every rank the same settings, "
                    "the seed included: Canter gives each its own environments."
                )

    def ask(self, ranks: Iterable[int], method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of these ranks' shards, all at the same time."""
        edits, self._edits = (self._variable_edits, self._edits), None
        for changed in filter(None, [each.since() for each in edits if each]):
            self._call(self.ranks.followers, "edit", (changed,), {})
        answers = self._call(ranks, method, args, kwargs)
        if self._callbacks.named and tracked(agent := self.groups[0].agent).code.variables:
            self._variable_edits = VariableEdits(agent)
        return answers

    def _call(self, ranks: Iterable[int], method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        for rank in filter(None, ranks):
            self.ranks.send(rank, (method, args, kwargs))
        return [self.ranks.receive(rank) if rank else getattr(self._shard, method)(*args, **kwargs) for rank in ranks]

    def start_followers(self) -> list[str | None]:
        """Gives each one's reason, if its resume is not exact."""
        own, withheld = self.groups[0].state_dict(), self._callbacks.reason_to_withhold_calls
        del own["collector"]
        for rank, saved in zip(self.ranks.followers, self._saved, strict=True):
            self.ranks.send(rank, ("start", (saved, own, withheld), {}))
        reasons = [self.ranks.receive(rank) for rank in self.ranks.followers]
        self._variable_edits = None  # Each rank has restored its own.
        self.is_full = self.ask(self.everyone, "is_full")
        return reasons

    def run_due(self, step: int) -> Iterator[dict[str, float]]:
        self.set_schedules()
        if all(self.is_full):
            updates, *_ = self.ask(self.everyone, "learn", step)
            self.is_full = self.ask(self.everyone, "is_full")
            for metrics, number in updates:
                yield Updater.read(metrics, number, step)

    def set_prices(self, prices: Mapping[str, float]) -> None:
        self.ask(self.everyone, "set_prices", prices)

    def lend(self) -> None:
        super().lend()
        self._edits = self._edits or Edits(self.groups[0].agent)

    def count_decisions(self) -> int:
        return sum(self.ask(self.everyone, "decisions"))

    def state_dict(self) -> dict[str, Any]:
        followers, state = self.ask(self.ranks.followers, "state_dict"), super().state_dict()
        for each in followers:  # Only what is its own, such as the statistics of a batch norm.
            weights, ours = each.pop("agent"), state["agent"]
            each["own_weights"] = {
                name: weights[name] for name in weights if not np.array_equal(weights[name], ours[name])
            }
        return state | {"followers": followers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved = state["followers"]


class RanksSource(Source):
    """The environments of all ranks, as the leader's loop sees them. Each rank collects from its own."""

    def __init__(self, leader: RanksExecution, own: Source) -> None:
        super().__init__(own.groups, own.time_step)
        self._leader, self._own, self.fingerprint = leader, own, own.fingerprint

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> str | None:
        reasons = [self._own.start(collector, state), *self._leader.start_followers()]
        return next(filter(None, reasons), None)

    def collect(self, collector: AnyCollector, step: int) -> Collected:
        leader = self._leader
        stepping = [rank for rank, is_full in enumerate(leader.is_full) if not is_full]
        reports: dict[int, StepReport] = dict(zip(stepping, leader.ask(stepping, "collect", step), strict=True))
        for rank, report in reports.items():
            leader.is_full[rank] = report.is_full
        self.restarts_due = [rank for rank, report in reports.items() if report.episodes]
        steps = sum(report.steps for report in reports.values())
        episodes = (episode for report in reports.values() for episode in report.episodes)
        return steps, [dataclasses.replace(episode, step=step + steps) for episode in episodes]

    def restart(self, collector: AnyCollector) -> None:
        self._leader.ask(self.restarts_due, "restart")

    def state_dict(self) -> dict[str, Any]:
        return self._own.state_dict()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        answers = self._leader.ask(self._leader.everyone, "call", name, *args, **kwargs)
        return [each for results in answers for each in results]

    def keep_whole_info(self) -> None:
        self._leader.ask(self._leader.everyone, "keep_whole_info")

    def attach_evaluations(self, evaluations: Evaluations) -> None:
        self._own.attach_evaluations(evaluations)


_OWN = (CHANGEABLE - {"steps"}) | {"out"}  # Settings in which ranks may differ.


def shared_facts(setup: Setup) -> dict[str, Any]:
    """What all ranks must agree on."""
    config, source = setup.config, setup.source
    settings = {name: str(value) for name, value in config.split().stored.items() if name not in _OWN}
    spaces, count = [group.codec.to_json() for group in source.groups], len(source.time_step.first)
    return settings | {"the algorithm": config.algorithm, "their spaces": spaces, "their environments": count}


def dismiss_followers(ranks: Ranks, run: Run | None) -> None:
    """The leader's last word: the finished run, or None if it was interrupted."""
    names = {field.name for field in dataclasses.fields(Run)} - {"policy", "agents"}
    parts = run and {name: getattr(run, name) for name in names}
    for rank in ranks.followers:
        ranks.send(rank, ("leave", (parts, run and whole_state(run.agent)), {}))


def follow(config: Config, ranks: Ranks) -> Run:
    """Gives the same run as the leader does."""
    request = StopRequest()
    with ExitStack() as resources:
        resources.enter_context(request.listening())  # The leader decides when to stop, and first asks for the state.
        source = EnvSource(share_of(config, ranks))
        resources.callback(source.close)
        with using_threads(1):
            agents = build_agents(config, source.groups)
        _, (choices,), _ = ranks.receive(0)  # The first call, `build`, brings the leader's choice of engine.
        choices = dataclasses.replace(choices, device=own_device(choices.device.partition(":")[0]))
        agents, engine = [agent.to(choices.device) for agent in agents], Engine(choices, seed_of(config, ranks))
        setup = Setup(config, Callbacks(()), Clock(config, request), engine, source, agents)
        own = Execution(setup, uneven=True)
        resources.callback(own.close)
        resources.enter_context(engine)
        shard = Shard(ranks, setup, own.groups[0], own.collector)
        ranks.send(0, shared_facts(setup))

        method, args, kwargs = ranks.receive(0)
        while method != "leave":
            result = getattr(shard, method)(*args, **kwargs)
            ranks.send(0, None if method == "learn" else result)
            method, args, kwargs = ranks.receive(0)
        parts, weights = args
        if parts is None:
            if request.signal is not None:
                request.leave()
            raise RunError("Rank 0 was interrupted, and has saved the run. The same command continues it.")
        load_arrays(agents[0], weights)
        policy = policy_of(source.groups, [agents[0].clone().cpu().eval()], origin=origin_of(config))
        return Run(policy=policy, agents={source.groups[0].name: agents[0]}, **parts)
