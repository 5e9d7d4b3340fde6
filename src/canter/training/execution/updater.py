"""Calls the agent's `learn` when it is due, and checks what it gives back."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from canter.accel.bfloat16 import in_bfloat16
from canter.agents.agent import Agent
from canter.agents.footprint import is_out_of_memory, remedy
from canter.agents.registry import algorithm_name
from canter.agents.settings import follow_schedules
from canter.core.errors import DivergedError, SettingError
from canter.core.marks import MethodRunner, active_engine
from canter.core.random import Random
from canter.core.records import Batch, Metrics, borrowed
from canter.core.seeds import derive_generator
from canter.experience.batches import BatchSpec
from canter.experience.experience import Experience
from canter.experience.replay import ROW, Replay
from canter.experience.rollout import Rollout
from canter.experience.sampler import NothingToSampleError
from canter.experience.storage import Storage
from canter.runs.config import Config
from canter.training.examples.logged import LoggedData
from canter.training.examples.phases import Phases
from canter.training.examples.warm_start import WarmStart, make_warm_start
from canter.training.execution.schedule import choose_schedule
from canter.training.execution.stores import Stores
from canter.transforms.chain import Transforms
from canter.transforms.context import Context


class Updater:
    """Gives the agent the stores that it needs, and runs its rounds when they are due."""

    def __init__(
        self,
        agent: Agent,
        storage: Storage,
        streams: int,
        config: Config,
        device: str,
        uneven: bool = False,
        data: LoggedData | None = None,
        phases: Phases | None = None,
    ) -> None:
        """With `uneven`, the storage does not get one transition for each step of the clock."""
        self.agent, self.storage, self._device = agent, storage, device
        needs, seed = config.needs(), config.run.seed
        spec = BatchSpec(needs.gamma, needs.frames, needs.sequence_steps, clip_reward=needs.clip_reward, device=device)
        if needs.rollout and config.run.late_reward is not None:
            raise SettingError(
                f"late_reward cannot apply to {algorithm_name(type(agent))}: it learns from fresh rollouts, which "
                "cannot wait for their rewards. Use an agent with a replay, such as dqn or sac."
            )
        self.transforms = Transforms(Context(agent, config, storage, spec, streams))
        self._generator = generator = derive_generator(seed, "sampling")
        pipeline, self._rollout, self._replay = self.transforms.pipeline, None, None
        if needs.rollout:
            self._rollout = Rollout(
                storage, spec, generator, needs.rollout.steps, streams, uneven=uneven, pipeline=pipeline
            )
        stores = Stores(storage, spec, data, config.run.data_share)
        if needs.replay:
            self._replay = stores.replay(needs.replay, generator, pipeline)
        self.warm_start: WarmStart | None = None
        if config.is_taught and phases:
            examples = stores.examples(derive_generator(seed, "examples"), config.run.teacher is not None)
            self.warm_start = make_warm_start(agent, examples, phases, config)
        self._data = None if data is None or data.storage is storage else data.storage
        self._has_teacher = config.run.teacher is not None
        self._budget, self._after_update = config.run.steps, list(self.transforms.after_update)
        self._after_update += [self.warm_start.after_update] if self.warm_start else []
        self._schedule = choose_schedule(needs, storage, self._rollout, config.run)
        self.due, self.period = self._schedule.due, self._schedule.period
        self._prioritizer = Prioritizer(self._replay) if self._replay and self._replay.priorities else None
        self._experience = Experience(self._rollout, self._replay, Random(seed, "learning", device))
        self._experience.held_out = stores.held_out(generator)
        self._uses_bfloat16 = config.run.precision == "bfloat16"
        self._is_scheduled = bool(self._replay and (self._replay.priorities or self._replay.n_step > 1))

    @property
    def updates(self) -> int:
        return self._experience.updates

    @property
    def has_learned(self) -> bool:
        return bool(self.updates or (self.warm_start and self.warm_start.cloned))

    @property
    def rollout_is_full(self) -> bool:
        return self._rollout is not None and self._rollout.waiting > 0

    def start_from_data(self) -> bool:
        """Before a new run's first step. Gives whether that has left the agent a clone of the data."""
        if self._data is None:
            return False
        self.transforms.normalizers.measure(self._data)
        if self.warm_start is None or self._has_teacher:
            return False
        self.warm_start.clone(0)
        return True

    def learn(self, step: int) -> Iterator[Metrics]:
        """Runs the rounds that are due, and yields the metrics of each update, for `read`."""
        experience = self._experience
        rounds, self.due = self._schedule.rounds(step), self._schedule.due
        if not (rounds and self.storage.stop):  # The agents of a group may all appear late.
            return
        self.transforms.before_learning(experience)
        for _ in range(rounds):
            experience.previous_step, experience.step, experience.is_last = experience.step, step, step >= self._budget
            try:
                yield from self._round()
            except NothingToSampleError:
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                advice = remedy(self.agent.spaces, self.agent.given_settings)
                raise SettingError(f"An update ran out of memory, at step {step:,}. {advice}") from error
        if self._replay is not None:
            self._replay.rest()
        if not (self.warm_start and self.warm_start.freezes_statistics):
            self.transforms.after_learning()
        if self.warm_start:  # Last, since the first steps of its own move the statistics that the clone relies on.
            with suppress(NothingToSampleError):
                self.warm_start.clone(step)

    def prefetching(self) -> AbstractContextManager[None]:
        return self._replay.prefetching() if self._replay else nullcontext()

    def _round(self) -> Iterator[Metrics]:
        agent, experience, prioritizer = self.agent, self._experience, self._prioritizer
        if self._is_scheduled:
            follow_schedules(agent.settings, experience.replay)
        if self._rollout is not None:
            self._rollout.advance()
        if self.warm_start and not self.warm_start.before_round(experience):
            return
        updates = agent.learn(experience)
        if not isinstance(updates, Iterator):
            raise SettingError(f"{type(agent).__name__}.learn must `yield` the metrics of each update.")
        if prioritizer:
            updates = prioritizer.watching(updates)
        for metrics in in_bfloat16(updates) if self._uses_bfloat16 else updates:
            experience.updates += 1
            if not isinstance(metrics, dict):
                raise SettingError(f"{type(agent).__name__}'s update must give a dict of metrics, not {metrics!r:.60}.")
            if prioritizer and "priority" not in metrics:
                raise SettingError(
                    f"priority_exponent cannot apply to {type(agent).__name__}: its updates must give a metric "
                    "named `priority`, with the size of each sample's error."
                )
            if prioritizer:
                prioritizer.assign(metrics["priority"])
            for after_update in self._after_update:
                metrics = {**metrics, **after_update()}
            yield metrics

    @staticmethod
    def copy(metrics: dict[str, Any]) -> dict[str, Any]:
        """An update's metrics as they are now, to `read` after further updates."""
        return {name: x.detach().clone() if isinstance(x, torch.Tensor) else x for name, x in metrics.items()}

    @staticmethod
    def read(metrics: dict[str, Any], update: int, step: int) -> dict[str, float]:
        """An update's metrics as numbers. One that is not finite stops the run."""
        try:
            numbers = {
                name: value if isinstance(value, (int, float)) else value.item()
                for name, value in metrics.items()
                if name != "priority"
            }
        except (RuntimeError, ValueError):
            shapes = {name: tuple(getattr(value, "shape", ())) for name, value in metrics.items() if name != "priority"}
            raise SettingError(
                f"Each metric must be one number, but their shapes are {shapes}. Use batch.mean."
            ) from None
        if not math.isfinite(sum(numbers.values())):
            faults = " and ".join(f"{name} became {x}" for name, x in numbers.items() if not math.isfinite(x))
            raise DivergedError(
                f"The run stopped because {faults} in update {update:,}, at step {step:,}. The last checkpoint "
                "is as it was. Lower lr, set max_grad_norm, turn on normalize_obs and normalize_reward, "
                "or look for a log or a division in your own equations.",
                step,
            )
        return numbers

    def state_dict(self) -> dict[str, Any]:
        return (
            self._schedule.state_dict()
            | self.transforms.state_dict()
            | ({"warm_start": self.warm_start.state_dict()} if self.warm_start else {})
            | {
                "updates": self.updates,
                "learned_at": self._experience.step,
                "rollout_used": self._rollout.used if self._rollout else 0,
                "replay": self._replay.sampler.state_dict() if self._replay else {},
                "kept": {name: tensor.numpy(force=True) for name, tensor in self._experience.kept.items()},
                "return_range": self._experience.return_range,
                "sampling": self._generator.bit_generator.state,
                "random": self._experience.random.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule.load_state_dict(state)
        self.transforms.load_state_dict(state)
        if self.warm_start:
            self.warm_start.load_state_dict(state["warm_start"])
        self.due, self._experience.updates = self._schedule.due, state["updates"]
        self._experience.step, self._experience.return_range = state["learned_at"], tuple(state["return_range"])
        if self._replay is not None:
            self._replay.sampler.load_state_dict(state["replay"])
        self._experience.kept = {name: torch.tensor(each, device=self._device) for name, each in state["kept"].items()}
        if self._rollout is not None:
            self._rollout.used = state["rollout_used"]
        self._generator.bit_generator.state = state["sampling"]
        self._experience.random.load_state_dict(state["random"])


class Prioritizer:
    """Errors belong to the first batch that was given to the marked method that returned them.

    If `learn` has worked on them since, or computed them itself, they belong to the batch that it used last.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        # Since the last update, the rows of the last batch that gave errors, went to a method, and was looked into.
        self._scored: Tensor | None = None
        self._given: Tensor | None = None
        self._looked_into: Tensor | None = None
        replay.on_first_look = self._note_look

    def watching(self, updates: Iterator[Metrics]) -> Iterator[Metrics]:
        while True:
            self._scored = self._given = self._looked_into = None
            token = active_engine.set(functools.partial(self._call, active_engine.get()))
            try:
                metrics = next(updates)
            except StopIteration:
                return
            finally:
                active_engine.reset(token)
            yield metrics

    def assign(self, errors: Tensor) -> None:
        sources = (getattr(errors, ROW, None), self._scored, self._given, self._looked_into)
        fitting = (rows for rows in sources if rows is not None and rows.shape == errors.shape)
        self._replay.prioritize(errors, next(fitting, None))

    def _note_look(self, batch: Batch) -> None:
        self._looked_into = batch.extras[ROW]

    def _call(
        self, engine: MethodRunner | None, method: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        token = active_engine.set(engine)  # Compiled code would not show the calls that this one makes.
        try:
            result = engine(method, module, args, kwargs) if engine else method(module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        for given in (*args, *kwargs.values()):
            if isinstance(given, Batch) and (rows := borrowed(given).extras.get(ROW)) is not None:
                self._given = rows.clone()
                if isinstance(errors := result.get("priority") if isinstance(result, dict) else result, Tensor):
                    self._scored = vars(errors)[ROW] = self._given
                break
        return result
