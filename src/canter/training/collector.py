"""Turns what environments hand over into rows of the journal, and into finished episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.agents.agent import Agent
from canter.core.arrival import Array, Arrival
from canter.core.errors import RunError
from canter.core.random import Random
from canter.runs.config import Config
from canter.training.actor import Actor
from canter.training.capacity import make_journal


@dataclass(frozen=True)
class Episode:
    step: int  # The run's clock when it ended.
    return_: float  # The undiscounted sum of raw rewards.
    length: int
    info: dict[str, float] = field(default_factory=dict)  # The entries that `log_info` names, and `is_success`.


class Collector:
    def __init__(self, agent: Agent, arrival: Arrival, config: Config, device: str) -> None:
        self.arrival, self.count = arrival, len(arrival.first)
        self.warmup_steps: int = getattr(config.agent, "warmup_steps", 0)
        self.actor = actor = Actor(agent, arrival, device, warms_up=self.warmup_steps > 0)
        self.random = Random(config.run.seed, "acting", device)
        self.parts = actor.group("parts/")
        self._warming = None if actor.warming is None else actor.warming.numpy()
        self._legal = actor.outputs.get("legal", True)
        self._memory = actor.group("memory/")
        self._ticks = 0  # Steps of all the streams together.
        self._returns, self._began = np.zeros(self.count), np.zeros(self.count, np.int64)
        groups = {
            "obs": arrival.obs,
            "info": arrival.info,
            "extras": actor.group("extras/"),
            "carry": {name: self._memory[name] for name in actor.pilot.carry_shapes},
        }
        columns = {f"{kind}/{name}": array for kind, group in groups.items() for name, array in group.items()}
        columns |= {name: getattr(arrival, name) for name in ("first", "reward", "terminated", "truncated")}
        columns |= {"action": actor.outputs["action"]} | ({} if arrival.mask is None else {"mask": arrival.mask})
        self.journal = make_journal(columns, config.agent)
        self.inbox = self.journal  # Where new rows go. It is another journal while a second thread reads this one.

    def act(self, step: int) -> dict[str, Array]:
        """The parts of every stream's next action. They are refilled by the next call."""
        if self._warming is not None:
            self._warming[()] = step < self.warmup_steps
        self.actor.step(self.random)
        if not self._legal:
            raise RunError(
                f"The agent chose an illegal action at step {step:,}. Its `act` must obey obs.mask, as "
                "canter.maths.masks.mask_scores does. If it does, its network's outputs are no longer finite."
            )
        return self.parts

    def begin(self, streams: Sequence[int]) -> None:
        """Records that these streams' arrivals are the first of new episodes."""
        self._forget(streams)
        self.inbox.append(streams)

    def record(self, steps_taken: int) -> None:
        """Records every stream's arrival. Those beyond `steps_taken` spent the step on a reset."""
        self._returns += self.arrival.reward
        self._ticks += 1
        if steps_taken < self.count:
            self._forget(np.flatnonzero(self.arrival.first).tolist())
        self.inbox.append_all()

    def episode(self, stream: int, step: int, info: dict[str, float]) -> Episode:
        return Episode(step, self._returns.item(stream), self._ticks - self._began.item(stream), info)

    def _forget(self, streams: Sequence[int]) -> None:
        for stream in streams:
            self._returns[stream], self._began[stream] = 0, self._ticks
            for memory in self._memory.values():
                memory[stream] = 0

    def _arrays(self) -> dict[str, Array]:
        return self.actor.outputs | {"returns": self._returns, "began": self._began}

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": self._arrays(), "ticks": self._ticks, "random": self.random.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self._arrays().items():
            array[...] = state["arrays"][name]
        self._ticks = state["ticks"]
        self.random.load_state_dict(state["random"])
