"""Chooses the actions of a source's streams, and turns their time steps into stored rows and finished episodes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.footprint import check_batches_fit
from canter.agents.imitation import TEACHER_ACTION
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array, adder, send
from canter.core.errors import RunError, SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Episode
from canter.envs.stepping.time_step import TimeStep
from canter.experience.batches import CHANNELS
from canter.experience.experience import make_storage
from canter.nets.layers import evaluating
from canter.runs.config import Config
from canter.training.clock import Clock
from canter.training.examples.teacher import Teacher

Tensors = dict[str, Tensor]
Collected: TypeAlias = tuple[int, Sequence[Episode]]  # How many steps were taken, and the episodes that they ended.
Ended: TypeAlias = Mapping[int, dict[Any, Any]]  # The last info of each stream whose episode has ended.


class Actor(nn.Module):
    """Reads the time step, and refills `outputs`: `action`, `legal`, `extras/...`, `parts/...` and `memory/...`."""

    def __init__(self, agent: Agent, time_step: TimeStep, device: str, warms_up: bool) -> None:
        super().__init__()
        self.stateful = StatefulPolicy(agent, critics=True).to(device)
        self.device, self.count = device, len(time_step.first)
        self.leaves = {name: torch.from_numpy(leaf) for name, leaf in time_step.obs.items()}
        self.mask = None if time_step.mask is None else torch.from_numpy(time_step.mask)
        self.warming = torch.zeros((), dtype=torch.bool) if warms_up else None
        self.memory = self.stateful.initial_memory(self.count)
        with torch.random.fork_rng(devices=[]):
            examples = self._decide(*self._sent(), Random(0, device=device))
        self.buffers_out = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in examples.items()}
        self.buffers_out.update({f"memory/{name}": value for name, value in self.memory.items()})
        self.outputs: dict[str, Array] = {name: buffer.numpy() for name, buffer in self.buffers_out.items()}
        if device != "cpu":
            self.step = self.step_on_device  # type: ignore[method-assign]

    def group(self, prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in self.outputs.items() if name.startswith(prefix)}

    @tensor_only
    def step(self, random: Random) -> None:
        for name, value in self._decide(self.leaves, self.mask, self.memory, self.warming, random).items():
            self.buffers_out[name].copy_(value)

    def step_on_device(self, random: Random) -> None:
        """The transfers stay outside the marked method, since a CUDA graph cannot wait for them."""
        for name, value in self.decide(*self._sent(), random).items():
            self.buffers_out[name].copy_(value)

    def _sent(self) -> tuple[Tensors, Tensor | None, Tensors, Tensor | None]:
        device = torch.device(self.device)
        leaves, memory = ({name: send(x, device) for name, x in group.items()} for group in (self.leaves, self.memory))
        mask, warming = (None if x is None else send(x, device) for x in (self.mask, self.warming))
        return leaves, mask, memory, warming

    @tensor_only
    def decide(self, *inputs: Any) -> Tensors:
        return self._decide(*inputs)

    def _decide(
        self, leaves: Tensors, mask: Tensor | None, memory: Tensors, warming: Tensor | None, random: Random
    ) -> Tensors:
        with evaluating(self.stateful.agent):
            decision, memory, allowed = self.stateful.decide(leaves, mask, memory, random, greedy=False)
        action = decision.action
        self._check(action)
        if warming is not None:
            action = torch.where(warming, self.stateful.actions.uniform(self.count, allowed, random), action)
        groups = {"extras": decision.extras, "parts": self.stateful.actions(action), "memory": memory}
        outputs = {f"{kind}/{name}": each for kind, group in groups.items() for name, each in group.items()}
        legal = {} if mask is None else {"legal": self.stateful.actions.obeys(action, mask)}
        return {"action": action} | legal | outputs

    def _check(self, action: Tensor) -> None:
        actions = self.stateful.actions
        width = () if actions.as_index else (len(actions.spaces.choices) + actions.spaces.numbers,)
        expected = (self.count, *width), torch.float32 if actions.spaces.numbers else torch.int64
        if (action.shape, action.dtype) != expected:
            raise SettingError(
                f"{type(self.stateful.agent).__name__}.act gave {action.dtype} actions of shape {tuple(action.shape)}, "
                f"but {self.count} environments with this action space need {expected[1]} of shape {expected[0]}."
            )


class Collector:
    """A source calls `begin` where episodes start, and then `act` and `record` in turn.

    It is quickest if every time step is the one that it was built with, refilled. Any other is copied into that.
    """

    holds_episodes_back = False  # Then `release` gives them later.
    teacher: Teacher | None = None

    def __init__(self, agent: Agent, time_step: TimeStep, config: Config, device: str, uneven: bool = False) -> None:
        """With `uneven`, a stream may stand still while the others go on."""
        self.time_step, self.count, needs = time_step, len(time_step.first), config.needs()
        check_batches_fit(agent, self.count, device)
        self._random_until = needs.random_steps
        self.actor = actor = Actor(agent, time_step, device, warms_up=self._random_until > 0)
        self.random = Random(config.run.seed, "acting", device)
        self.parts = actor.group("parts/")
        self._warming: Any = None if actor.warming is None else actor.warming.numpy().data
        self._legal = actor.outputs.get("legal", True)
        self._memory = actor.group("memory/")
        self.ticks = 0  # Steps of all the streams together.
        self.returns, self.began = np.zeros(self.count), np.zeros(self.count, np.int64)
        self._add_rewards = adder(self.returns, time_step.reward)
        self.totals = {name: np.zeros(self.count) for name in time_step.channels}
        self._add_channels = [adder(self.totals[name], amounts) for name, amounts in time_step.channels.items()]
        costs = {name: time_step.channels[name] for name in config.run.limits}
        groups = {
            "obs/": time_step.obs,
            "info/": time_step.info,
            CHANNELS: {name: _channel(time_step, name) for name in needs.channels if name not in costs} | costs,
            "extras/": actor.group("extras/"),
            "carry/": {name: self._memory[name] for name in actor.stateful.carry_shapes},
        }
        self._takes_any_actions = needs.any_actions
        self._label = np.zeros_like(actor.outputs["action"])
        groups["extras/"] |= {} if config.run.teacher is None else {TEACHER_ACTION: self._label}
        columns = {prefix + name: array for prefix, group in groups.items() for name, array in group.items()}
        columns |= {name: getattr(time_step, name) for name in ("first", "reward", "terminated", "truncated")}
        columns |= {"action": actor.outputs["action"]} | ({} if time_step.mask is None else {"mask": time_step.mask})
        self.columns = columns | self._more_columns(columns)
        self.storage = make_storage(self.columns, needs, uneven)
        self.inbox = self.storage  # Where new rows go. It is another storage while a second thread reads this one.

    def _more_columns(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {}

    def act(self, step: int) -> dict[str, Array]:
        """The parts of every stream's next action. They are refilled by the next call."""
        if self._warming is not None:
            self.set_warming(step)
        self.actor.step(self.random)
        if not self._legal:
            self.check_legal(step)
        if self.teacher is not None and (advice := self.teacher.advise(step)):
            parts, is_taken = advice
            self._label[...] = self.actor.stateful.actions.from_parts(parts).numpy(force=True)
            if is_taken.any():
                self.actor.outputs["action"][is_taken] = self._label[is_taken]
                for name, part in parts.items():
                    self.parts[name][is_taken] = part[is_taken]
        return self.parts

    def set_warming(self, step: int) -> float:
        """Says whether the actions from this step on are random ones, and gives the step at which that changes."""
        if self._warming is not None:
            self._warming[()] = step < self._random_until
        return self._random_until if step < self._random_until else math.inf

    def check_legal(self, step: int) -> None:
        if not self._legal:
            raise RunError(
                f"The agent chose an illegal action at step {step:,}. Its `act` must obey obs.mask, as "
                "canter.maths.masks.mask_scores does. If it does, its network's outputs are no longer finite."
            )

    def note_executed(self, parts: Mapping[str, Array]) -> None:
        """Before `record`: what was really done, in place of the last actions.

        An agent that must have drawn its actions keeps its own. To it the override is part of the environment.
        """
        if self._takes_any_actions:
            self.actor.outputs["action"][...] = self.actor.stateful.actions.from_parts(parts).numpy(force=True)

    def begin(self, time_step: TimeStep, streams: Sequence[int]) -> None:
        """Stores these streams' observations, as the first of new episodes."""
        self.time_step.fill_from(time_step)
        self._forget(streams)
        self._store(streams)

    def record(self, time_step: TimeStep, step: int, ended: Ended, taken: int | None = None) -> Collected:
        """Stores what the last actions led to. If fewer steps were `taken`, some streams spent theirs on a reset."""
        self.time_step.fill_from(time_step)
        self._add_rewards()
        for add in self._add_channels:
            add()
        self.ticks += 1
        if taken is None:
            taken = self.count
        elif taken < self.count:
            self._forget(np.flatnonzero(time_step.first).tolist())
        self._store_all()
        return taken, self._end(ended, step + taken) if ended else ()

    def release(self, clock: Clock) -> Iterator[Episode]:
        yield from ()

    def close(self) -> None:
        pass

    def _store(self, streams: Sequence[int]) -> None:
        self.inbox.append(streams)

    def _store_all(self) -> None:
        self.inbox.append_all()

    def _end(self, ended: Ended, step: int) -> list[Episode]:
        return [self.episode(stream, step, info) for stream, info in ended.items()]

    def episode(self, stream: int, step: int, info: dict[Any, Any]) -> Episode:
        totals = {name: total.item(stream) for name, total in self.totals.items()}
        return Episode(step, self.returns.item(stream), self.ticks - self.began.item(stream), info, totals=totals)

    def _forget(self, streams: Sequence[int]) -> None:
        if self.teacher is not None:
            self.teacher.reset(streams)
        for stream in streams:
            self.returns[stream], self.began[stream] = 0, self.ticks
            for memory in (*self._memory.values(), *self.totals.values()):
                memory[stream] = 0

    def _arrays(self) -> dict[str, Array]:
        label = {} if self.teacher is None else {TEACHER_ACTION: self._label}
        totals = {f"totals/{name}": total for name, total in self.totals.items()}
        return self.actor.outputs | {"returns": self.returns, "began": self.began} | label | totals

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": self._arrays(), "ticks": self.ticks, "random": self.random.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self._arrays().items():
            array[...] = state["arrays"][name]
        self.ticks = state["ticks"]
        self.random.load_state_dict(state["random"])


def _channel(time_step: TimeStep, name: str) -> Array:
    if time_step.asked is not None:
        raise SettingError(f"The reward channel {name!r} cannot apply to a team: an agent that waits gets no info.")
    if name not in time_step.info or time_step.info[name].ndim != 1:
        raise SettingError(f"The agent learns from info[{name!r}], which must be one number. Add it to info_keys.")
    return time_step.info[name]
